// From a plan to the graphs that one rank's back end runs.
#pragma once

#include "compile/passes.h"
#include "compile/step_plan.h"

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
    Tensors,       ///< The named tensors.
    Loss,          ///< The loss's terms.
    Step,          ///< Those, and the updates of a training step.
    Gradients,     ///< Those, and the gradients of the named weights and inputs, as outputs named by `gradientOutput`.
    PaddingProbe,  ///< All that a batch affects, as outputs, with no randomness and in float32.
    Features,      ///< What the objective compares.
    Comparison,    ///< The loss of a whole batch's features, and their gradients.
  };

  /// The graph of one of a step's runs.
  static GraphSpec ofStep(size_t run, size_t runs);
  static std::string gradientOutput(const std::string& name) { return "onnxfit::gradient_of/" + name; }
  bool operator==(const GraphSpec&) const = default;

  Kind kind;
  onnx::Mode mode = onnx::Mode::Training;
  onnx::Names names;  ///< For PaddingProbe, the tensors to compare besides the loss.
  StepPhase phase = StepPhase::Whole;
};

std::unique_ptr<Backend> makeBackend(const TrainOptions& options, int threads);

struct Compiled {
  Graph graph;
  NamedTensors knownInputs;  ///< It only suits batches that have these values.
};

/// `instead`, if given, completes the forward graph in place of the spec's own backward pass.
Compiled compile(const StepPlan& plan, int64_t rank, const Backend& backend, const GraphSpec& spec, const Batch& batch,
                 const std::function<void(Graph&)>& instead = {});

}  // namespace onnxfit
