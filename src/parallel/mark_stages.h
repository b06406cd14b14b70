// Marks each value that passes from one stage of a pipeline to another with a Place. After that, a node's operands
// are all on one stage, or else are data and masks, which each stage computes for itself.
#pragma once

#include "parallel/stages.h"

namespace onnxfit {

/// In place of a stage: it needs no weight.
inline constexpr int64_t kAnyStage = -1;

using HomeOf = std::function<int64_t(const std::string& state)>;

/// Before autodiff. A node that is not pinned runs on the latest stage of its operands. A tied weight is a value like
/// any other: it goes to its other stage once in a step, and its gradient comes back once.
Graph markStages(const Graph& forward, const StagePlan& plan);

/// After the optimizer, whose nodes may mix stages too, as when it clips. A scalar then goes to a tensor's stage, and
/// otherwise to the earliest, which finishes last.
Graph markOptimizerStages(const Graph& step, const HomeOf& homeOf);

}  // namespace onnxfit
