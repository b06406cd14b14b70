#pragma once

#include "ir/collective.h"
#include "onnxfit/options.h"
#include "train/table.h"

namespace onnxfit {

/// An optimizer is a graph of primitives, which the later passes fuse like any other. What changes from step to step
/// is an Input, so a new learning rate compiles nothing.
class Optimizer {
 public:
  /// Checks the options.
  explicit Optimizer(const OptimizerOptions& options);

  struct Parameter {
    std::string name;
    Value weight;
    Value gradient;
    bool decays;
    Value isFixed;  ///< If not null, true where the weight has no gradient and no decay.
    bool isSharded = false;
    std::optional<Grouping> splitOver;  ///< The devices that have the other parts of the weight.
    std::optional<Table> table;
    Value listedRows;     ///< If not null, the gradient has only these rows of the table.
    Value timesLookedUp;  ///< If not null, the rows where it is 0 stay as they are, and so do their moments.
  };

  /// Adds clipping and the updates of the weights and their moments to the graph. Returns the norm of the gradients
  /// if there is clipping.
  Value appendUpdates(std::vector<Parameter> parameters) const;

  bool updatesSparsely() const { return options_.sparse_updates; }
  double epsilon() const { return options_.eps.value_or(options_.optimizer == "lamb" ? 1e-6 : 1e-8); }
  /// The States that it keeps for a weight, each of the weight's type.
  std::vector<std::string> stateNames(const std::string& weight) const;

  /// The values of the Inputs that the updates may have, for a step that counts from 1.
  NamedTensors stepInputs(double rate, int64_t step) const;

 private:
  /// Scales the gradients, and returns the norm that they had.
  Value clip(std::vector<Parameter>& parameters) const;
  Value sgd(const Parameter& parameter, Value rate) const;
  Value adamDirection(const Parameter& parameter, Value scale) const;
  Value adamW(const Parameter& parameter, Value rate) const;
  Value lamb(const Parameter& parameter, Value rate) const;
  double decayOf(const Parameter& parameter) const { return parameter.decays ? options_.weight_decay : 0; }

  OptimizerOptions options_;
  Value (Optimizer::*newWeight_)(const Parameter&, Value rate) const = nullptr;
};

/// A Place node, which tells the partitioner that replicas hold `x` "whole", as a "shard" or as an "addend".
Value placed(Value x, const std::string& as);

}  // namespace onnxfit
