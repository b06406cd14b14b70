#pragma once

#include "ir/collective.h"
#include "onnxfit/options.h"
#include "train/guard.h"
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
    DType momentType = DType::F32;
    double rateFactor = 1;    ///< Its learning rate, over that of `--lr`.
    Value isFixed;            ///< If not null, true where the weight has no gradient and no decay.
    bool keepsZeros = false;  ///< The same holds where the weight is zero.
    bool isSharded = false;
    std::optional<Grouping> splitOver;  ///< The devices that have the other parts of the weight.
    std::optional<Table> table;
    Value listedRows;     ///< If not null, the gradient has only these rows of the table.
    Value timesLookedUp;  ///< If not null, the rows where it is 0 stay as they are, and so do their moments.
    Value gate;           ///< If not null, a scalar that is false to leave all of them so.
  };

  /// Adds clipping and the updates of the weights and their moments to the graph. Returns the norm of the gradients
  /// if there is clipping.
  Value appendUpdates(std::vector<Parameter> parameters, UpdateGuard& guard) const;

  bool skipsNonFinite() const { return options_.skip_nonfinite; }
  /// Whether no update starts before all gradients are known.
  bool holdsGradients() const { return options_.clip_norm || skipsNonFinite(); }
  /// Whether another `--lr` could give another graph: through `--lr-for`, or by making an update unstable.
  bool compilesRate() const { return !options_.lr_for.empty() || options_.lr * options_.weight_decay > 1; }
  bool updatesSparsely() const { return options_.sparse_updates; }
  double epsilon() const { return options_.eps.value_or(rule_.epsilon); }
  double rho() const { return options_.rho.value_or(rule_.rho); }
  /// That of the moments of a weight of this dtype.
  DType momentType(DType weight) const {
    return options_.optimizer_state == "bf16" && weight == DType::F32 ? DType::BF16 : weight;
  }
  /// The States that it keeps for a weight, each of the weight's shape.
  std::vector<std::string> stateNames(const std::string& weight) const;

  static std::string touchedRowsOf(const std::string& weight) { return "onnxfit::touched_rows/" + weight; }

  /// The values of the Inputs that the updates may have, for a step that counts from 1. `chance` is the key of
  /// stochastic rounding.
  NamedTensors stepInputs(double rate, int64_t step, float chance = 0) const;

 private:
  /// What a value of `--optimizer` stands for.
  struct Rule {
    std::string_view name;
    Value (Optimizer::*newWeight)(const Parameter&, Value rate) const;
    std::vector<std::string_view> moments;  ///< But for the velocity, which any rule with a momentum keeps.
    bool rests = true;  ///< A weight whose gradient has always been 0 keeps moments of 0, and only decays.
    double epsilon = 1e-8;
    double rho = 0;  ///< 0 if the rule has none.
  };
  static Rule ruleNamed(const std::string& name);

  /// Scales the gradients, which have this norm.
  void clip(std::vector<Parameter>& parameters, Value norm) const;
  /// Whether only a vast gradient or rate could make the update overflow.
  bool isStable(const Parameter& parameter) const;
  /// Keeps track of a large table's rows. If the others can be skipped, returns where the touched ones are.
  Value markTouchedRows(const Parameter& parameter) const;
  /// What decoupled weight decay alone makes of the weight.
  Value decayed(const Parameter& parameter, Value rate) const;
  void appendUpdate(Parameter given, Value norm, UpdateGuard& guard) const;
  /// The gradient with the weight decay added, as an L2 penalty would.
  Value penalisedGradient(const Parameter& parameter) const;
  Value withMomentum(const Parameter& parameter, Value direction) const;
  Value adamDirection(const Parameter& parameter, Value gradient, Value scale) const;

  Value sgd(const Parameter& parameter, Value rate) const;
  Value adam(const Parameter& parameter, Value rate) const;
  Value adamW(const Parameter& parameter, Value rate) const;
  Value lamb(const Parameter& parameter, Value rate) const;
  Value adamax(const Parameter& parameter, Value rate) const;
  Value adagrad(const Parameter& parameter, Value rate) const;
  Value rmsProp(const Parameter& parameter, Value rate) const;
  Value adadelta(const Parameter& parameter, Value rate) const;
  double decayOf(const Parameter& parameter) const { return parameter.decays ? options_.weight_decay : 0; }

  OptimizerOptions options_;
  Rule rule_;
};

}  // namespace onnxfit
