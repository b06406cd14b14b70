// From a model and a batch to a graph.
#pragma once

#include "model/weights.h"
#include "onnx/importer.h"
#include "session/batch.h"

namespace onnxfit {

enum class Recomputation { None, Cheap, All };

/// A way to make a graph of the model for any batch.
struct Recipe {
  std::string name;  ///< Tells the executables of different recipes apart.
  onnx::ImportSettings settings;
  onnx::Names tensors;  ///< What to compute.
  /// Given those tensors, sets the graph's outputs. Optional.
  std::function<void(Graph&, const Values&, const Batch&)> addOutputs;
  /// Runs once the composites have been recognised. Optional.
  std::function<void(Graph&)> complete;
  Recomputation recomputation = Recomputation::None;
  /// Changes what the model gets for the batch's arrays, which are given by name. Optional.
  std::function<void(std::map<std::string, Value>&)> editInputs;
  bool needsFloat32 = false;  ///< Whatever `--precision` says.
};

/// Imports a recipe's tensors for one batch, and adds its outputs. The inputs whose values were needed, and not just
/// their shapes, are added to `knownInputs`.
Graph importGraph(const onnx::Model& model, const StoredTensors& tensors, const Recipe& recipe, const Batch& batch,
                  NamedTensors* knownInputs = nullptr);

/// Rejects a model that needs operators that we lack for these tensors, naming them all.
void requireSupported(const onnx::Model& model, const onnx::Names& tensors);

/// The tensor whose State a tied copy shares, or else the tensor itself.
const StoredTensor& originalOf(const StoredTensor& tensor, const StoredTensors& tensors);

/// The weights that `outputs` need, as States that the executables of all batch shapes can share, and none trains.
StoredTensors frozenWeights(const onnx::Model& model, const onnx::Names& outputs);

/// The type of a stored tensor's State.
TensorType stateType(const StoredTensor& tensor);

}  // namespace onnxfit
