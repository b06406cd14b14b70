#pragma once

#include <map>

#include "plan/schedule.h"

namespace onnxfit {

struct GatheredSchedule {
  Schedule order;
  /// Maps each step of a gathering to its last step, so that independent nodes in it share no memory.
  std::map<int, int> heldUntil;
};

/// Holds back the nodes that `launchesTogether` accepts and that only lead to others of that kind, which in a training
/// step are the optimizer's. They then run in gatherings, those that can go first before all the others. A gathering
/// ends when it keeps too many gradients alive, or when a collective needs one of its results.
GatheredSchedule gatherUpdates(const LaidOutGraph& program, const Schedule& order,
                               const std::function<bool(const Node&)>& launchesTogether);

}  // namespace onnxfit
