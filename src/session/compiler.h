#pragma once

#include "parallel/partition.h"
#include "runtime/backend.h"
#include "session/distribution.h"
#include "session/recipe.h"

namespace onnxfit {

/// Makes one replica's graphs of a model, and knows which States they share with the others. It takes no device memory.
class Compiler {
 public:
  /// The model and its tensors must outlive the compiler.
  Compiler(const onnx::Model& model, const StoredTensors& tensors, const CommonOptions& options, int threads,
           const Distribution& distribution);

  const onnx::Model& model() const { return model_; }
  const StoredTensors& tensors() const { return tensors_; }
  const Distribution& distribution() const { return distribution_; }
  Backend& backend() const { return *backend_; }

  /// A graph that the back end can run. `knownInputs` is as for `importGraph`.
  Graph compile(const Recipe& recipe, const Batch& batch, NamedTensors* knownInputs = nullptr) const;

  Placement placeState(const std::string& name, const TensorType& type) const;

 private:
  const onnx::Model& model_;
  const StoredTensors& tensors_;
  std::map<std::string, StoredTensor::Role> roles_;
  Distribution distribution_;
  std::unique_ptr<Backend> backend_;
};

}  // namespace onnxfit
