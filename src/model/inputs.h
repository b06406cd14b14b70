// Matching the arrays of a data file to a model's inputs.
#pragma once

#include "data/arrays.h"
#include "data/ragged.h"
#include "model/decoder_inputs.h"

namespace onnxfit {

/// The inputs that some tensors of a model depend on.
struct ModelInputs {
  /// Rejects a model that needs operators that we lack for these tensors, naming them all.
  ModelInputs(const onnx::Model& model, const onnx::Names& tensors);

  InputRecords records;
  RaggedGroups ragged;
  std::optional<int64_t> fixedBatch;  ///< The number of examples that the model insists on, if any.
};

InputRecords neededInputs(const onnx::Model& model, const onnx::Names& tensors);

/// The tensor that `--model-output` names, or else the first output.
std::string chooseOutput(const onnx::Model& model, const std::string& requested);

/// On every axis but the first, which runs over the examples.
bool fitsDeclaredShape(const onnx::ValueRecord& input, const Shape& shape);

/// An array for each input, in the dtype that it is computed in. Rejects one that is missing, unless a decoder can
/// do without it, or whose shape differs from the declared one on any axis but the first.
NamedTensors arraysFor(const InputRecords& inputs, const ArrayFile& file);

/// Applies the graph's index checks to the whole arrays that feed them, so that a bad example is found before training
/// starts, and named. `arrayName` gives the file's name for an Input.
void checkIndicesAhead(const Graph& graph, const std::string& path, const NamedTensors& arrays,
                       const std::function<std::string(const std::string&)>& arrayName);

}  // namespace onnxfit
