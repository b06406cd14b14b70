#include "onnx/strings.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/error.h"
#include "ir/builder.h"
#include "onnx/fields.h"
#include "onnx/wire.h"

namespace onnxfit::onnx {
namespace {

using Strings = Item::Strings;

bool isAmong(const NodeRecord& node, std::initializer_list<std::string_view> types) {
  return std::ranges::count(types, node.qualifiedType()) > 0;
}

}  // namespace

Names stringsIn(const TensorRecord& record) {
  Names strings;
  for (const Field& field : fieldsOf(record.unsupported.empty() ? Bytes() : record.source)) {
    if (field.number == TensorField::kStrings) strings.push_back(field.text());
  }
  return strings;
}

std::optional<Item> storedStrings(Graph& graph, const TensorRecord& record) {
  const Names strings = stringsIn(record);
  if (strings.empty()) return std::nullopt;
  Shape shape;
  for (const Field& field : fieldsOf(record.source)) {
    if (field.number == TensorField::kDims) field.appendIntegers(shape);
  }
  if (elementCount(shape) != std::ssize(strings)) return std::nullopt;
  return Item{.tensor = reshape(iota(graph, {std::ssize(strings)}, 0), shape),
              .strings = Strings::AsPlaces,
              .codes = constant(graph, codesOfStrings(strings, shape))};
}

Strings passStringsOn(const NodeRecord& node, Items& inputs) {
  const bool hasCodes = std::ranges::count(inputs, Strings::AsCodes, &Item::strings) > 0 || node.type == "Where";
  const bool picks = isAmong(node, {"Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze",
                                    "Transpose", "Unsqueeze", "ai.onnx.ml.ArrayFeatureExtractor"});
  const bool mixes = isAmong(node, {"Concat", "Where"});
  const bool compares = isAmong(
      node, {"Equal", "Shape", "ai.onnx.ml.CategoryMapper", "ai.onnx.ml.LabelEncoder", "ai.onnx.ml.OneHotEncoder"});
  Strings passed = Strings::No;
  for (size_t i = 0; i < inputs.size(); ++i) {
    Item& input = inputs[i];
    if (hasCodes && input.codes) input = {.tensor = input.codes, .strings = Strings::AsCodes};
    if (input.strings == Strings::No) continue;
    if (!(picks && i == 0) && !(input.strings == Strings::AsCodes && (mixes || compares))) {
      reject("\"{}\" holds strings, which are supported only as categories and labels. Export it with numbers.",
             node.inputs[i]);
    }
    if (!compares) passed = input.strings;
  }
  return passed;
}

}  // namespace onnxfit::onnx
