// Marks each value that passes from one stage of a pipeline to another with a Place. After that, a node's operands
// are all on one stage, or else are data and masks, which each stage computes for itself.
#pragma once

#include "parallel/stages.h"

namespace onnxfit {

/// In place of a stage: the value needs no weight, so any stage can compute it.
inline constexpr int64_t kAnyStage = -1;

using HomeOf = std::function<int64_t(const std::string& state)>;

/// Before autodiff. A node that is not pinned runs on the latest stage of its operands. A tied weight is a value like
/// any other: it goes to its other stage once in a step, and its gradient comes back once.
Graph markStages(const Graph& forward, const StagePlan& plan);

/// Marks the optimizer's nodes, which may mix stages too, as clipping does. A scalar that meets a tensor goes to the
/// tensor's stage. Otherwise the operands go to the earliest of their stages, which finishes last.
Graph markOptimizerStages(const Graph& step, const HomeOf& homeOf);

}  // namespace onnxfit
