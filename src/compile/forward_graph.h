// A module's graph for batches of one shape, up to where it depends on the rows that count in them.
#pragma once

#include "compile/step_plan.h"
#include "rows/layout.h"
#include "runtime/backend.h"

namespace onnxfit {

/// For Coupling::Features, a batch that is too large for one run goes through the model twice (gradient caching). These
/// outputs of GraphSpec::Kind::Features and Comparison have a row for each example. A step that is fed its rows of them
/// trains on its share of the whole batch's loss.
inline constexpr const char* kFeatures = "onnxfit::features";
inline constexpr const char* kFeatureGradients = "onnxfit::feature_gradients";
inline constexpr const char* kExampleLosses = "onnxfit::losses";

/// Which of a module's graphs is meant.
struct GraphSpec {
  enum class Kind {
    Tensors,    ///< The named tensors.
    Loss,       ///< The loss's terms.
    Examples,   ///< Those of each example.
    Step,       ///< The terms, and the updates of a training step.
    Gradients,  ///< The terms, and the gradients of the named weights and inputs, as outputs named by `gradientOutput`.
    Frozen,     ///< The tensors of the plan's frozen part, in the rows that the loss needs.
    Features,   ///< What the objective compares.
    Comparison,  ///< The loss of a whole batch's features, and their gradients.
  };

  /// The graph of one of a step's runs.
  static GraphSpec ofStep(size_t run, size_t runs);
  static std::string gradientOutput(const std::string& name) { return "onnxfit::gradient_of/" + name; }
  static std::string frozenOutput(const std::string& name) { return "onnxfit::frozen/" + name; }
  bool operator==(const GraphSpec&) const = default;

  Kind kind;
  onnx::Mode mode = onnx::Mode::Training;
  onnx::Names names;
  StepPhase phase = StepPhase::Whole;
};

/// Makes a Routine of a graph of masks.
using CompileRoutine = std::function<Routine(const Graph&)>;

class ForwardGraph {
 public:
  /// Imports it, runs the passes of Phase::Reveal, and finds which rows it needs.
  ForwardGraph(const StepPlan& plan, const GraphSpec& spec, const Batch& batch, const Backend& backend,
               const CompileRoutine& compile);
  ForwardGraph(const ForwardGraph&) = delete;
  ForwardGraph& operator=(const ForwardGraph&) = delete;

  GraphSpec::Kind kind() const { return spec_.kind; }
  bool suits(const StepPlan& plan, const GraphSpec& spec, const Batch& batch) const;
  const Graph& graph() const { return demand ? demand->graph : graph_; }

  /// For a batch's replicas: the first sequence of each, and the end. Needs `census`, as does the next.
  Ints groupsOf(const Batch& batch) const;
  Census takeCensus(const Batch& batch);

  std::optional<RowDemand> demand;    ///< Unless all rows are to be kept.
  std::optional<CensusTaker> census;  ///< If any may be skipped.

 private:
  GraphSpec spec_;
  int64_t examples_;
  int64_t replicas_;
  std::map<std::string, TensorType> types_;
  bool skipsRows_;
  NamedTensors knownInputs_;  // It only suits batches that have these values.
  Graph graph_;
};

}  // namespace onnxfit
