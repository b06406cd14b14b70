#include <cmath>
#include <limits>

#include "base/measures.h"
#include "ir/window.h"
#include "reference/families.h"

namespace onnxfit::reference {
namespace {

/// Calls `visit(x, w, y)` with the flat positions of every product that the convolution adds up.
template <class Visit>
void forEachProduct(const Node& node, Visit visit) {
  const SlidingWindow geometry(node);
  const auto taps = geometry.taps();
  const int64_t groups = node.attributes.integer("groups");
  const int64_t inChannels = geometry.inputShape[1];
  const int64_t outChannels = geometry.outputShape[1];
  const int64_t inPerGroup = inChannels / groups;
  const int64_t inputPlane = planeSize(geometry.inputShape);
  const int64_t windowSize = elementCount(geometry.window);
  for (int64_t plane = 0; plane < geometry.outputShape[0] * outChannels; ++plane) {
    const int64_t out = plane % outChannels;
    const int64_t firstIn = plane / outChannels * inChannels + out / (outChannels / groups) * inPerGroup;
    for (int64_t in = 0; in < inPerGroup; ++in) {
      for (int64_t position = 0; position < std::ssize(taps); ++position) {
        for (const auto& tap : taps[position]) {
          visit((firstIn + in) * inputPlane + tap.input, (out * inPerGroup + in) * windowSize + tap.inWindow,
                plane * std::ssize(taps) + position);
        }
      }
    }
  }
}

/// Calls `visit(x, y, x's position in its plane)` with the flat positions of every element that a window covers.
template <class Visit>
void forEachCovered(const Node& node, Visit visit) {
  const SlidingWindow geometry(node);
  const auto taps = geometry.taps();
  const int64_t inputPlane = planeSize(geometry.inputShape);
  for (int64_t plane = 0; plane < geometry.inputShape[0] * geometry.inputShape[1]; ++plane) {
    for (int64_t position = 0; position < std::ssize(taps); ++position) {
      for (const auto& tap : taps[position]) {
        visit(plane * inputPlane + tap.input, plane * std::ssize(taps) + position, tap.input);
      }
    }
  }
}

/// A window that covers only padding gives -inf, at position -1.
Tensors maxPool(const Node& node, const Tensor& x) {
  std::vector<double> maxima(node.types[0].size(), -std::numeric_limits<double>::infinity());
  Ints positions(maxima.size(), -1);
  forEachCovered(node, [&](int64_t from, int64_t to, int64_t position) {
    if (positions[to] >= 0 && x.real(from) <= maxima[to]) return;
    if (std::isnan(maxima[to])) return;
    maxima[to] = x.real(from);
    positions[to] = position;
  });
  return {Tensor::ofReals(node.types[0], maxima), Tensor::ofInts(node.types[1], positions)};
}

}  // namespace

Tensor evaluateConvolution(const Node& node, const Tensors& operands) {
  const std::vector<double> a = operands[0].reals();
  const std::vector<double> b = operands[1].reals();
  std::vector<double> result(node.types[0].size());
  forEachProduct(node, [&](int64_t x, int64_t w, int64_t y) {
    if (node.op == Op::Conv) result[y] += a[x] * b[w];
    if (node.op == Op::ConvInputGrad) result[x] += a[y] * b[w];
    if (node.op == Op::ConvWeightGrad) result[w] += a[x] * b[y];
  });
  return Tensor::ofReals(node.types[0], result);
}

Tensors evaluatePool(const Node& node, const Tensors& operands) {
  const Tensor& source = operands[0];
  if (node.op == Op::MaxPool) return maxPool(node, source);
  Accumulators sums(node.types[0], Op::Add);
  if (node.op == Op::MaxPoolGrad) {
    const int64_t inputPlane = planeSize(node.types[0].shape);
    const int64_t outputPlane = planeSize(source.shape());
    for (int64_t y = 0; y < source.size(); ++y) {
      const int64_t position = operands[1].integer(y);
      if (position >= 0 && position < inputPlane) sums.add(y / outputPlane * inputPlane + position, source, y);
    }
  } else {
    forEachCovered(node, [&](int64_t x, int64_t y, int64_t /*position*/) {
      node.op == Op::SumPool ? sums.add(y, source, x) : sums.add(x, source, y);
    });
  }
  return {sums.result()};
}

}  // namespace onnxfit::reference
