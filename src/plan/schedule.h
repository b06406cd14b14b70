#pragma once

#include "layout/assign.h"

namespace onnxfit {

using Schedule = std::vector<const Node*>;

/// The order in which the kernels run: every node but leaves and views. It is the graph's own, except that a node that
/// frees as much memory as it takes runs as early as it can, and one that updates a State waits for the State's
/// readers. So each weight is updated as soon as its gradient exists.
///
/// A collective is listed twice: where it starts, which is as early as its turn allows, and where it finishes, which is
/// when its results are needed or the next bucket is under way. Weights are gathered one bucket ahead.
Schedule schedule(const LaidOutGraph& program);

/// For each value's id, the name of the State that it is the update of, if any.
std::vector<const std::string*> findUpdatedStates(const LaidOutGraph& program);

}  // namespace onnxfit
