#include "backends/cpu/tiled_loop.h"

#include <algorithm>
#include <utility>

#include "layout/view.h"

namespace onnxfit::cpu {

TiledLoop::TiledLoop(TileProgram program, const Shape& shape, const std::vector<Ints>& strides, int threads)
    : program_(std::move(program)), threads_(threads) {
  for (size_t stream = 0; stream < strides.size(); ++stream) {
    if (program_.isSum(stream)) sumStreams_.push_back(stream);
  }
  chooseAxes(shape, strides);
  chooseTasks();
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

  // A stream that lies the other way round is read in squarish tiles, so that both directions use whole cache lines.
  int64_t widest = program_.tileSize();
  for (size_t stream = 0; stream < strides.size() && widest == program_.tileSize(); ++stream) {
    if (std::abs(axes_.back().strides[stream]) <= 1) continue;
    const auto across = std::ranges::find_if(axes_, [&](const Axis& axis) { return axis.strides[stream] == 1; });
    if (across == axes_.end()) continue;
    std::rotate(across, across + 1, axes_.end() - 1);
    widest = std::max<int64_t>(32, program_.tileSize() / axes_[axes_.size() - 2].size / 16 * 16);
  }
  const int64_t columns = axes_.back().size;
  tileColumns_ = std::min(columns, std::min(widest, roundUp(ceilDiv(columns, ceilDiv(columns, widest)), 16)));
  tileRows_ = std::min(axes_[axes_.size() - 2].size, program_.tileSize() / tileColumns_);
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

void TiledLoop::run(std::byte* const* streams, std::byte* scratch) const {
  auto* sums = reinterpret_cast<double*>(scratch + threads_ * program_.frameBytes());
  const int64_t copySize = std::ssize(sumStreams_) * sumSize_;
  std::fill_n(sums, sumCopies_ * copySize, 0.0);
  parallelTasks(partition_.tasks(), [&](int64_t task, int thread) {
    runTask(task, streams, sums + task % sumCopies_ * copySize, scratch + thread * program_.frameBytes());
  });
  finishSums(streams, sums);
}

void TiledLoop::runTask(int64_t task, std::byte* const* streams, double* sums, std::byte* frameScratch) const {
  TileProgram::Frame frame(program_, frameScratch);
  const Axis& rows = axes_[axes_.size() - 2];
  const Axis& columns = axes_.back();
  const int64_t tilesPerRow = tileCounts_.back();
  const int64_t tilesPerPlane = tilesPerRow * tileCounts_[axes_.size() - 2];
  const int64_t end = partition_.end(task) * tilesPerItem_;
  for (int64_t tile = partition_.begin(task) * tilesPerItem_; tile < end;) {
    const int64_t plane = tile / tilesPerPlane;
    int64_t row = tile % tilesPerPlane / tilesPerRow * tileRows_;
    int64_t column = tile % tilesPerRow * tileColumns_;
    double* nextSum = sums;
    for (size_t stream = 0; stream < program_.streamCount(); ++stream) {
      int64_t offset = row * rows.strides[stream] + column * columns.strides[stream];
      for (int64_t axis = std::ssize(axes_) - 3, rest = plane; axis >= 0; rest /= axes_[axis--].size) {
        offset += rest % axes_[axis].size * axes_[axis].strides[stream];
      }
      std::byte* base = program_.isSum(stream)
                            ? reinterpret_cast<std::byte*>(std::exchange(nextSum, nextSum + sumSize_))
                            : streams[stream];
      frame.window(stream) = {base + offset * program_.elementBytes(stream), rows.strides[stream],
                              columns.strides[stream]};
    }

    // Within a plane the windows only slide, which spares the divisions above.
    for (const int64_t last = std::min(end, (plane + 1) * tilesPerPlane); tile < last; ++tile) {
      frame.run(std::min(tileRows_, rows.size - row), std::min(tileColumns_, columns.size - column),
                /*fetchAhead=*/true);
      const bool endsRow = column + tileColumns_ >= columns.size;
      const int64_t down = endsRow ? tileRows_ : 0;
      const int64_t right = endsRow ? -column : tileColumns_;
      row += down;
      column += right;
      for (size_t stream = 0; stream < program_.streamCount(); ++stream) {
        TileProgram::Window& window = frame.window(stream);
        window.data += (down * window.rowStride + right * window.columnStride) * program_.elementBytes(stream);
      }
    }
  }
}

void TiledLoop::finishSums(std::byte* const* streams, const double* sums) const {
  for (size_t stream : sumStreams_) {
    auto* result = reinterpret_cast<float*>(streams[stream]);
    for (int64_t i = 0; i < sumSize_; ++i) {
      double total = 0;
      for (int64_t copy = 0; copy < sumCopies_; ++copy) total += sums[copy * std::ssize(sumStreams_) * sumSize_ + i];
      result[i] = static_cast<float>(total);
    }
    sums += sumSize_;
  }
}

}  // namespace onnxfit::cpu
