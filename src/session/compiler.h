#pragma once

#include "parallel/partition.h"
#include "runtime/backend.h"
#include "session/distribution.h"
#include "session/recipe.h"

namespace onnxfit {

/// What `--layouts` leaves to the consumers.
struct LayoutChoice {
  bool ofActivations = true;
  WeightLayouts ofStates;
};

/// Makes one replica's graphs of a model, and knows which States they share with the others. It takes no device memory.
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

  /// Layouts for the weights, judging by a recipe that computes a loss, and by its backward pass.
  WeightLayouts chooseLayouts(const Recipe& loss, const Batch& batch) const;

  Placement placeState(const std::string& name, const TensorType& type) const;
  WeightLayout layoutOf(const std::string& state, const Shape& shape) const;

 private:
  const onnx::Model& model_;
  const StoredTensors& tensors_;
  std::map<std::string, StoredTensor::Role> roles_;
  Distribution distribution_;
  WeightLayouts layouts_;
  bool usesBFloat16_ = false;
  std::unique_ptr<Backend> backend_;
};

}  // namespace onnxfit
