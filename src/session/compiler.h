#pragma once

#include "parallel/partition.h"
#include "runtime/backend.h"
#include "session/distribution.h"
#include "session/holding.h"
#include "session/recipe.h"

namespace onnxfit {

/// What `--layouts` leaves to the consumers.
struct LayoutChoice {
  bool ofActivations = true;
  std::vector<WeightLayouts> ofStates;  ///< For each device that has a part of the layers, or none at all.
};

/// Makes one rank's graphs of a model, and knows which States they share with the others. It takes no device memory.
class Compiler {
 public:
  /// The model and its tensors must outlive the compiler.
  Compiler(const onnx::Model& model, const StoredTensors& tensors, const CommonOptions& options, int threads,
           const Distribution& distribution, LayoutChoice layouts = {});

  const onnx::Model& model() const { return model_; }
  const StoredTensors& tensors() const { return tensors_; }
  const Distribution& distribution() const { return distribution_; }
  Backend& backend() const { return *backend_; }

  /// A graph that the back end can run. `knownInputs` is as for `importGraph`.
  Graph compile(const Recipe& recipe, const Batch& batch, NamedTensors* knownInputs = nullptr) const;

  /// The forward graph of the whole model, with its composites.
  Graph survey(const Recipe& recipe, const Batch& batch) const;
  /// Layouts for this device's weights, judging by a recipe that computes a loss, and by its backward pass.
  WeightLayouts chooseLayouts(const Recipe& loss, const Batch& batch) const;

  /// For a State of this whole and logical type.
  Holding holding(const std::string& state, const TensorType& type, int64_t rank) const;

 private:
  Graph forward(const Recipe& recipe, const Batch& batch, NamedTensors* knownInputs) const;
  /// The weight that a moment or an accumulator belongs to, and otherwise the State itself.
  std::string weightOf(const std::string& state) const;
  /// Among the replicas.
  Placement placeState(const std::string& name, const TensorType& type) const;

  const onnx::Model& model_;
  const StoredTensors& tensors_;
  std::map<std::string, const StoredTensor*> byName_;
  Distribution distribution_;
  std::vector<WeightLayouts> layouts_;
  bool usesBFloat16_ = false;
  std::unique_ptr<Backend> backend_;
};

}  // namespace onnxfit
