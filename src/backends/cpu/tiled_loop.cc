#include "backends/cpu/tiled_loop.h"

#include <algorithm>
#include <utility>

#include "layout/view.h"

namespace onnxfit::cpu {
namespace {

constexpr int64_t kSmallestTile = 32;
constexpr int64_t kCachedElements = 1 << 15;
/// Every axis but the last two is longer than 1.
constexpr size_t kMostAxes = 66;

}  // namespace

TiledLoop::TiledLoop(TileProgram program, const Shape& shape, const std::vector<Ints>& strides, int threads)
    : program_(std::move(program)), threads_(threads) {
  for (size_t stream = 0; stream < strides.size(); ++stream) {
    if (program_.isSum(stream)) sumStreams_.push_back(stream);
  }
  chooseAxes(shape, strides);
  chooseTasks();
  for (const size_t stream : program_.fetchedStreams()) {
    const int64_t rowStride = axes_[axes_.size() - 2].strides[stream];
    const int64_t columnStride = axes_.back().strides[stream];
    const bool hasGaps = columnStride == 1 ? rowStride > tileColumns_ : rowStride == 1 && columnStride > tileRows_;
    if (hasGaps && std::min(tileRows_, tileColumns_) >= 8) stridedStreams_.push_back(stream);
  }
}

void TiledLoop::chooseAxes(const Shape& shape, const std::vector<Ints>& strides) {
  // Memory is walked in the order of the last stream that has every element: a result, unless all those are sums.
  const auto extent = [&](const Ints& candidate) {
    int64_t elements = 1;
    for (size_t axis = 0; axis < shape.size(); ++axis) elements *= candidate[axis] != 0 ? shape[axis] : 1;
    return elements;
  };
  const Ints& leader = *std::ranges::max_element(strides.rbegin(), strides.rend(), {}, extent);

  for (int64_t axis : memoryOrder(leader)) {
    if (shape[axis] == 1) continue;
    Axis next{shape[axis], {}};
    bool continues = !axes_.empty();
    for (size_t stream = 0; stream < strides.size(); ++stream) {
      next.strides.push_back(strides[stream][axis]);
      continues = continues && axes_.back().strides[stream] == next.strides.back() * next.size;
    }
    if (continues) {
      next.size *= axes_.back().size;
      axes_.pop_back();
    }
    axes_.push_back(std::move(next));
  }
  while (axes_.size() < 2) axes_.insert(axes_.begin(), {1, Ints(strides.size(), 0)});

  // A tile of a few elements costs more to find than to compute, so a longer axis gives the rows if it spans little.
  const auto fillsTile = [&](const Axis& axis) { return axis.size * axes_.back().size >= kSmallestTile; };
  if (const auto rows = std::find_if(axes_.rbegin() + 1, axes_.rend(), fillsTile);
      rows != axes_.rend() && rows->size * std::ranges::max(rows->strides) <= kCachedElements) {
    std::rotate(rows.base() - 1, rows.base(), axes_.end() - 1);
  }

  // A stream that lies the other way round is read a cache line deep, and as wide as the tile then can be.
  int64_t widest = program_.tileSize();
  for (size_t stream = 0; stream < strides.size() && widest == program_.tileSize(); ++stream) {
    if (std::abs(axes_.back().strides[stream]) <= 1) continue;
    const auto across = std::ranges::find_if(axes_, [&](const Axis& axis) { return axis.strides[stream] == 1; });
    if (across == axes_.end()) continue;
    std::rotate(across, across + 1, axes_.end() - 1);
    widest = std::max<int64_t>(32, program_.tileSize() / std::min<int64_t>(axes_[axes_.size() - 2].size, 16) / 16 * 16);
  }
  const int64_t columns = axes_.back().size;
  tileColumns_ = std::min(columns, std::min(widest, roundUp(ceilDiv(columns, ceilDiv(columns, widest)), 16)));
  const int64_t rows = program_.tileSize() / tileColumns_;
  tileRows_ = std::min(axes_[axes_.size() - 2].size, rows >= 8 ? rows / 4 * 4 : rows);  // Fours transpose fastest.
}

void TiledLoop::chooseTasks() {
  int64_t elements = 1;
  for (const Axis& axis : axes_) {
    tileCounts_.push_back(axis.size);
    elements *= axis.size;
  }
  tileCounts_.back() = ceilDiv(tileCounts_.back(), tileColumns_);
  tileCounts_[axes_.size() - 2] = ceilDiv(tileCounts_[axes_.size() - 2], tileRows_);
  const int64_t tiles = elementCount(tileCounts_);
  partition_ = Partition(tiles, elements / tiles, threads_);
  if (sumStreams_.empty()) return;

  sumSize_ = 1;
  int64_t separateItems = 1;
  bool leading = true;
  for (size_t i = 0; i < axes_.size(); ++i) {
    const bool kept = axes_[i].strides[sumStreams_[0]] != 0;
    sumSize_ *= kept ? axes_[i].size : 1;
    leading &= kept || axes_[i].size == 1;
    separateItems *= leading ? tileCounts_[i] : 1;
  }
  if (separateItems >= std::min<int64_t>(partition_.tasks(), 2 * int64_t{threads_})) {
    tilesPerItem_ = tiles / separateItems;
    partition_ = Partition(separateItems, elements / separateItems, threads_);
  } else {
    // Clearing and adding up the copies must stay cheap beside the sum itself.
    const int64_t affordable = std::max<int64_t>(elements / sumSize_ / 16, 1);
    partition_ = partition_.withAtMost(affordable);
    sumCopies_ = partition_.tasks();
  }
}

int64_t TiledLoop::scratchBytes() const {
  return threads_ * program_.frameBytes() + sumCopies_ * std::ssize(sumStreams_) * sumSize_ * int64_t{sizeof(double)};
}

template <class Body>
void TiledLoop::forEachPartOfSums(const Body& body) const {
  if (sumStreams_.empty()) return;
  const Partition parts(sumSize_, sumCopies_, threads_);
  parallelTasks(parts.tasks(), [&](int64_t task, int /*thread*/) { body(parts.begin(task), parts.end(task)); });
}

void TiledLoop::run(std::byte* const* streams, std::byte* scratch) const {
  auto* sums = reinterpret_cast<double*>(scratch + threads_ * program_.frameBytes());
  const int64_t copySize = std::ssize(sumStreams_) * sumSize_;
  forEachPartOfSums([&](int64_t first, int64_t end) {
    for (int64_t at = 0; at < sumCopies_ * copySize; at += sumSize_) std::fill(sums + at + first, sums + at + end, 0.0);
  });
  parallelTasks(partition_.tasks(), [&](int64_t task, int thread) {
    runTask(task, streams, sums + task % sumCopies_ * copySize, scratch + thread * program_.frameBytes());
  });
  forEachPartOfSums([&](int64_t first, int64_t end) { finishSums(streams, sums, first, end); });
}

void TiledLoop::runTask(int64_t task, std::byte* const* streams, double* sums, std::byte* frameScratch) const {
  TileProgram::Frame frame(program_, frameScratch);
  const size_t down = axes_.size() - 2;
  const size_t across = down + 1;
  for (size_t stream = 0; stream < program_.streamCount(); ++stream) {
    std::byte* start =
        program_.isSum(stream) ? reinterpret_cast<std::byte*>(std::exchange(sums, sums + sumSize_)) : streams[stream];
    frame.window(stream) = {start, axes_[down].strides[stream], axes_[across].strides[stream]};
  }
  std::array<int64_t, kMostAxes> at{};
  const auto moveTo = [&](size_t axis, int64_t position) {
    const int64_t distance = position - std::exchange(at[axis], position);
    for (size_t stream = 0; stream < program_.streamCount(); ++stream)
      frame.window(stream).data += distance * axes_[axis].strides[stream] * program_.elementBytes(stream);
  };
  const auto stepOf = [&](size_t axis) { return axis == across ? tileColumns_ : axis == down ? tileRows_ : 1; };

  const int64_t first = partition_.begin(task) * tilesPerItem_;
  for (int64_t axis = std::ssize(axes_) - 1, rest = first; axis >= 0; rest /= tileCounts_[axis--])
    moveTo(axis, rest % tileCounts_[axis] * stepOf(axis));
  for (int64_t left = partition_.end(task) * tilesPerItem_ - first; left > 0; --left) {
    const int64_t rows = std::min(tileRows_, axes_[down].size - at[down]);
    const int64_t columns = std::min(tileColumns_, axes_[across].size - at[across]);
    size_t axis = across;
    while (axis > 0 && at[axis] + stepOf(axis) >= axes_[axis].size) --axis;
    for (const size_t stream : stridedStreams_) {
      TileWindow next = frame.window(stream);
      int64_t distance = stepOf(axis) * axes_[axis].strides[stream];
      for (size_t inner = axis + 1; inner <= across; ++inner) distance -= at[inner] * axes_[inner].strides[stream];
      next.data += distance * program_.elementBytes(stream);
      prefetchTile(next, program_.elementBytes(stream), tileRows_, tileColumns_);
    }
    frame.run(rows, columns, /*fetchAhead=*/true);
    moveTo(axis, at[axis] + stepOf(axis));
    while (axis < across) moveTo(++axis, 0);
  }
}

void TiledLoop::finishSums(std::byte* const* streams, const double* sums, int64_t first, int64_t end) const {
  for (size_t stream : sumStreams_) {
    auto* result = reinterpret_cast<float*>(streams[stream]);
    for (int64_t i = first; i < end; ++i) {
      double total = 0;
      for (int64_t copy = 0; copy < sumCopies_; ++copy) total += sums[copy * std::ssize(sumStreams_) * sumSize_ + i];
      result[i] = static_cast<float>(total);
    }
    sums += sumSize_;
  }
}

}  // namespace onnxfit::cpu
