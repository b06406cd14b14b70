// Operators that rearrange elements by position alone.
#include <algorithm>

#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

Value identity(const OnnxNode& node) { return node.input(0); }

Value reshapeOperator(const OnnxNode& node) {
  const Value x = node.input(0);
  const Shape target = node.knownInts(1);
  const bool allowsZero = node.flag("allowzero");
  Shape shape = target;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 0 && !allowsZero) shape[axis] = x.dim(axis);
  }
  if (const auto inferred = std::ranges::find(shape, -1); inferred != shape.end()) {
    *inferred = 1;
    *inferred = x.size() / std::max<int64_t>(elementCount(shape), 1);
  }
  if (elementCount(shape) != x.size()) {
    reject("cannot reshape {} to {}. Was the model exported for other input shapes?", toString(x.shape()),
           toString(target));
  }
  return reshape(x, shape);
}

Value flattenOperator(const OnnxNode& node) {
  const Value x = node.input(0);
  return flatten(x, node.integer("axis", 1) == x.rank() ? x.rank() : node.axis(1));
}

Value squeezeOperator(const OnnxNode& node) {
  const Value x = node.input(0);
  const Ints axes = wrapAxes(node.intsOrInput("axes", 1).value_or(Ints()), x.rank());
  Shape shape;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (contains(axes, axis) && x.dim(axis) != 1) reject("axis {} of {} is not of size 1", axis, toString(x.shape()));
    if (axes.empty() ? x.dim(axis) != 1 : !contains(axes, axis)) shape.push_back(x.dim(axis));
  }
  return reshape(x, shape);
}

Value unsqueezeOperator(const OnnxNode& node) {
  Value x = node.input(0);
  Ints axes = node.has("axes") ? node.attribute("axes").ints : node.knownInts(1);
  axes = wrapAxes(axes, x.rank() + std::ssize(axes));
  std::ranges::sort(axes);
  for (int64_t axis : axes) x = unsqueeze(x, axis);
  return x;
}

Value transposeOperator(const OnnxNode& node) {
  Ints reversed = range(0, node.input(0).rank());
  std::ranges::reverse(reversed);
  return transpose(node.input(0), node.ints("perm", reversed));
}

Value expand(const OnnxNode& node) {
  return broadcast(node.input(0), broadcastShapes(node.input(0).shape(), node.knownInts(1)));
}

Value tile(const OnnxNode& node) {
  const Value x = node.input(0);
  const Ints repeats = node.knownInts(1);
  if (std::ssize(repeats) != x.rank()) reject("it needs a repeat count for each of {} axes", x.rank());
  Shape once;
  Shape repeated;
  Shape result;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    once.insert(once.end(), {1, x.dim(axis)});
    repeated.insert(repeated.end(), {repeats[axis], x.dim(axis)});
    result.push_back(elementCount({repeats[axis], x.dim(axis)}));
  }
  return reshape(broadcast(reshape(x, once), repeated), result);
}

Value concatOperator(const OnnxNode& node) {
  // Exporters join an empty tensor of any rank to an empty cache.
  Values parts = node.inputs();
  const Value largest = std::ranges::max(parts, {}, &Value::size);
  if (largest.size() > 0) std::erase_if(parts, [](Value part) { return part.size() == 0; });
  return concat(parts, wrapAxis(node.integer("axis"), largest.rank()));
}

Values split(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t axis = node.axis(0);
  const auto count = static_cast<int64_t>(node.outputCount());
  if (node.integer("num_outputs", count) != count) {
    reject("num_outputs is {}, but it has {} outputs", node.integer("num_outputs"), count);
  }
  Ints sizes = node.intsOrInput("split", 1).value_or(Ints());
  for (int64_t left = x.dim(axis); std::ssize(sizes) < count; left -= sizes.back()) {
    sizes.push_back(std::min(left, ceilDiv(x.dim(axis), count)));
  }
  if (std::ssize(sizes) != count) reject("it has {} sizes for {} outputs", sizes.size(), count);
  Values parts;
  int64_t start = 0;
  for (int64_t size : sizes) {
    if (size < 0 || size > x.dim(axis) - start) break;
    parts.push_back(sliceAxis(x, axis, start, size));
    start += size;
  }
  if (start != x.dim(axis) || std::ssize(parts) != count) {
    reject("cannot split an axis of size {} into {}", x.dim(axis), toString(sizes));
  }
  return parts;
}

Value sliceOperator(const OnnxNode& node) {
  Value x = node.input(0);
  const Ints starts = node.has("starts") ? node.attribute("starts").ints : node.knownInts(1);
  const Ints ends = node.has("ends") ? node.attribute("ends").ints : node.knownInts(2);
  const Ints axes = wrapAxes(node.intsOrInput("axes", 3).value_or(range(0, std::ssize(starts))), x.rank());
  const Ints steps = node.intsOrInput("steps", 4).value_or(Ints(starts.size(), 1));
  if (ends.size() != starts.size() || axes.size() != starts.size() || steps.size() != starts.size() ||
      contains(steps, 0)) {
    reject("it needs a start, an end and a non-zero step for each axis");
  }
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t size = x.dim(axes[i]);
    if (size == 0) continue;
    const int64_t step = std::clamp(steps[i], -size, size);
    const int64_t highest = step > 0 ? size : size - 1;
    const auto place = [&](int64_t position, int64_t lowest) {
      return std::clamp(position < 0 ? position + size : position, lowest, highest);
    };
    const int64_t start = place(starts[i], 0);
    const int64_t distance = step > 0 ? place(ends[i], 0) - start : start - place(ends[i], -1);
    x = sliceAxis(x, axes[i], start, ceilDiv(std::max<int64_t>(distance, 0), std::abs(step)), step);
  }
  return x;
}

Value triangle(const OnnxNode& node) {
  const Value x = node.input(0);
  const Shape matrix = {x.dim(-2), x.dim(-1)};
  const Value diagonal = iota(node.graph(), matrix, 1) - iota(node.graph(), matrix, 0);
  const Operand limit = node.hasInput(1) ? Operand(reshape(node.input(1), {})) : Operand(0.0);
  return select(node.flag("upper", true) ? lessEqual(limit, diagonal) : lessEqual(diagonal, limit), x, 0.0);
}

int64_t blockSize(const OnnxNode& node) {
  const int64_t block = node.integer("blocksize");
  if (node.input(0).rank() != 4 || block < 1) reject("it needs a tensor [N, C, H, W] and a positive blocksize");
  return block;
}

/// Whether the depth runs over a block's positions and then the channels, rather than the other way round.
bool hasBlocksFirst(const OnnxNode& node) {
  const std::string mode = node.text("mode", "DCR");
  if (mode != "DCR" && mode != "CRD") reject("mode \"{}\" is not known", mode);
  return mode == "DCR";
}

Value depthToSpace(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t block = blockSize(node);
  const int64_t area = elementCount({block, block});
  if (x.dim(1) % area != 0) reject("{} channels do not divide into blocks of {}", x.dim(1), area);
  const int64_t channels = x.dim(1) / area;
  const Value blocks =
      hasBlocksFirst(node)
          ? transpose(reshape(x, {x.dim(0), block, block, channels, x.dim(2), x.dim(3)}), {0, 3, 4, 1, 5, 2})
          : transpose(reshape(x, {x.dim(0), channels, block, block, x.dim(2), x.dim(3)}), {0, 1, 4, 2, 5, 3});
  return reshape(blocks, {x.dim(0), channels, x.dim(2) * block, x.dim(3) * block});
}

Value spaceToDepth(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t block = blockSize(node);
  if (x.dim(2) % block != 0 || x.dim(3) % block != 0)
    reject("{} does not divide into blocks of {}", toString(x.shape()), block);
  const Value blocks = reshape(x, {x.dim(0), x.dim(1), x.dim(2) / block, block, x.dim(3) / block, block});
  return reshape(transpose(blocks, hasBlocksFirst(node) ? Ints{0, 3, 5, 1, 2, 4} : Ints{0, 1, 3, 5, 2, 4}),
                 {x.dim(0), x.dim(1) * block * block, x.dim(2) / block, x.dim(3) / block});
}

}  // namespace

Operators shapeOperators() {
  return {
      {"Concat", concatOperator, "p"},
      {"DepthToSpace", depthToSpace, "p"},
      {"Expand", expand, "p-"},
      {"Flatten", flattenOperator, "p"},
      {"Identity", identity, "p"},
      {"Reshape", reshapeOperator, "p-"},
      {"Slice", sliceOperator, "p-"},
      {"SpaceToDepth", spaceToDepth, "p"},
      {"Split", split, "p-"},
      {"Squeeze", squeezeOperator, "p-"},
      {"Tile", tile, "p-"},
      {"Transpose", transposeOperator, "p"},
      {"Trilu", triangle, "p-"},
      {"Unsqueeze", unsqueezeOperator, "p-"},
  };
}

}  // namespace onnxfit::onnx
