// Finding which rows of one batch count.
#pragma once

#include "rows/prefixes.h"

namespace onnxfit {

using RowFlags = std::vector<bool>;

struct Census {
  std::vector<RowFlags> byCause;
  Ints prefixes;  ///< From `numberPrefixes`. Empty if no rows can be shared.

  RowFlags rowsOf(const std::set<int>& causes) const;
};

/// Computes a graph's outputs from its Inputs, by name.
using Routine = std::function<NamedTensors(const NamedTensors&)>;

/// Evaluates the causes on a batch's own masks and labels, so it is right whatever form those take.
class CensusTaker {
 public:
  /// `compile` is called when a graph is first needed. The demand must outlive this.
  CensusTaker(RowDemand& demand, std::function<Routine(const Graph&)> compile);

  /// The Inputs of the forward graph that it may read.
  const std::set<std::string>& inputs() const { return inputs_; }
  const std::string& prefixObstacle() const { return prefixObstacle_; }
  /// `groups` is as for `numberPrefixes`, with one group for each replica.
  Census take(NamedTensors arrays, const Ints& groups);

 private:
  struct Part {
    Graph graph;
    Routine routine;
  };

  Graph graphOf(const std::vector<NamedValue>& outputs);
  NamedTensors run(Part& part, const NamedTensors& arrays);
  RowFlags queriesOf(const Cause& cause, const Census& census) const;
  /// Adds the keys that the queries see, and those that these see in turn. Returns the last outputs, if they settle.
  NamedTensors addKeys(Census& census, NamedTensors& arrays);

  RowDemand& demand_;
  std::function<Routine(const Graph&)> compile_;
  std::optional<PrefixSources> sources_;
  std::string prefixObstacle_;
  std::set<std::string> inputs_;
  Part reads_;
  Part keys_;
};

}  // namespace onnxfit
