#include "data/loader.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/error.h"

namespace onnxfit {

Loader::Loader(Source source) {
  if (auto* file = std::get_if<ArrayFile>(&source)) file_ = std::move(*file);
  if (auto* stream = std::get_if<Stream>(&source)) stream_ = std::move(*stream);
  if (auto* catalog = std::get_if<Catalog>(&source)) catalog_ = std::move(*catalog);
  if (catalog_) file_ = catalog_->sample;
}

bool Loader::pull() {
  file_ = pass_ ? pass_() : std::nullopt;
  if (file_) file_->path = fmt::format("{}, batch {}", stream_->name, pulled_++);
  if (!file_) pass_ = nullptr;
  return file_.has_value();
}

const ArrayFile& Loader::peek() {
  if (file_ || pull()) return *file_;
  pass_ = stream_->start();
  pulled_ = 0;
  if (!pull() && passes_ > 0) {
    reject("{}: there are no batches for another pass. Give something that can start again, or ask for fewer steps",
           name());
  }
  if (!file_) reject("{}: there are no batches", name());
  ++passes_;
  return *file_;
}

void Loader::checkWith(std::function<Dataset(const ArrayFile&)> check) {
  check_ = std::move(check);
  data_ = std::make_shared<Dataset>(check_(peek()));
  if (!isStream()) file_->arrays.clear();  // They may be large, and have been converted.
}

std::shared_ptr<const Dataset> Loader::examplesOf(const ArrayFile& batch) const {
  return std::make_shared<Dataset>(check_(batch));
}

NamedTensors Loader::contents() const {
  if (!catalog_) return data_->arrays();
  return {{"catalog", codesOfStrings({catalog_->fingerprint}, {1})}};
}

std::string Loader::variation() const {
  return isStream() ? "the batches come one by one" : catalog_ ? catalog_->variation : "";
}

void Loader::setDerived(const std::string& name, const std::optional<Tensor>& array, bool replacesInputs) {
  if (!catalog_) return data_->setDerived(name, array);
  derived_.erase(name);
  if (array) derived_[name] = *array;
  needsInputs_ = !array || !replacesInputs;
}

Selection Loader::select(Ints examples, Ints following, std::optional<int64_t> epoch) const {
  if (!catalog_) return {data_, std::move(examples)};
  ArrayFile batch = catalog_->make({examples, epoch, needsInputs_});
  if (!following.empty()) catalog_->expect({std::move(following), epoch, needsInputs_});
  batch.path = fmt::format("{}, in the batch of its examples {}", name(), toString(examples));
  // Nothing reads an input that was left out, but the graph is still made for its type.
  for (const auto& [name, array] : needsInputs_ ? NamedTensors() : catalog_->sample.arrays) {
    if (!batch.contains(name))
      batch.arrays[name] = Tensor({array.dtype(), replaced(array.shape(), 0, std::ssize(examples))});
  }
  const auto data = std::make_shared<Dataset>(check_(batch));
  for (const auto& [name, array] : derived_) data->setDerived(name, Dataset("", {{name, array}}).rows(name, examples));
  return {data, range(0, data->size()), 0, /*shapesVary=*/true};
}

Selection Loader::slice(int64_t first, int64_t count) const {
  const int64_t end = std::min(first + count, size());
  Selection selection = select(range(first, end), range(end, std::min(end + count, size())), std::nullopt);
  selection.offset = first;
  return selection;
}

void Loader::setOrder(int64_t batchSize, std::optional<uint64_t> seed) {
  batchSize_ = std::min(batchSize, size());
  seed_ = seed;
}

std::optional<int64_t> Loader::stepsAfter(int64_t example) const {
  constexpr int64_t kMostBatches = int64_t{1} << 32;
  if (!isStream()) return ceilDiv(size() - example, batchSize_);
  return stream_->count > 0 && stream_->count < kMostBatches ? stream_->count : std::nullopt;
}

Selection Loader::next(RunPosition& position, bool isLast) {
  const auto advance = [&](Selection selection, bool endsEpoch) {
    position.example = endsEpoch ? 0 : position.example + selection.size();
    position.epoch += endsEpoch ? 1 : 0;
    return selection;
  };
  if (isStream()) {
    // Only the next batch shows whether this one ends the epoch, and it may come in the same memory.
    ArrayFile batch = peek();
    for (auto& [name, array] : batch.arrays) array = array.transposed(range(0, array.rank()));
    const std::shared_ptr<const Dataset> data = examplesOf(batch);
    return advance({data, range(0, data->size()), 0, /*shapesVary=*/true}, !isLast && !pull());
  }
  if (position.example == 0 || !order_) {
    order_ = seed_ ? ExampleOrder(size(), *seed_, position.epoch) : ExampleOrder(size());
  }
  const bool endsEpoch = batchSize_ >= size() - position.example;
  Ints following =
      catalog_ && !endsEpoch && !isLast ? order_->slice(position.example + batchSize_, batchSize_) : Ints();
  return advance(select(order_->slice(position.example, batchSize_), std::move(following), position.epoch), endsEpoch);
}

std::optional<Selection> Loader::upcoming(const RunPosition& position) const {
  if (isStream() || catalog_ || position.example == 0) return std::nullopt;
  return Selection{data_, order_->slice(position.example, batchSize_)};
}

void Loader::forEachFile(const std::function<void(const ArrayFile&)>& use) {
  do {
    use(peek());
  } while (isStream() && pull());
}

void Loader::forEachBatch(int64_t count, const std::function<void(const Selection&)>& use) {
  if (!isStream()) {
    for (int64_t first = 0; first < size(); first += std::min(count, size()))
      use(slice(first, std::min(count, size())));
    return;
  }
  forEachFile([&](const ArrayFile& file) {
    const std::shared_ptr<const Dataset> data = examplesOf(file);
    const int64_t step = std::min(count, data->size());
    for (int64_t first = 0; first < data->size(); first += step)
      use({data, range(first, std::min(first + step, data->size())), first, /*shapesVary=*/true});
  });
}

}  // namespace onnxfit
