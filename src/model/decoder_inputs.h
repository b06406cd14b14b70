// The inputs that a decoder has only for generating token by token: key/value caches, positions, and the switch of a
// merged decoder. Data may leave them out. Nothing but their conventional names sets them apart from other inputs.
#pragma once

#include "ir/graph.h"
#include "onnx/model.h"

namespace onnxfit {

using InputRecords = std::vector<onnx::ValueRecord>;

/// The flag with which a merged decoder chooses between its graphs with and without a cache.
bool isCacheSwitch(const onnx::ValueRecord& input);

/// False for the inputs whose first axis need not run over the examples.
bool showsBatchSize(const onnx::ValueRecord& input);

/// Whether `input` can be made from the others of `inputs`.
bool isOptionalDecoderInput(const onnx::ValueRecord& input, const InputRecords& inputs);

/// Adds to `values` the optional inputs that it lacks. They are made in the graph, so they take no room in a data set.
void addDecoderInputs(const InputRecords& inputs, std::map<std::string, Value>& values);

/// Tells the user what stands in for the inputs that `arrays` lacks. Empty if it lacks none.
std::string describeDecoderInputs(const InputRecords& inputs, const NamedTensors& arrays);

}  // namespace onnxfit
