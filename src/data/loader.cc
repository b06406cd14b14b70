#include "data/loader.h"

#include <algorithm>

#include "base/error.h"

namespace onnxfit {

Loader::Loader(Source source) {
  if (auto* file = std::get_if<ArrayFile>(&source)) file_ = std::move(*file);
  if (auto* stream = std::get_if<Stream>(&source)) stream_ = std::move(*stream);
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

void Loader::setOrder(int64_t batchSize, std::optional<uint64_t> seed) {
  batchSize_ = std::min(batchSize, data_->size());
  seed_ = seed;
}

std::optional<int64_t> Loader::stepsAfter(int64_t example) const {
  constexpr int64_t kMostBatches = int64_t{1} << 32;
  if (!isStream()) return ceilDiv(data_->size() - example, batchSize_);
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
    order_ = seed_ ? ExampleOrder(data_->size(), *seed_, position.epoch) : ExampleOrder(data_->size());
  }
  return advance({data_, order_->slice(position.example, batchSize_)}, batchSize_ >= data_->size() - position.example);
}

std::optional<Selection> Loader::upcoming(const RunPosition& position) const {
  if (isStream() || position.example == 0) return std::nullopt;
  return Selection{data_, order_->slice(position.example, batchSize_)};
}

void Loader::forEachFile(const std::function<void(const ArrayFile&)>& use) {
  do {
    use(peek());
  } while (isStream() && pull());
}

void Loader::forEachBatch(int64_t size, const std::function<void(const Selection&)>& use) {
  forEachFile([&](const ArrayFile& file) {
    const std::shared_ptr<const Dataset> data = isStream() ? examplesOf(file) : data_;
    const int64_t step = std::min(size, data->size());
    for (int64_t first = 0; first < data->size(); first += step)
      use({data, range(first, std::min(first + step, data->size())), first, isStream()});
  });
}

}  // namespace onnxfit
