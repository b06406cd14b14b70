#include "onnx/labels.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "ir/builder.h"
#include "onnx/fields.h"
#include "onnx/wire.h"

namespace onnxfit::onnx {

std::optional<Item> storedLabels(Graph& graph, const TensorRecord& record) {
  if (record.unsupported.empty()) return std::nullopt;
  Shape shape;
  int64_t strings = 0;
  for (const Field& field : fieldsOf(record.source)) {
    if (field.number == TensorField::kDims) field.appendIntegers(shape);
    if (field.number == TensorField::kStrings) ++strings;
  }
  if (strings == 0 || shape != Shape{strings}) return std::nullopt;
  return Item{.tensor = iota(graph, shape, 0), .isLabels = true};
}

bool passesLabelsOn(const NodeRecord& node, const Items& inputs) {
  constexpr auto kMovers = std::to_array<std::string_view>(
      {"Flatten", "Gather", "Identity", "Reshape", "Squeeze", "Unsqueeze", "ai.onnx.ml.ArrayFeatureExtractor"});
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].isLabels || (i == 0 && std::ranges::count(kMovers, node.qualifiedType()) > 0)) continue;
    reject("\"{}\" holds strings, which are supported only as the labels that a model returns. Export it with numbers.",
           node.inputs[i]);
  }
  return !inputs.empty() && inputs[0].isLabels;
}

}  // namespace onnxfit::onnx
