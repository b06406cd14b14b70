#include "data/dataset.h"

#include <algorithm>

#include "base/error.h"
#include "data/streaming.h"

namespace onnxfit {
namespace {

const RaggedGroup* groupOf(const std::string& name, const RaggedGroups& ragged) {
  const auto found = std::ranges::find_if(ragged, [&](const RaggedGroup& group) { return group.contains(name); });
  return found == ragged.end() ? nullptr : &*found;
}

int64_t examplesIn(const std::string& name, const NamedTensors& arrays, const RaggedGroups& ragged) {
  const RaggedGroup* group = groupOf(name, ragged);
  return group != nullptr ? group->examples(arrays) : arrays.at(name).shape()[0];
}

/// Calls `visit(first, count)` for each run of consecutive examples.
template <class Visit>
void forEachRun(std::span<const int64_t> examples, const Visit& visit) {
  for (int64_t start = 0, end = 1; start < std::ssize(examples); start = end++) {
    while (end < std::ssize(examples) && examples[end] == examples[end - 1] + 1) ++end;
    visit(examples[start], end - start);
  }
}

}  // namespace

Ints MaskArray::countTokens(const Dataset& data, std::span<const int64_t> examples) const {
  const Tensor mask = data.rows(name, examples);
  Ints counts(examples.size());
  for (int64_t i = 0; i < mask.size(); ++i) counts[i / mask.shape()[1]] += (mask.real(i) == 0) == marksPadding ? 1 : 0;
  return counts;
}

void MaskArray::keepOneToken(Tensor& mask, int64_t row) const {
  bool hasOne = false;
  for (const int64_t i : range(row * mask.shape()[1], (row + 1) * mask.shape()[1])) {
    const bool isReal = (mask.real(i) == 0) == marksPadding;
    if (hasOne) mask.setReal(i, marksPadding ? 1 : 0);
    hasOne |= isReal;
  }
}

Tensor joinRows(const std::vector<Tensor>& parts) {
  int64_t rows = 0;
  for (const Tensor& part : parts) rows += part.shape()[0];
  Tensor whole({parts.at(0).dtype(), replaced(parts[0].shape(), 0, rows)});
  std::byte* next = whole.data();
  for (const Tensor& part : parts) next = copyBytes(part.bytes(), next);
  return whole;
}

Tensor moveAxis(const Tensor& tensor, int64_t from, int64_t to) {
  Ints order = range(0, tensor.rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return from == to ? tensor : tensor.transposed(order);
}

Dataset::Dataset(std::string path, NamedTensors arrays, RaggedGroups ragged, ExampleAxes axes)
    : path_(std::move(path)), arrays_(std::move(arrays)), ragged_(std::move(ragged)), axes_(std::move(axes)) {
  for (const RaggedGroup& group : ragged_) within(path_, [&] { group.check(arrays_); });
  std::erase_if(axes_, [&](const auto& entry) { return !arrays_.contains(entry.first); });
  std::string first;
  for (auto& [name, array] : arrays_) {
    if (isShared(name)) continue;
    if (axes_.contains(name)) array = moveAxis(array, axes_.at(name).value_or(0), 0);
    if (first.empty()) size_ = examplesIn(first = name, arrays_, ragged_);
    if (examplesIn(name, arrays_, ragged_) == size_) continue;
    reject(
        "{}: array \"{}\" has {} examples, but \"{}\" has {}. `onnxfit inspect` shows which axis holds the examples.",
        path_, name, examplesIn(name, arrays_, ragged_), first, size_);
  }
  // A header can claim any number of examples that take no bytes.
  const auto holdsExamples = [](const auto& entry) { return entry.second.rank() > 0 && entry.second.size() > 0; };
  if (size_ <= 0 || std::ranges::none_of(arrays_, holdsExamples))
    reject("{}: there are no examples. Every array needs its examples along the first axis.", path_);
}

void Dataset::copyRows(const Tensor& array, std::span<const int64_t> examples, std::byte* to) const {
  const int64_t rowSize = array.size() / size_;
  const int64_t rowBytes = array.type().bytes() / size_;
  const ElementReader reader(array);
  forEachRun(examples, [&](int64_t first, int64_t count) {
    reader.copy(first * rowSize, count * rowSize, to);
    to += count * rowBytes;
  });
}

bool Dataset::wantsPrefetch() const {
  return std::ranges::any_of(arrays_, [](const auto& entry) { return ElementReader(entry.second).wantsPrefetch(); });
}

void Dataset::prefetch(std::span<const int64_t> examples) const {
  for (const RaggedGroup& group : ragged_) group.prefetch(arrays_, examples);
  for (const auto& [name, array] : arrays_) {
    if (!hasRowPerExample(name)) continue;
    const int64_t rowSize = array.size() / size_;
    const ElementReader reader(array);
    forEachRun(examples, [&](int64_t first, int64_t count) { reader.prefetch(first * rowSize, count * rowSize); });
  }
}

NamedTensors Dataset::batch(std::span<const int64_t> examples) const {
  Buffers own;
  return batch(examples, examples, own);
}

NamedTensors Dataset::batch(std::span<const int64_t> examples, std::span<const int64_t> some, Buffers& buffers) const {
  NamedTensors batch;
  for (const RaggedGroup& group : ragged_) batch.merge(group.batch(arrays_, examples));
  for (const auto& [name, array] : arrays_) {
    if (!hasRowPerExample(name)) {
      batch.try_emplace(name, array);
      continue;
    }
    const TensorType type{array.dtype(), replaced(array.shape(), 0, std::ssize(some))};
    const auto isGap = [](int64_t a, int64_t b) { return b != a + 1; };
    if (!some.empty() && std::ranges::adjacent_find(some, isGap) == some.end() && !isStreamed(array)) {
      const std::byte* first = array.data() + some[0] * (array.type().bytes() / size_);
      batch[name] = Tensor(type, first, std::make_shared<Tensor>(array));
      continue;
    }
    std::shared_ptr<Tensor>& buffer = buffers[name];
    if (buffer.use_count() != 1 || buffer->type().bytes() < type.bytes()) buffer = std::make_shared<Tensor>(type);
    copyRows(array, some, buffer->data());
    batch[name] = Tensor(type, buffer->data(), buffer);
  }
  return batch;
}

void Dataset::setDerived(const std::string& name, const std::optional<Tensor>& array) {
  arrays_.erase(name);
  if (array) arrays_[name] = *array;
}

bool Dataset::isShared(const std::string& name) const {
  return arrays_.at(name).rank() == 0 || (axes_.contains(name) && !axes_.at(name));
}

bool Dataset::hasRowPerExample(const std::string& name) const {
  return !isShared(name) && groupOf(name, ragged_) == nullptr;
}

Tensor Dataset::rows(const std::string& name, std::span<const int64_t> examples) const {
  const Tensor& array = arrays_.at(name);
  Tensor rows({array.dtype(), replaced(array.shape(), 0, std::ssize(examples))});
  copyRows(array, examples, rows.data());
  return rows;
}

}  // namespace onnxfit
