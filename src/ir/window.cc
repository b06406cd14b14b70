#include "ir/window.h"

namespace onnxfit {
namespace {

Shape spatial(const Shape& shape) { return sublist(shape, 2, std::ssize(shape)); }

}  // namespace

SlidingWindow::SlidingWindow(const Node& node)
    : inputShape(node.operands[0].shape()),
      outputShape(node.op == Op::ConvWeightGrad ? node.operands[1].shape() : node.types[0].shape),
      strides(node.attributes.ints("strides")),
      dilations(node.attributes.ints("dilations")),
      padding(node.attributes.ints("padding")) {
  if (node.op == Op::ConvInputGrad || node.op == Op::MaxPoolGrad || node.op == Op::SumPoolGrad) {
    std::swap(inputShape, outputShape);
  }
  if (node.attributes.has("window")) {
    window = node.attributes.ints("window");
  } else {
    window = spatial(node.op == Op::ConvWeightGrad ? node.types[0].shape : node.operands[1].shape());
  }
}

std::vector<std::vector<SlidingWindow::Tap>> SlidingWindow::taps() const {
  const Shape input = spatial(inputShape);
  const Shape output = spatial(outputShape);
  const int64_t windowSize = elementCount(window);
  std::vector<std::vector<Tap>> taps(elementCount(output));
  Ints position(output.size());
  Ints offset(window.size());
  for (std::vector<Tap>& covered : taps) {
    for (int64_t inWindow = 0; inWindow < windowSize; ++inWindow, advance(offset, window)) {
      int64_t flat = 0;
      bool inside = true;
      for (size_t axis = 0; axis < input.size(); ++axis) {
        const int64_t at = position[axis] * strides[axis] + offset[axis] * dilations[axis] - padding[axis];
        inside &= at >= 0 && at < input[axis];
        flat = flat * input[axis] + at;
      }
      if (inside) covered.push_back({flat, inWindow});
    }
    advance(position, output);
  }
  return taps;
}

}  // namespace onnxfit
