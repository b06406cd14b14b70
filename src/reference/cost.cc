#include "reference/cost.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "ir/loop.h"
#include "ir/window.h"

namespace onnxfit::reference {
namespace {

/// The elements along the axes from `first` on. An empty axis counts as 1, since the others are still looped over.
double extentOf(const Shape& shape, size_t first = 0) {
  double extent = 1;
  for (size_t axis = first; axis < shape.size(); ++axis) extent *= std::max(static_cast<double>(shape[axis]), 1.0);
  return extent;
}

}  // namespace

void Cost::add(const Node& node) {
  readsData |= node.op == Op::Input || node.op == Op::State;
  // A leaf's size is bounded by its file, unless the leaf is empty: its other axes can then claim any size.
  if (isLeaf(node.op) && node.types[0].size() > 0) return;
  for (const TensorType& type : node.types) elements += extentOf(type.shape);
  if (isView(node.op) || node.op == Op::Gather) return;
  for (Value operand : node.operands) operations += extentOf(operand.shape());
  if (node.op == Op::Scan) {
    Cost turn;
    for (const Node* inner : Scan(node).body.nodes()) turn.add(*inner);
    // Even an empty node has to be made and kept, once for each turn.
    constexpr double kElementsOfNode = 64;
    elements += static_cast<double>(Scan(node).turns) *
                (turn.elements + kElementsOfNode * static_cast<double>(Scan(node).body.nodes().size()));
    operations += static_cast<double>(Scan(node).turns) * turn.operations;
  } else if (node.op == Op::MatMul) {
    operations += extentOf(node.types[0].shape) * static_cast<double>(node.operands[0].dim(-1));
  } else if (node.op == Op::Attention) {
    operations += (extentOf(node.operands[0].shape()) + extentOf(node.types[0].shape)) *
                  static_cast<double>(node.operands[1].dim(2));
  } else if (node.attributes.has("strides")) {
    const SlidingWindow geometry(node);
    const double depth = node.attributes.has("groups") ? extentOf({node.operands[1].dim(1)}) : 1;
    elements += extentOf(geometry.outputShape, 2) * extentOf(geometry.window);  // The list of taps.
    operations += extentOf(geometry.outputShape) * extentOf(geometry.window) * depth;
  }
}

void Cost::check() const {
  const auto require = [&](double needed, int64_t limit, std::string_view unit) {
    if (readsData) limit *= kDataFoldingFactor;
    if (needed <= static_cast<double>(limit)) return;
    reject("working out its shapes and settings would take more than {} {}. {}", limit, unit,
           readsData ? formatMessage("Use a smaller --batch-size, or export the model without this part.")
                     : "Export the model with its constants folded.");
  };
  require(elements, kMostFoldedElements, "elements");
  require(operations, kMostFoldedOperations, "operations");
}

}  // namespace onnxfit::reference
