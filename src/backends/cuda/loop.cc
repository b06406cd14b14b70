// A block's threads form a rectangle, with one side along the axes that stay and one along those that are reduced.
// Neighbours lie along whichever is innermost in memory, and each takes a pack of elements at a time. Where that gives
// too few blocks, the reduction is cut into slices, and a second loop combines those.
#include "backends/cuda/loop.h"

#include <algorithm>
#include <bit>

#include "backends/cuda/kernel_text.h"
#include "base/error.h"

namespace onnxfit::cuda {
namespace {

constexpr int64_t kPack = 4;
/// A few blocks for each multiprocessor of a large GPU.
constexpr int64_t kEnoughBlocks = 512;
/// With fewer rounds for each thread, combining the threads' totals would take longer than reading.
constexpr int64_t kLeastRounds = 8;
constexpr int64_t kWarp = 32;

struct Axis {
  int64_t size;
  Ints strides;  ///< Of each tensor.
};
using Axes = std::vector<Axis>;

int64_t strideOf(const Strided& tensor, int64_t axis) { return tensor.shape[axis] == 1 ? 0 : tensor.strides[axis]; }

bool isInMemory(const Strided& tensor) { return tensor.start.slot != Word::kNumber; }

Shape sizesOf(const Axes& axes) {
  Shape sizes;
  for (const Axis& axis : axes) sizes.push_back(axis.size);
  return sizes;
}

/// Adds an inner axis, or merges it with the last if it continues that in every tensor.
void append(Axes& axes, const Axis& inner) {
  const auto continues = [&](int64_t outer, int64_t stride) { return outer == stride * inner.size; };
  if (axes.empty() || !std::ranges::equal(axes.back().strides, inner.strides, continues)) return axes.push_back(inner);
  axes.back() = {axes.back().size * inner.size, inner.strides};
}

int powerOfTwoFor(int64_t count, int64_t most) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::min(count, most)));
}

/// The result of combining nothing.
std::string identityOf(Op combine, DType dtype) {
  if (combine == Op::Add || combine == Op::Mul) return combine == Op::Add ? "0" : "1";
  const bool lowest = combine == Op::Max;
  if (isFloat(dtype)) return lowest ? "-infinity()" : "infinity()";
  if (dtype == DType::Bool) return lowest ? "0" : "1";
  if (isUnsignedInteger(dtype)) return lowest ? "0" : "~0ULL";
  return fmt::format("{}i64(~0ULL >> {})", lowest ? "~" : "", 65 - 8 * byteSize(dtype));
}

class LoopWriter {
 public:
  LoopWriter(Routine& routine, const Loop& loop)
      : routine_(routine), loop_(loop), tensors_(loop.reads), text_(routine) {
    for (const auto* results : {&loop.writes, &loop.totals}) {
      for (const Loop::Result& result : *results) tensors_.push_back(result.tensor);
    }
    findAxes();
    divide();
  }

  void write() {
    declare();
    text_.code("for (Index r = slice * kDown + down; k < kept && r < reduced; r += slices * kDown) {");
    text_.code(unravel("k", namesOf("k", kept_), sizesOf(kept_)) +
               unravel("r", namesOf("r", reduced_), sizesOf(reduced_)));
    for (size_t i = 0; i < firstTotal(); ++i) open(i);
    text_.code(fmt::format("#pragma unroll\nfor (int v = 0; v < {}; ++v) {{", pack_));
    writeBody();
    text_.code("}");
    for (size_t i = firstWrite(); i < firstTotal(); ++i) {
      if (isPacked(i)) text_.code(fmt::format("*({1}*)(p{0} + at{0}) = pack{0};", i, packType(i)));
    }
    text_.code("}");
    writeTotals();
    text_.launch(tiles() * slices_, kThreads, isFlat_);
    if (slices_ > 1) combineSlices();
  }

 private:
  size_t firstWrite() const { return loop_.reads.size(); }
  size_t firstTotal() const { return firstWrite() + loop_.writes.size(); }
  int64_t keptCount() const { return elementCount(sizesOf(kept_)); }
  int64_t reducedCount() const { return elementCount(sizesOf(reduced_)); }
  int64_t tiles() const { return ceilDiv(keptCount(), across_); }
  Axes& innerAxes() { return isInnerReduced_ ? reduced_ : kept_; }
  /// How many different totals a pack adds to.
  int64_t lanes() const { return isInnerReduced_ ? 1 : pack_; }

  /// The tensor whose order in memory the loop follows.
  const Strided& guide() const {
    if (!loop_.writes.empty()) return loop_.writes[0].tensor;
    return *std::ranges::max_element(tensors_, {}, [](const Strided& tensor) {
      int64_t distinct = isInMemory(tensor) ? 1 : 0;
      for (int64_t axis = 0; axis < tensor.rank(); ++axis)
        distinct *= tensor.strides[axis] == 0 ? 1 : tensor.shape[axis];
      return distinct;
    });
  }

  void findAxes() {
    Ints order = range(0, std::ssize(loop_.shape));
    const Strided& followed = guide();
    std::ranges::stable_sort(order, std::greater(), [&](int64_t axis) {
      return strideOf(followed, axis) == 0 ? INT64_MAX : std::abs(strideOf(followed, axis));
    });
    isInnerReduced_ = !loop_.totals.empty();
    for (const int64_t each : order) {
      if (loop_.shape[each] == 1) continue;
      Axis axis{loop_.shape[each]};
      for (const Strided& tensor : tensors_) axis.strides.push_back(strideOf(tensor, each));
      isInnerReduced_ = contains(loop_.axes, each);
      append(innerAxes(), axis);
    }
    if (innerAxes().empty()) innerAxes().push_back({1, Ints(tensors_.size())});
  }

  void divide() {
    Axis& inner = innerAxes().back();
    const auto isPlain = [](int64_t stride) { return stride == 0 || stride == 1; };
    isFlat_ = kept_.size() + reduced_.size() == 1 && (loop_.totals.empty() || isInnerReduced_) &&
              std::ranges::all_of(inner.strides, isPlain);
    pack_ = inner.size % kPack == 0 ? kPack : 1;
    laneStrides_ = inner.strides;
    inner.size /= pack_;
    for (int64_t& stride : inner.strides) stride *= pack_;

    if (isFlat_) {
      down_ = isInnerReduced_ ? kThreads : 1;
    } else if (isInnerReduced_) {
      down_ = powerOfTwoFor(reducedCount(), kThreads);
    } else {
      down_ = powerOfTwoFor(reducedCount(), kThreads / powerOfTwoFor(keptCount(), kWarp));
    }
    across_ = kThreads / down_;
    slices_ = std::max<int64_t>(std::min(kEnoughBlocks / tiles(), reducedCount() / (down_ * kLeastRounds)), 1);
    for (size_t i = firstTotal(); i < tensors_.size() && slices_ > 1; ++i) {
      tensors_[i] = routine_.temporary(computedDType(tensors_[i].dtype), {slices_, keptCount() * lanes()});
    }
  }

  /// A flat loop leaves its sizes out of its text, so that one kernel serves tensors of all sizes.
  void declare() {
    const auto number = [&](std::string_view name, int64_t value) {
      isFlat_ ? text_.argument(name, value) : text_.constant(name, value);
    };
    number("kept", keptCount());
    number("reduced", reducedCount());
    number("slices", slices_);
    text_.reach(elementCount(loop_.shape)).constant("kAcross", across_).constant("kDown", down_);
    text_.code(isInnerReduced_ ? "const int across = threadIdx.x / kDown, down = threadIdx.x % kDown;"
                               : "const int across = threadIdx.x % kAcross, down = threadIdx.x / kAcross;");
    if (!isFlat_) text_.constant("kTiles", tiles());
    text_.code(!isFlat_          ? "const Index k = block % kTiles * kAcross + across, slice = block / kTiles;"
               : isInnerReduced_ ? "const Index k = 0, slice = block;"
                                 : "const Index k = block * kAcross + across, slice = 0;");
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (isInMemory(tensors_[i])) text_.pointer(fmt::format("p{}", i), tensors_[i], /*writes=*/i >= firstWrite());
      if (!isInMemory(tensors_[i]))
        text_.argument(fmt::format("p{}", i), tensors_[i].start.offset / byteSize(DType::I64));
      if (i < firstTotal()) continue;
      const DType dtype = loop_.totals[i - firstTotal()].tensor.dtype;
      text_.code(fmt::format("{1} total{0}[{2}];\nfor (auto& lane : total{0}) lane = {3};", i, computedType(dtype),
                             lanes(), identityOf(loop_.combine, dtype)));
    }
  }

  static std::vector<std::string> namesOf(std::string_view letter, const Axes& axes) {
    std::vector<std::string> names;
    for (size_t i = 0; i < axes.size(); ++i) names.push_back(fmt::format("{}{}", letter, i));
    return names;
  }

  static std::string offsetOf(size_t tensor, std::string_view letter, const Axes& axes) {
    std::string text;
    for (size_t i = 0; i < axes.size(); ++i) {
      if (axes[i].strides[tensor] != 0) text += fmt::format(" + {}{} * {}", letter, i, axes[i].strides[tensor]);
    }
    return text;
  }

  bool isPacked(size_t i) const {
    const auto keepsAlignment = [&](const Axis& axis) { return axis.strides[i] % pack_ == 0; };
    return pack_ > 1 && laneStrides_[i] == 1 && isInMemory(tensors_[i]) &&
           tensors_[i].alignment() >= pack_ * byteSize(tensors_[i].dtype) &&
           std::ranges::all_of(kept_, keepsAlignment) && std::ranges::all_of(reduced_, keepsAlignment);
  }

  std::string packType(size_t i) const { return fmt::format("Pack<{}, {}>", storedType(tensors_[i].dtype), pack_); }

  void open(size_t i) {
    text_.code(fmt::format("const Index at{} = 0{}{};", i, offsetOf(i, "k", kept_), offsetOf(i, "r", reduced_)));
    if (isPacked(i)) {
      text_.code(i < firstWrite() ? fmt::format("const auto pack{0} = *(const {1}*)(p{0} + at{0});", i, packType(i))
                                  : fmt::format("{1} pack{0};", i, packType(i)));
    }
  }

  std::string elementOf(size_t i) const {
    if (isPacked(i)) return fmt::format("pack{}.at[v]", i);
    const std::string offset = fmt::format("at{} + v * {}", i, laneStrides_[i]);
    return isInMemory(tensors_[i]) ? fmt::format("p{}[{}]", i, offset) : fmt::format("p{} + {}", i, offset);
  }

  void writeBody() {
    for (size_t i = 0; i < firstWrite(); ++i) {
      text_.code(fmt::format("const {} x{} = {};", computedType(tensors_[i].dtype), i, elementOf(i)));
    }
    text_.code(loop_.body);
    for (size_t i = firstWrite(); i < firstTotal(); ++i) {
      text_.code(fmt::format("{} = {}({});", elementOf(i), computedType(tensors_[i].dtype),
                             loop_.writes[i - firstWrite()].value));
    }
    for (size_t i = firstTotal(); i < tensors_.size(); ++i) {
      text_.code(fmt::format("total{0}[v % {1}] = do_{2}<{3}>(total{0}[v % {1}], {4});", i, lanes(),
                             nameOf(loop_.combine), computedType(tensors_[i].dtype),
                             loop_.totals[i - firstTotal()].value));
    }
  }

  void writeTotals() {
    if (loop_.totals.empty()) return;
    text_.code(unravel("k", namesOf("k", kept_), sizesOf(kept_)));
    for (size_t i = firstTotal(); i < tensors_.size(); ++i) {
      // A flat loop's total has one element, so the first form suits it with any number of slices.
      const std::string place = isFlat_ || slices_ > 1
                                    ? fmt::format("(slice * kept + k) * {} + v", lanes())
                                    : fmt::format("v * {}{}", laneStrides_[i], offsetOf(i, "k", kept_));
      text_.code(
          fmt::format("#pragma unroll\nfor (int v = 0; v < {1}; ++v) {{\n"
                      "const auto whole = acrossThreads<{2}, kDown, {3}>(total{0}[v], COMBINE(do_{4}));\n"
                      "if (down == 0 && k < kept) p{0}[{5}] = whole;\n}}",
                      i, lanes(), kThreads, isInnerReduced_ ? 1 : across_, nameOf(loop_.combine), place));
    }
  }

  void combineSlices() {
    Loop second{.shape = joined({slices_}, sizesOf(kept_)), .axes = {0}, .combine = loop_.combine};
    second.shape.push_back(lanes());
    for (size_t i = firstTotal(); i < tensors_.size(); ++i) {
      Strided total = loop_.totals[i - firstTotal()].tensor;
      total.shape = replaced(second.shape, 0, 1);
      total.strides = {0};
      for (const Axis& axis : kept_) total.strides.push_back(axis.strides[i]);
      total.strides.push_back(laneStrides_[i]);
      second.totals.push_back({total, fmt::format("x{}", second.reads.size())});
      second.reads.push_back(tensors_[i].reshaped(second.shape));
    }
    addLoop(routine_, second);
  }

  Routine& routine_;
  const Loop& loop_;
  std::vector<Strided> tensors_;  // The reads, the writes and the totals.
  KernelText text_;
  Axes kept_;  // Outermost first, as in `reduced_`. The innermost axis of all counts packs.
  Axes reduced_;
  Ints laneStrides_;  // Within a pack.
  bool isInnerReduced_ = false;
  bool isFlat_ = false;
  int64_t pack_ = 1;
  int across_ = 1;
  int down_ = 1;
  int64_t slices_ = 1;
};

}  // namespace

void addLoop(Routine& routine, const Loop& loop) {
  if (elementCount(loop.shape) > 0) return LoopWriter(routine, loop).write();
  for (const auto& [tensor, value] : loop.totals) fill(routine, tensor, identityOf(loop.combine, tensor.dtype));
}

void copy(Routine& routine, const Strided& to, const Strided& from) {
  addLoop(routine, {.shape = to.shape, .reads = {from}, .writes = {{to, "x0"}}});
}

void fill(Routine& routine, const Strided& to, const std::string& value) {
  addLoop(routine, {.shape = to.shape, .writes = {{to, value}}});
}

Strided conforming(Routine& routine, const Strided& tensor, DType dtype, const Ints& order) {
  // Libraries move 16 bytes at a time.
  const Ints strides = stridesInOrder(tensor.shape, order);
  if (tensor.dtype != dtype || tensor.alignment() < 16 || !sameStrides(tensor.shape, tensor.strides, strides)) {
    return routine.temporary(dtype, tensor.shape, order);
  }
  return {tensor.start, dtype, tensor.shape, strides, tensor.phase};
}

bool coincide(const Strided& a, const Strided& b) {
  return a.start.slot == b.start.slot && a.start.offset == b.start.offset;
}

}  // namespace onnxfit::cuda
