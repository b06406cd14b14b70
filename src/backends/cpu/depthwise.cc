// Convolutions in which each channel has a filter of its own. Activations and weights both have their channels last.
//
// The forward pass and the input's gradient are the same sum over taps, with the taps turned round. They are listed
// once for each row and once for each column, so that rank, stride, dilation and padding cost the inner loops nothing.
#include "backends/cpu/simd/depthwise.h"

#include <algorithm>

#include "backends/cpu/fused_convolution.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/simd/rows.h"
#include "backends/cpu/threads.h"
#include "base/measures.h"
#include "ir/window.h"

namespace onnxfit::cpu {
namespace {

using Taps = std::vector<DepthwiseTap>;

/// The floats of a row that wait in the cache for an epilogue.
constexpr int64_t kSegmentFloats = 16384;

/// The window's movement along the spatial axes from `first` to before `last`.
SlidingWindow alongAxes(SlidingWindow sliding, int64_t first, int64_t last) {
  for (Shape* shape : {&sliding.inputShape, &sliding.outputShape}) {
    *shape = joined({1, 1}, sublist(*shape, first + 2, last + 2));
  }
  for (Ints* list : {&sliding.window, &sliding.strides, &sliding.dilations, &sliding.padding}) {
    *list = sublist(*list, first, last);
  }
  return sliding;
}

/// The taps of each target position. `unit` has the offsets of position 1 of the source and of the window.
std::vector<Taps> listTaps(const SlidingWindow& sliding, bool isBackward, DepthwiseTap unit) {
  const auto forward = sliding.taps();
  std::vector<Taps> taps(elementCount(isBackward ? sliding.inputShape : sliding.outputShape));
  for (int64_t output = 0; output < std::ssize(forward); ++output) {
    for (const auto& [input, inWindow] : forward[output]) {
      const auto [target, source] = isBackward ? std::pair(input, output) : std::pair(output, input);
      taps[target].push_back({source * unit.source, inWindow * unit.weight});
    }
  }
  return taps;
}

/// Neighbouring pixels of a row. The targets of its runs count from its start.
struct Segment {
  int64_t firstColumn;
  int64_t columns;
  std::vector<PixelRun> runs;
};

/// Joins each column to the run of the one `spacing` before it, if both use the same weights.
std::vector<PixelRun> findRuns(std::span<const Taps> columns, int64_t spacing, int64_t channels) {
  std::vector<PixelRun> runs;
  std::vector<size_t> runOf(columns.size());
  const auto canJoin = [&](const PixelRun& run, const Taps& taps) {
    return run.length < PixelRun::kLongest &&
           std::ranges::equal(run.taps, taps, {}, &DepthwiseTap::weight, &DepthwiseTap::weight);
  };
  for (int64_t column = 0; column < std::ssize(columns); ++column) {
    const bool joins = column >= spacing && canJoin(runs[runOf[column - spacing]], columns[column]);
    runOf[column] = joins ? runOf[column - spacing] : runs.size();
    if (!joins) runs.push_back({column * channels, 0, columns[column]});
    ++runs[runOf[column]].length;
  }
  return runs;
}

/// A walk over the target in parallel. That is the input for the input's gradient, and otherwise the output.
class Sweep {
 public:
  Sweep(const Node& node, int threads) {
    const SlidingWindow sliding(node);
    const bool isBackward = node.op == Op::ConvInputGrad;
    const Shape& source = isBackward ? sliding.outputShape : sliding.inputShape;
    const Shape& target = isBackward ? sliding.inputShape : sliding.outputShape;
    const int64_t last = std::ssize(sliding.window) - 1;
    const int64_t stride = sliding.strides[last];
    channels_ = source[1];
    sourceImage_ = planeSize(source) * channels_;
    width_ = target.back();
    sourceStep_ = (isBackward ? 1 : stride) * channels_;
    targetStep_ = (isBackward ? stride : 1) * channels_;
    rows_ = listTaps(alongAxes(sliding, 0, last), isBackward,
                     {source.back() * channels_, sliding.window[last] * channels_});
    const std::vector<Taps> columns = listTaps(alongAxes(sliding, last, last + 1), isBackward, {channels_, channels_});
    const int64_t spacing = isBackward ? stride : 1;
    const int64_t longest = roundUp(ceilDiv(kSegmentFloats, channels_), spacing * PixelRun::kLongest);
    for (int64_t first = 0; first < width_; first += longest) {
      const int64_t count = std::min(longest, width_ - first);
      segments_.push_back({first, count, findRuns(std::span(columns).subspan(first, count), spacing, channels_)});
    }
    const int64_t items = target[0] * std::ssize(rows_) * std::ssize(segments_);
    partition_ = Partition(items, elementCount(target) / items, threads);
  }

  int64_t tasks() const { return partition_.tasks(); }

  int64_t channels() const { return channels_; }
  int64_t longestSegment() const { return segments_[0].columns; }

  /// Calls `body(row, sourceOffset, firstPixel, pixels)` for each of the task's segments.
  template <class Body>
  void forEachSegment(int64_t task, const Body& body) const {
    for (int64_t item = partition_.begin(task), end = partition_.end(task); item < end; ++item) {
      const int64_t row = item / std::ssize(segments_);
      const Segment& segment = segments_[item % std::ssize(segments_)];
      body({rows_[row % std::ssize(rows_)], segment.runs, channels_, sourceStep_, targetStep_},
           row / std::ssize(rows_) * sourceImage_, row * width_ + segment.firstColumn, segment.columns);
    }
  }

 private:
  int64_t channels_;
  int64_t sourceImage_;
  int64_t width_;
  int64_t sourceStep_;
  int64_t targetStep_;
  std::vector<Taps> rows_;
  std::vector<Segment> segments_;
  Partition partition_;  // Of the segments of every row of every example.
};

std::unique_ptr<Kernel> makeConvolution(const Sweep& sweep) {
  return kernelFrom([sweep, convolve = depthwiseRoutines().convolve](const KernelArguments& arguments) {
    parallelTasks(sweep.tasks(), [&](int64_t task, int /*thread*/) {
      sweep.forEachSegment(task, [&](const DepthwiseRow& row, int64_t source, int64_t pixel, int64_t /*pixels*/) {
        convolve(row, arguments.floats(2) + pixel * row.channels, arguments.floats(0) + source, arguments.floats(1));
      });
    });
  });
}

std::unique_ptr<Kernel> makeFusedConvolution(const Sweep& sweep, const ConvolutionEpilogue& epilogue, int threads) {
  const int64_t segmentBytes = roundUp(sweep.longestSegment() * sweep.channels() * int64_t{sizeof(float)}, kAlignment);
  const int64_t threadBytes = segmentBytes + epilogue.scratchBytes();
  const auto run = [=, convolve = depthwiseRoutines().convolve](const KernelArguments& arguments) {
    parallelTasks(sweep.tasks(), [&](int64_t task, int thread) {
      std::byte* scratch = arguments.scratch + thread * threadBytes;
      auto* segment = reinterpret_cast<float*>(scratch);
      ConvolutionEpilogue::Task finisher(epilogue, arguments, scratch + segmentBytes);
      sweep.forEachSegment(task, [&](const DepthwiseRow& row, int64_t source, int64_t pixel, int64_t pixels) {
        convolve(row, segment, arguments.floats(0) + source, arguments.floats(1));
        finisher.finish({segment, row.channels, pixel, pixels, 0, row.channels});
      });
    });
  };
  return kernelFrom(run, threads * threadBytes);
}

/// Each task has sums of its own, which are added up in a fixed order.
std::unique_ptr<Kernel> makeWeightGradient(const Sweep& sweep, int64_t weights) {
  const int64_t spacing = roundUp(weights, kAlignment / sizeof(float));
  const auto run = [=, correlate = depthwiseRoutines().correlate,
                    addTo = rowRoutines().addTo](const KernelArguments& arguments) {
    const auto sumsOf = [&](int64_t task) {
      return task == 0 ? arguments.floats(2) : reinterpret_cast<float*>(arguments.scratch) + (task - 1) * spacing;
    };
    parallelTasks(sweep.tasks(), [&](int64_t task, int /*thread*/) {
      std::fill_n(sumsOf(task), weights, 0.0F);
      sweep.forEachSegment(task, [&](const DepthwiseRow& row, int64_t source, int64_t pixel, int64_t /*pixels*/) {
        correlate(row, sumsOf(task), arguments.floats(0) + source, arguments.floats(1) + pixel * row.channels);
      });
    });
    for (int64_t task = 1; task < sweep.tasks(); ++task) addTo(sumsOf(0), sumsOf(task), weights);
  };
  return kernelFrom(run, (sweep.tasks() - 1) * spacing * int64_t{sizeof(float)});
}

const Shape& weightShape(const Node& node) {
  return node.op == Op::ConvWeightGrad ? node.types[0].shape : node.operands[1].shape();
}

bool accepts(const Node& node) {
  if (!isConvolution(node.op) || !isAllFloat32(node)) return false;
  const int64_t groups = node.attributes.integer("groups");
  return groups > 1 && weightShape(node)[0] == groups && weightShape(node)[1] == 1 && node.types[0].size() > 0;
}

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) {
  const Node& node = spec.node;
  const Sweep sweep(convolutionOf(node), threads);
  if (node.op == Op::Fused) return makeFusedConvolution(sweep, ConvolutionEpilogue(spec), threads);
  return node.op == Op::ConvWeightGrad ? makeWeightGradient(sweep, node.types[0].size()) : makeConvolution(sweep);
}

std::optional<Packing> packing(const Node& node, size_t slot) {
  if (slot != (node.op == Op::ConvWeightGrad ? 2 : 1)) return std::nullopt;
  const Box whole = Box::whole(weightShape(node));
  return Packing::inOrder(whole, joined(range(1, whole.rank()), {0}));
}

}  // namespace

const KernelFamily kDepthwiseKernels = {accepts, make, everySlot<Form::ChannelsLast>, nullptr, packing};

}  // namespace onnxfit::cpu
