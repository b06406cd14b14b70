#include "data/batch.h"

#include <algorithm>

#include "ir/builder.h"
#include "onnx/importer.h"
#include "parallel/micro_batches.h"

namespace onnxfit {

TensorType Batch::typeOf(const std::string& name) const {
  const TensorType& type = arrays.at(name).type();
  return partial.contains(name) ? TensorType{type.dtype, replaced(type.shape, 0, examples)} : type;
}

Value Batch::inputOf(Graph& graph, const std::string& name) const {
  return arrays.contains(name) ? input(graph, name, typeOf(name)) : Value();
}

bool Batch::hasTypesOf(const Batch& other) const {
  const auto areAlike = [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.type() == b.second.type();
  };
  return examples == other.examples && std::ranges::equal(arrays, other.arrays, areAlike);
}

Placement Batch::placementOf(const std::string& input) const {
  if (const auto parsed = parseMicroBatchInput(input))
    return microBatches[parsed->microBatch].placementOf(parsed->input);
  return partial.contains(input) ? Placement::split(split) : Placement::whole();
}

Tensor Batch::whole(const std::string& name) const {
  if (const auto parsed = parseMicroBatchInput(name)) return microBatches[parsed->microBatch].whole(parsed->input);
  if (partial.contains(name)) return fetchWhole(name);
  Tensor copy(arrays.at(name).type());
  copyBytes(arrays.at(name).bytes(), copy.data());
  return copy;
}

NamedTensors Batch::inputs(const RandomStream& step) const {
  NamedTensors all = arrays;
  const auto keyOf = [&](const Batch& batch) {
    return Tensor::ofInts({DType::I64, {2}}, {static_cast<int64_t>(step.bits(0)), batch.firstExample});
  };
  all[onnx::kRandomKeyInput] = keyOf(*this);
  for (int64_t i = 0; i < std::ssize(microBatches); ++i)
    all[inMicroBatch(i, onnx::kRandomKeyInput)] = keyOf(microBatches[i]);
  return all;
}

}  // namespace onnxfit
