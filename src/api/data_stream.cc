#include "api/data_stream.h"

#include <utility>

#include "api/conversion.h"
#include "base/error.h"

namespace onnxfit {

DataStream::DataStream(const Data& data, std::string name)
    : name_(std::move(name)), batches_(std::get_if<Batches>(&data)) {
  if (const auto* path = std::get_if<std::string>(&data)) next_ = ArrayFile::read(*path);
  if (const auto* arrays = std::get_if<Arrays>(&data)) next_ = asArrayFile(name_, *arrays);
  if (hasBatches() && !batches_->start) reject("{}: its batches have no `start`", name_);
}

void DataStream::pull() {
  const std::optional<Arrays> batch = pass_ ? pass_() : std::nullopt;
  if (batch) {
    next_ = asArrayFile(fmt::format("{}, batch {}", name_, pulled_++), *batch);
  } else {
    pass_ = nullptr;
  }
}

const ArrayFile& DataStream::peek() {
  if (!next_) pull();
  if (next_) return *next_;
  pass_ = batches_->start();
  pulled_ = 0;
  pull();
  if (!next_) {
    reject("{}: there are no batches{}", name_,
           passes_ > 0 ? " for another pass. Give something that can start again, or ask for fewer steps" : "");
  }
  ++passes_;
  return *next_;
}

ArrayFile DataStream::take() {
  peek();
  return hasBatches() ? *std::exchange(next_, std::nullopt) : *next_;
}

bool DataStream::hasEnded() {
  if (!next_) pull();
  return !hasBatches() || !next_;
}

void DataStream::forEach(const std::function<void(const ArrayFile&)>& use) {
  do {
    use(take());
  } while (!hasEnded());
}

}  // namespace onnxfit
