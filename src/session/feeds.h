// Matching the arrays of a data file to a model's inputs.
#pragma once

#include <functional>
#include <optional>

#include "data/arrays.h"
#include "ir/graph.h"
#include "onnx/model.h"

namespace onnxfit {

/// On every axis but the first, which runs over the examples.
bool fitsDeclaredShape(const onnx::ValueRecord& input, const Shape& shape);

/// The inputs that `outputs` depend on.
std::vector<onnx::ValueRecord> neededInputs(const onnx::Model& model, const onnx::Names& outputs);

/// The number of examples that the model insists on, if its first axis is not dynamic.
std::optional<int64_t> fixedBatchSize(const std::vector<onnx::ValueRecord>& inputs);

/// An array for each input, in the dtype that it is computed in. Rejects one that is missing, unless a decoder can
/// do without it, or whose shape differs from the declared one on any axis but the first.
NamedTensors arraysFor(const std::vector<onnx::ValueRecord>& inputs, const ArrayFile& file);

/// Applies the graph's index checks to the whole arrays that feed them, so that a bad example is found before training
/// starts, and named. `arrayName` gives the file's name for an Input.
void checkIndicesAhead(const Graph& graph, const std::string& path, const NamedTensors& arrays,
                       const std::function<std::string(const std::string&)>& arrayName);

/// `train.npz: array "labels"`
std::string describeArray(const std::string& path, const std::string& name);

}  // namespace onnxfit
