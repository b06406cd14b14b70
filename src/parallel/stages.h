// Where a pipeline is cut.
#pragma once

#include <functional>
#include <map>

#include "ir/graph.h"

namespace onnxfit {

/// The weights' places define the stages, so that the graphs of all batch shapes, and that of evaluation, agree.
struct StagePlan {
  std::map<std::string, int64_t> homes;   ///< By State: the one stage that holds it.
  std::map<std::string, int64_t> pinned;  ///< By origin: the nodes that the file has placed itself.

  int64_t homeOf(const std::string& state) const { return homes.contains(state) ? homes.at(state) : 0; }
};

struct StageCosts {
  std::function<double(const Node&)> operations;
  std::function<bool(const std::string& state)> trains;
  int64_t microBatches = 1;
};

struct StageChoice {
  StagePlan plan;
  int64_t stages = 1;  ///< Fewer than were asked for, if the graph has too few layers.
  /// The share of the work or of the weights' bytes, whichever is larger, that the fullest stage is spared.
  double savedShare = 0;
};

/// Cuts a forward graph where weights are first read, so that the slowest stage, with what it sends, is quickest.
StageChoice chooseStages(const Graph& forward, int64_t stages, const StageCosts& costs);

/// Gives each weight to the first placed node that needs it.
StagePlan followPinnedNodes(const Graph& forward, std::map<std::string, int64_t> pinned);

}  // namespace onnxfit
