#include "model/padding_rows.h"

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

}  // namespace

std::map<std::string, Ints> findPaddingRows(const StoredTensors& tensors, const std::vector<std::string>& requests) {
  std::map<std::string, Ints> rows;
  for (const std::string& request : requests) {
    const GlobSetting<int64_t> parsed = parseRequest(request);
    requireMatch(tensors, "--padding-row", parsed.glob);
    for (const StoredTensor& tensor : tensors) {
      if (!tensor.isState() || !tensor.matches(parsed.glob)) continue;
      within(formatMessage("--padding-row \"{}\"", request),
             [&] { rows[tensor.name].push_back(rowOf(tensor, parsed.number)); });
    }
  }
  return rows;
}

}  // namespace onnxfit
