// The inputs that data may leave out: those that a decoder has only for generating token by token, and recurrent
// states. They are made in the graph, so they take no memory in a data set.
#pragma once

#include "ir/graph.h"
#include "model/roles.h"

namespace onnxfit {

using InputValues = std::map<std::string, Value>;

/// Adds to `values`, which have the model's own layout, the optional inputs that it lacks.
void addImpliedInputs(const InputRecords& inputs, const InputRoles& roles, InputValues& values);

/// The type of a State's input in a batch of so many examples.
TensorType typeOfState(const onnx::ValueRecord& input, int64_t examples);

/// Tells the user what stands in for the inputs that `arrays` lacks. Empty if it lacks none.
std::string describeImpliedInputs(const InputRecords& inputs, const InputRoles& roles, const NamedTensors& arrays);

}  // namespace onnxfit
