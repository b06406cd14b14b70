#include "train/padding_rows.h"

#include <charconv>

#include "base/error.h"

namespace onnxfit {
namespace {

std::pair<std::string, int64_t> parseRequest(const std::string& request) {
  // The last colon, because names such as "onnx::Gather_5" have their own.
  const size_t colon = request.rfind(':');
  const char* end = request.data() + request.size();
  int64_t index = 0;
  if (colon != std::string::npos) {
    const auto [stop, error] = std::from_chars(request.data() + colon + 1, end, index);
    if (error == std::errc() && stop == end) return {request.substr(0, colon), index};
  }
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

}  // namespace

std::map<std::string, Ints> findPaddingRows(const StoredTensors& tensors, const std::vector<std::string>& requests) {
  std::map<std::string, Ints> rows;
  for (const std::string& request : requests) {
    const std::pair<std::string, int64_t> parsed = parseRequest(request);
    requireMatch(tensors, "--padding-row", parsed.first);
    for (const StoredTensor& tensor : tensors) {
      if (!tensor.isState() || !tensor.matches(parsed.first)) continue;
      within(fmt::format("--padding-row \"{}\"", request),
             [&] { rows[tensor.name].push_back(rowOf(tensor, parsed.second)); });
    }
  }
  return rows;
}

}  // namespace onnxfit
