// Convolutions and pools. All their tensors are channels-last.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "backends/cuda/kernel_text.h"
#include "backends/cuda/lowering.h"
#include "base/measures.h"
#include "ir/window.h"
#include "passes/passes.h"

namespace onnxfit::cuda {
namespace {

/// With more scratch memory, one convolution would decide the size of the arena.
constexpr int64_t kMostScratchBytes = int64_t{1} << 30;

Shape spatial(const Shape& shape) { return sublist(shape, 2, std::ssize(shape)); }

/// [N, C, positions]
Strided asPlanes(const Strided& x) { return x.reshaped({x.shape[0], x.shape[1], planeSize(x.shape)}); }

/// Runs `lines` for each `n`, `position` and `c` of the result. They have a `window` with `kTaps` taps.
void forEachResult(const Site& site, KernelText& text, std::string_view lines) {
  const SlidingWindow geometry(site.node);
  const Shape input = spatial(geometry.inputShape);
  const Shape output = spatial(geometry.outputShape);
  std::vector<std::string> fields;
  for (Ints field : {input, output, geometry.window, geometry.strides, geometry.dilations}) {
    // An axis of size 0 leaves nothing to visit, but its divisions must compile.
    std::ranges::replace(field, 0, 1);
    fields.push_back(fmt::format("{{{}}}", fmt::join(field, ", ")));
  }
  for (size_t axis = 0; axis < input.size(); ++axis) {
    text.reach((output[axis] + 1) * geometry.strides[axis] + (geometry.window[axis] + 1) * geometry.dilations[axis] +
               geometry.padding[axis]);
  }
  const bool isEmpty = elementCount(input) == 0 || elementCount(output) == 0;
  const Strided result = asPlanes(site.out[0]);
  text.computeIn(site.dtype()).write("result", result).constant("kTaps", isEmpty ? 0 : elementCount(geometry.window));
  text.code(fmt::format("constexpr Window<Index, {}> window = {{{}, {{{}}}}};", input.size(), fmt::join(fields, ", "),
                        fmt::join(geometry.padding, ", ")));
  text.forEach({"n", "position", "c"}, permuted(result.shape, {0, 2, 1}), lines);
}

/// A thread for each element of the result, for what cuDNN does not have.
void convolveDirectly(const Site& site) {
  const SlidingWindow geometry(site.node);
  const int64_t groups = site.node.attributes.integer("groups");
  KernelText text(site.routine);
  text.read("first", asPlanes(site.in[0])).read("second", asPlanes(site.in[1]));
  text.constant("kIn", geometry.inputShape[1] / groups).constant("kOut", geometry.outputShape[1] / groups);
  if (site.node.op == Op::Conv) {
    return forEachResult(site, text, R"(
      T sum = 0;
      for (Index tap = 0; tap < kTaps; ++tap) {
        const Index at = window.inputAt(position, tap);
        for (Index i = 0; i < kIn && at >= 0; ++i) sum += T(first(n, c / kOut * kIn + i, at)) * T(second(c, i, tap));
      }
      result(n, c, position) = sum;)");
  }
  if (site.node.op == Op::ConvInputGrad) {
    return forEachResult(site, text, R"(
      T sum = 0;
      for (Index tap = 0; tap < kTaps; ++tap) {
        const Index at = window.outputAt(position, tap), group = c / kIn * kOut;
        for (Index o = group; o < group + kOut && at >= 0; ++o) sum += T(first(n, o, at)) * T(second(o, c % kIn, tap));
      }
      result(n, c, position) = sum;)");
  }
  // Here the result's n is an output channel, and its position a tap.
  text.constant("kExamples", geometry.inputShape[0]).constant("kOutputs", planeSize(geometry.outputShape));
  forEachResult(site, text, R"(
    f64 sum = 0;
    for (Index output = 0; output < kOutputs && kTaps > 0; ++output) {
      const Index at = window.inputAt(output, position);
      for (Index e = 0; e < kExamples && at >= 0; ++e) sum += T(first(e, n / kOut * kIn + c, at)) * T(second(e, n, output));
    }
    result(n, c, position) = T(sum);)");
}

/// cuDNN takes two or three spatial axes.
OperationGraph::Tensor describe(const Strided& x) {
  const Shape shape = x.rank() == 3 ? joined(x.shape, {1}) : x.shape;
  return {OperationGraph::Tensor::Place::Memory, x.dtype, shape,
          stridesInOrder(shape, channelsLastOrder(std::ssize(shape)))};
}

/// The input's shape with its padding, if padding both ends alike would not give the right output. Few of cuDNN's
/// engines take uneven padding, so the zeros are written out.
std::optional<Shape> unevenlyPadded(const SlidingWindow& geometry) {
  Shape padded = geometry.inputShape;
  bool isEven = true;
  for (size_t axis = 0; axis < geometry.window.size(); ++axis) {
    const int64_t needed = (geometry.outputShape[axis + 2] - 1) * geometry.strides[axis] +
                           (geometry.window[axis] - 1) * geometry.dilations[axis] + 1;
    const int64_t spare = padded[axis + 2] + 2 * geometry.padding[axis] - needed;
    isEven &= spare >= 0 && spare < geometry.strides[axis];
    padded[axis + 2] = needed;
  }
  return isEven ? std::nullopt : std::optional(padded);
}

bool convolveWithCudnn(const Site& site) {
  const Op op = site.node.op;
  const SlidingWindow geometry(site.node);
  std::vector<Strided> given = {site.in[0], site.in[1], site.out[0]};
  const int64_t rank = given[0].rank();
  if (!isFloat(site.dtype()) || rank > 5 || given[0].size() == 0 || given[1].size() == 0) return false;

  Routine routine = site.routine;
  const DType dtype = isRounded(site.node) ? DType::BF16 : site.dtype();
  const std::optional<Shape> padded = unevenlyPadded(geometry);
  const size_t input = op == Op::ConvInputGrad ? 2 : 0;
  const auto withUnitAxis = [&](const Ints& values, int64_t unit) {
    return rank == 3 ? joined(values, {unit}) : values;
  };
  const auto kind = static_cast<OperationGraph::Kind>(static_cast<int>(op) - static_cast<int>(Op::Conv));
  OperationGraph graph{.operations = {{kind,
                                       {0, 1},
                                       2,
                                       withUnitAxis(geometry.strides, 1),
                                       withUnitAxis(geometry.dilations, 1),
                                       withUnitAxis(padded ? Ints(rank - 2) : geometry.padding, 0)}},
                       .mostScratchBytes = kMostScratchBytes};
  std::vector<Strided> whole;  // What cuDNN sees.
  std::vector<Strided> parts;  // Where the given elements are in that.
  for (size_t i = 0; i < given.size(); ++i) {
    if (padded && i == input) {
      Shape covered = given[i].shape;
      for (int64_t axis = 2; axis < rank; ++axis) {
        covered[axis] = std::clamp<int64_t>((*padded)[axis] - geometry.padding[axis - 2], 0, covered[axis]);
      }
      if (i == 2 && covered != given[i].shape) fill(routine, given[i], "0");
      given[i] = given[i].corner(covered);
      whole.push_back(routine.temporary(dtype, *padded, channelsLastOrder(rank)));
      parts.push_back(whole[i].sliced(joined({0, 0}, geometry.padding), Ints(rank, 1), given[i].shape));
      if (i < 2) fill(routine, whole[i], "0");
    } else {
      whole.push_back(conforming(routine, given[i], dtype, channelsLastOrder(rank)));
      parts.push_back(whole[i]);
    }
    if (i < 2 && !coincide(parts[i], given[i])) copy(routine, parts[i], given[i]);
    graph.tensors.push_back(describe(whole[i]));
  }
  LibraryCall* call = site.context.plans.plan(graph);
  if (call == nullptr) return false;
  routine.call(*call, whole);
  if (!coincide(parts[2], given[2])) copy(routine, given[2], parts[2]);
  site.routine = std::move(routine);
  return true;
}

}  // namespace

void lowerConvolution(const Site& site) {
  if (convolveWithCudnn(site)) return;
  if (site.in[0].size() > 0) site.context.noteSlowPath(site.node, "cuDNN has no plan for such a convolution.");
  convolveDirectly(site);
}

// Each element gathers its own gradient from the windows that cover it, so that nothing is added atomically.
void lowerPool(const Site& site) {
  KernelText text(site.routine);
  text.read("source", asPlanes(site.in[0]));
  if (site.node.op == Op::MaxPool) {
    return forEachResult(site, text.write("winners", asPlanes(site.out[1])), R"(
      T largest = kIsReal<T> ? T(-infinity()) : T(0);
      Index winner = -1;
      for (Index tap = 0; tap < kTaps; ++tap) {
        const Index at = window.inputAt(position, tap);
        if (at >= 0 && (winner < 0 || isGreater(T(source(n, c, at)), largest))) largest = source(n, c, at), winner = at;
      }
      result(n, c, position) = largest;
      winners(n, c, position) = winner;)");
  }
  if (site.node.op == Op::MaxPoolGrad) {
    text.read("winners", asPlanes(site.in[1]));
  } else {
    text.code("const auto winners = [](Index, Index, Index) { return Index(0); };");
  }
  text.constant("kIsForward", site.node.op == Op::SumPool).constant("kHasWinners", site.node.op == Op::MaxPoolGrad);
  forEachResult(site, text, R"(
    T sum = 0;
    for (Index tap = 0; tap < kTaps; ++tap) {
      const Index at = kIsForward ? window.inputAt(position, tap) : window.outputAt(position, tap);
      if (at >= 0 && (!kHasWinners || winners(n, c, at) == position)) sum = do_add<T>(sum, source(n, c, at));
    }
    result(n, c, position) = sum;)");
}

}  // namespace onnxfit::cuda
