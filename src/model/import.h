// From a model and a batch to a graph.
#pragma once

#include "data/batch.h"
#include "model/weights.h"
#include "onnx/importer.h"

namespace onnxfit {

using InputValues = std::map<std::string, Value>;

struct Imported {
  Graph graph;               ///< Without outputs as yet. Batch norm's statistics are its updates.
  Values values;             ///< Of the tensors that were asked for.
  NamedTensors knownInputs;  ///< The inputs whose values were needed in order to compile, and not just their shapes.
};

/// Lowers some tensors of a model for one batch, with its weights as States. `editInputs` may change what the model
/// gets for the batch's arrays.
Imported importModel(const onnx::Model& model, const StoredTensors& tensors, const onnx::Names& wanted,
                     onnx::ImportSettings settings, const Batch& batch,
                     const std::function<void(InputValues&)>& editInputs = {});

}  // namespace onnxfit
