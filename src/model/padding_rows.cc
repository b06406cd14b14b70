#include "model/padding_rows.h"

#include <algorithm>

#include "base/error.h"
#include "model/glob_setting.h"

namespace onnxfit {
namespace {

GlobSetting<int64_t> parseRequest(const std::string& request) {
  if (const auto setting = GlobSetting<int64_t>::parse(request)) return *setting;
  reject("--padding-row must be GLOB:INDEX, such as '*word_embeddings*:0', not \"{}\"", request);
}

int64_t rowOf(const StoredTensor& table, int64_t index) {
  const Shape& shape = table.value.shape();
  if (shape.size() != 2) {
    reject("\"{}\" has shape {}, so it is not a table of rows. Narrow the glob.", table.name, toString(shape));
  }
  if (index < -shape[0] || index >= shape[0]) {
    reject("index {} is outside the {} rows of \"{}\"", index, shape[0], table.name);
  }
  return index < 0 ? index + shape[0] : index;
}

/// `mask`, which may be empty, with one more row set.
Tensor withRow(const Tensor& mask, const StoredTensor& table, int64_t row) {
  const int64_t columns = mask.size() > 0 ? mask.shape()[1] : 1;
  Tensor result({DType::Bool, {table.value.shape()[0], columns}});
  copyBytes(mask.bytes(), result.data());
  for (int64_t column = 0; column < columns; ++column) result.setInteger(row * columns + column, 1);
  return result;
}

}  // namespace

NamedTensors findPadding(const StoredTensors& tensors, const std::vector<std::string>& paddingRows) {
  NamedTensors masks;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.padding.size() > 0) masks[tensor.name] = tensor.padding;
  }
  for (const std::string& request : paddingRows) {
    const GlobSetting<int64_t> parsed = parseRequest(request);
    requireMatch(tensors, "--padding-row", parsed.glob);
    for (const StoredTensor& tensor : tensors) {
      if (!tensor.isState() || !tensor.matches(parsed.glob)) continue;
      within(formatMessage("--padding-row \"{}\"", request),
             [&] { masks[tensor.name] = withRow(masks[tensor.name], tensor, rowOf(tensor, parsed.number)); });
    }
  }
  return masks;
}

}  // namespace onnxfit
