#include "model_grower.h"

#include <cmath>
#include <limits>
#include <numbers>

#include "graph_grower.h"
#include "ir/rewrite.h"

namespace onnxfit::test {
namespace {

/// Of one example. It keeps the oracle quick.
constexpr int64_t kMostElements = 600;
/// Large, so that a norm over one or two numbers does not magnify their rounding.
constexpr double kEpsilon = 0.125;

/// The first axis of every value is a multiple of kBatch, and there is at least one more.
class ModelGrower : GraphGrower {
 public:
  ModelGrower(TestGraph& t, const Random& random, int64_t examples)
      : GraphGrower(t, random, /*firstAxis=*/1), examples_(examples) {}

  GrownModel run() {
    values_ = {oneIn(3) ? lookups() : leaf(joined({kBatch}, sizes(upTo(3))), DType::F32)};
    Values branches;
    for (int64_t left = oneIn(4) ? upTo(7) : upTo(3); left > 0; --left) {
      const Value x = oneIn(5) ? pick() : values_.back();
      if (x != values_.back()) branches.push_back(values_.back());
      values_.push_back(shrunk(oneIn(4) ? next(x) : layer(x)));
    }
    Value x = withRank(values_.back(), 1 + upTo(2));
    for (Value branch : branches) x = x + spreadOver(x, branch);
    t_.out(head(x));
    model_.graph = std::make_shared<Graph>(withoutDeadNodes(t_.graph));
    return std::move(model_);
  }

 private:
  bool oneIn(int64_t count) { return test::oneIn(random_, count); }
  int64_t upTo(int64_t most) { return between(random_, 1, most); }

  /// Mostly small. Now and then it is near the end of a vector or a tile.
  int64_t size() {
    if (oneIn(30)) return oneOf(random_, {63, 64, 65, 130});
    return oneIn(6) ? oneOf(random_, {15, 16, 17, 24, 32, 33}) : upTo(8);
  }
  Shape sizes(int64_t count) {
    Shape shape = {size()};
    while (std::ssize(shape) < count) shape.push_back(std::min(size(), ceilDiv(kMostElements, elementCount(shape))));
    return shape;
  }
  int64_t divisorOf(int64_t number) {
    int64_t divisor = upTo(ceilDiv(2 * number, 3));
    while (number % divisor != 0) --divisor;
    return divisor;
  }

  // Leaves.

  Value leaf(const Shape& shape, DType dtype) override {
    if (shape[0] % kBatch != 0) return weight(shape);
    const Shape example = replaced(shape, 0, shape[0] / kBatch);
    if (dtype == DType::F32 && !values_.empty() && oneIn(2)) return repeated(weight(example), shape);
    return reshape(fed(randomTensor(random_, {dtype, joined({examples_}, example)})), shape);
  }

  static Value repeated(Value example, const Shape& shape) {
    return reshape(broadcast(example, joined({kBatch}, example.shape())), shape);
  }

  Value fed(const Tensor& array) {
    const Value value = t_.in(replaced(array.shape(), 0, kBatch), array.dtype());
    model_.data[value.node().attributes.text("name")] = array;
    return value;
  }

  Tensor integers(const TensorType& type, int64_t low, int64_t high) {
    Tensor tensor(type);
    for (int64_t i = 0; i < tensor.size(); ++i) tensor.setInteger(i, between(random_, low, high));
    return tensor;
  }

  Value stored(const Tensor& value) {
    const std::string name = "w" + std::to_string(model_.weights.size());
    model_.weights[name] = value;
    return state(t_.graph, name, value.type());
  }

  Value plainWeight(const Shape& shape, int64_t terms) {
    Tensor value = randomTensor(random_, {DType::F32, shape});
    for (int64_t i = 0; i < value.size(); ++i) value.setReal(i, value.real(i) / std::sqrt(terms + 1));
    return weights_.emplace_back(stored(value));
  }

  /// One that is summed over `terms` at a time. It may be a view, or be tied to an earlier one.
  Value weight(const Shape& shape, int64_t terms = 3) {
    const int64_t last = std::ssize(shape) - 1;
    for (Value earlier : weights_) {
      if (earlier.size() != elementCount(shape) || earlier.size() == 0 || !oneIn(3)) continue;
      const Value turned = moveAxis(earlier, 0, earlier.rank() - 1);
      return reshape(turned.shape() == shape ? turned : earlier, shape);
    }
    const int64_t axis = between(random_, 0, last);
    const auto withLength = [&](int64_t length) { return plainWeight(replaced(shape, axis, length), terms); };
    switch (elementCount(shape) > 1 ? upTo(14) : 0) {
      case 1:
      case 2: return moveAxis(plainWeight(joined(sublist(shape, 1, last + 1), {shape[0]}), terms), last, 0);
      case 3: return reshape(plainWeight({elementCount(shape)}, terms), shape);
      case 4: return sliceAxis(withLength(shape[axis] + 2), axis, upTo(2), shape[axis]);
      case 5: return concat({withLength(shape[axis] / 2), withLength(ceilDiv(shape[axis], 2))}, axis);
      case 6: return cast(stored(integers({DType::I8, shape}, -99, 99)), DType::F32) * (0.02 / std::sqrt(terms + 1));
      default: return plainWeight(shape, terms);
    }
  }

  // Shapes.

  /// With the examples on an axis of their own, and if possible the same last axis.
  Value withRank(Value x, int64_t rank) {
    if (x.rank() == rank && x.dim(0) == kBatch) return x;
    Shape shape = {rank == 2 ? x.size() / kBatch : x.dim(-1)};
    while (std::ssize(shape) + 1 < rank) {
      const int64_t rest = x.size() / kBatch / elementCount(shape);
      shape.insert(shape.begin(), std::ssize(shape) + 2 == rank ? rest : divisorOf(rest));
    }
    return reshape(x, joined({kBatch}, shape));
  }

  Value shrunk(Value x) {
    while (x.size() / kBatch > kMostElements) {
      if (x.dim(0) != kBatch) x = withRank(x, x.rank() + 1);
      const int64_t axis = std::max_element(x.shape().begin() + 1, x.shape().end()) - x.shape().begin();
      x = sliceAxis(x, axis, 0, x.dim(axis) / 2, upTo(2));
    }
    return x;
  }

  /// A number for each example of `other`, in a shape that can be added to `x`.
  Value spreadOver(Value x, Value other) {
    return reshape(linear(withRank(other, 2), 1), replaced(Shape(x.rank(), 1), 0, kBatch));
  }

  // Layers.

  Value layer(Value x) {
    switch (upTo(16)) {
      case 1:
      case 2: return activation(linear(x, size()));
      case 3:
      case 4:
      case 5: return x + perhapsDropped(mlp(oneIn(2) ? norm(x) : x));
      case 6:
      case 7:
      case 8: return attention(withRank(x, 3));
      case 9:
      case 10: return convolution(withRank(x, oneOf(random_, {3, 4, 4, 4, 5})));
      case 11: return oneIn(40) ? wideConvolution(x) : pool(withRank(x, 2 + upTo(2)));
      case 12: return norm(x);
      case 13: return concat({withRank(x, 2), withRank(lookups(), 2)}, 1);
      case 14: return acrossExamples(withRank(x, 2 + between(random_, 0, 1)));
      default: return alongAxis(x, upTo(x.rank() - 1));
    }
  }

  Value linear(Value x, int64_t columns) {
    const Value y = matmul(x, weight({x.dim(-1), columns}, x.dim(-1)));
    return oneIn(3) ? y : y + weight({columns});
  }

  Value activation(Value x) {
    switch (upTo(8)) {
      case 1: return tanh(x);
      case 2:
      case 3: return maximum(x, 0.0);
      case 4: return gelu(x, oneIn(2));
      case 5: return x * (erf(x / std::numbers::sqrt2) + 1.0) * 0.5;
      case 6: return x * sigmoid(x);
      case 7: return select(less(x, 0.0), 0.25 * x, x);
      default: return x;
    }
  }

  Value perhapsDropped(Value x) {
    if (!oneIn(4)) return x;
    const Attributes draws = {{"stream", int64_t{x.id()}}, {"per_example", x.size() / kBatch}};
    const Value random = apply(Op::Random, {constant(t_.graph, Ints{0, 0})}, draws, {x.type()});
    return select(lessEqual(0.25, random), x * 1.25, 0.0);
  }

  Value mlp(Value x) {
    if (x.rank() > 2 && oneIn(8)) return moveAxis(linear(tanh(linear(moveAxis(x, 0, 1), size())), x.dim(-1)), 1, 0);
    const int64_t width = oneIn(25) ? 0 : size() + 1;
    if (oneIn(6)) {
      const Value both = linear(x, 2 * width);
      const auto half = [&](int64_t start) { return sliceAxis(both, x.rank() - 1, start, width); };
      return linear(activation(half(0)) * half(width), x.dim(-1));
    }
    const Value hidden = activation(linear(x, width));
    return linear(oneIn(3) ? hidden * linear(x, width) : perhapsDropped(hidden), x.dim(-1));
  }

  Value norm(Value x) {
    const int64_t last = x.rank() - 1;
    const Value scale = 1.0 + weight({x.dim(last)});
    const auto normalised = [&](Value y) { return y / sqrt(mean(square(y), {last}) + kEpsilon) * scale; };
    if (oneIn(2)) return layerNorm(x, scale, weight({x.dim(last)}), last, kEpsilon);
    return oneIn(2) ? normalised(x) : normalised(x - mean(x, {last})) + weight({x.dim(last)});
  }

  Value batchNorm(Value x) {
    model_.mixesExamples = true;
    const auto perChannel = [&] { return reshape(weight({x.dim(1)}), replaced(Shape(x.rank(), 1), 1, x.dim(1))); };
    return apply(Op::BatchNorm, {x, 1.0 + perChannel(), perChannel()}, {{"epsilon", kEpsilon}});
  }

  Value masked(Value scores) {
    const int64_t tokens = scores.dim(3);
    Tensor causal({DType::Bool, {tokens, tokens}});
    for (int64_t i = 0; i < causal.size(); ++i) causal.setInteger(i, i % tokens <= i / tokens ? 1 : 0);
    switch (upTo(7)) {
      case 1: return select(constant(t_.graph, causal), scores, -std::numeric_limits<double>::infinity());
      case 2: return scores + (1.0 - cast(constant(t_.graph, causal), DType::F32)) * -1e9;
      case 3: return select(leaf({kBatch, 1, 1, tokens}, DType::Bool), scores, -1e9);
      case 4: return scores + weight({oneIn(2) ? 1 : scores.dim(1), tokens, tokens});
      case 5: return scores + leaf({kBatch, 1, tokens, tokens}, DType::F32);
      default: return scores;
    }
  }

  Value attention(Value x) {
    if (x.dim(1) > 70) x = sliceAxis(x, 1, 0, 70);
    const int64_t tokens = x.dim(1);
    const int64_t groups = upTo(3);
    const int64_t heads = groups * upTo(2);
    const int64_t depth = oneIn(8) ? 17 : upTo(4);
    const Value fused = oneIn(2) ? linear(x, (heads + 2 * groups) * depth) : Value();
    const auto project = [&](int64_t first, int64_t count) {
      const Value all = fused ? sliceAxis(fused, 2, first * depth, count * depth) : linear(x, count * depth);
      const Value apart = unsqueeze(moveAxis(reshape(all, {kBatch, tokens, count, depth}), 2, 1), 2);
      return reshape(broadcast(apart, replaced(apart.shape(), 2, heads / count)), {kBatch, heads, tokens, depth});
    };
    const Value q = project(0, heads);
    const Value scores = matmul(q, transposeMatrix(project(heads, groups))) / std::sqrt(depth);
    const Value mixed = matmul(perhapsDropped(softmax(masked(scores), 3)), project(heads + groups, groups));
    return x + linear(reshape(moveAxis(mixed, 1, 2), {kBatch, tokens, heads * depth}), x.dim(2));
  }

  struct Windows {
    Attributes attributes;
    Shape window;
    Shape output;
  };

  Windows windowsOver(Value x, int64_t mostDilation, bool isTransposed = false) {
    Windows windows;
    Ints strides;
    Ints dilations;
    Ints padding;
    for (int64_t axis = 2; axis < x.rank(); ++axis) {
      const int64_t side = windows.window.emplace_back(upTo(3));
      const int64_t stride = strides.emplace_back(oneIn(4) ? 2 : 1);
      const int64_t extent = (side - 1) * dilations.emplace_back(oneIn(4) ? mostDilation : 1) + 1;
      const int64_t before = padding.emplace_back(between(random_, 0, side - 1));
      windows.output.push_back(isTransposed
                                   ? (x.dim(axis) - 1) * stride + extent - before
                                   : std::max<int64_t>(x.dim(axis) + before + side / 2 - extent, 0) / stride + 1);
    }
    windows.attributes = {{"strides", strides}, {"dilations", dilations}, {"padding", padding}};
    return windows;
  }

  Value epilogue(Value y, Value x) {
    if (!oneIn(3)) y = y + reshape(weight({y.dim(1)}), replaced(Shape(y.rank() - 1, 1), 0, y.dim(1)));
    if (oneIn(4)) y = batchNorm(y);
    return activation(y.shape() == x.shape() ? y + x : oneIn(4) ? y * like(y) : y);
  }

  Value convolution(Value x) {
    const bool isDepthwise = oneIn(4);
    const bool isTransposed = oneIn(6);
    const int64_t groups = isDepthwise ? x.dim(1) : oneIn(4) ? divisorOf(x.dim(1)) : 1;
    const int64_t channels = isDepthwise ? groups : groups * ceilDiv(std::min<int64_t>(size(), 33), groups);
    auto [attributes, window, output] = windowsOver(x, 2, isTransposed);
    attributes.set("groups", groups);
    const Shape sides = isTransposed ? Shape{x.dim(1), channels / groups} : Shape{channels, x.dim(1) / groups};
    const Value w = weight(joined(sides, window), x.dim(1) / groups * elementCount(window));
    const TensorType type{DType::F32, joined({kBatch, channels}, output)};
    return epilogue(apply(isTransposed ? Op::ConvInputGrad : Op::Conv, {x, w}, attributes, {type}), x);
  }

  /// Large enough for Winograd's kernel, if a replica has a few examples.
  Value wideConvolution(Value x) {
    const Shape shape = {kBatch, 32, 14 + upTo(2), 14 + upTo(2)};
    const Value images = leaf(shape, DType::F32);
    const Value wide = images + spreadOver(images, x);
    const Attributes same = {
        {"strides", Ints{1, 1}}, {"dilations", Ints{1, 1}}, {"padding", Ints{1, 1}}, {"groups", int64_t{1}}};
    const Value y = apply(Op::Conv, {wide, weight({32, 32, 3, 3}, 288)}, same, {wide.type()});
    return mean(tanh(y + wide), {2});
  }

  Value pool(Value x) {
    auto [attributes, window, output] = windowsOver(x, 1);
    attributes.set("window", window);
    const TensorType type{DType::F32, joined({kBatch, x.dim(1)}, output)};
    return oneIn(2) ? apply(Op::MaxPool, {x}, attributes, {type}) : 0.25 * apply(Op::SumPool, {x}, attributes, {type});
  }

  Value lookup(int64_t count) {
    // A long table gets its gradient as a list of rows.
    if (!table_ || oneIn(2)) table_ = weight({oneIn(2) ? size() : 90 + size(), std::min<int64_t>(size(), 33)}, 1);
    return gather(table_, fed(integers({DType::I64, {examples_, count}}, -table_.dim(0), table_.dim(0) - 1)), 0);
  }

  Value lookups() {
    const int64_t count = upTo(7);
    switch (upTo(5)) {
      case 1: return mean(lookup(count), {1});
      case 2: return sum(lookup(count) * leaf({kBatch, count, 1}, DType::F32), {1});
      case 3: return concat({lookup(count), lookup(count), lookup(count)}, 2);
      default: return lookup(count);
    }
  }

  Value acrossExamples(Value x) {
    model_.mixesExamples = true;
    switch (upTo(6)) {
      case 1: return x - tanh(0.25 * sum(x, {0}));
      case 2: return softmax(x, 0);
      case 3: return 0.5 * cumSum(x, 0);
      case 4: x = tanh(withRank(x, 2)); return matmul(softmax(matmul(x, transposeMatrix(x)), 1), x);
      default: return batchNorm(x);
    }
  }

  Value alongAxis(Value x, int64_t axis) {
    const int64_t length = x.dim(axis);
    switch (upTo(8)) {
      case 1: return reduce(Op::ReduceMax, x, {axis});
      case 2: return cumSum(x, axis) / std::sqrt(length);
      case 3: return gather(x, constant(t_.graph, integers({DType::I64, {upTo(5)}}, 0, length - 1)), axis);
      case 4:
        return pad(x, replaced(Ints(x.rank(), 0), axis, upTo(2)), Ints(x.rank(), 1),
                   replaced(x.shape(), axis, length + 2));
      case 5:
        return concat({sliceAxis(x, axis, 0, length / 2), -sliceAxis(x, axis, length / 2, ceilDiv(length, 2))}, axis);
      default: return sliceAxis(oneIn(2) ? norm(x + mlp(x)) : linear(x, length), axis, upTo(length) - 1, 1);
    }
  }

  Value head(Value x) {
    const bool hasClasses = oneIn(2);
    const bool isTied = table_ && table_.dim(0) > 1 && oneIn(2);
    const int64_t width = isTied ? table_.dim(1) : size() + (hasClasses ? 1 : 0);
    Value y = matmul(x, plainWeight({x.dim(-1), width}, x.dim(-1)));
    y = isTied ? matmul(y, transposeMatrix(table_)) : oneIn(2) ? y + weight({width}) : y;

    const Shape shape = replaced(y.shape(), 0, examples_);
    Tensor& labels = model_.data["labels"];
    if (hasClasses) {
      model_.loss = y.rank() == 3 && y.dim(1) > 1 && oneIn(2) ? "next-token" : "cross-entropy";
      labels = integers({DType::I64, sublist(shape, 0, y.rank() - 1)}, 0, y.dim(-1) - 1);
      for (int64_t i = 0; i < labels.size(); ++i) {
        if (oneIn(6)) labels.setInteger(i, -100);
      }
    } else {
      model_.loss = oneOf(random_, {"mse", "bce"});
      labels = integers({DType::F32, shape}, 0, 1);
    }
    return y;
  }

  int64_t examples_;
  GrownModel model_;
  Values weights_;
  Value table_;
};

}  // namespace

GrownModel growModel(Random& random, int64_t examples) {
  TestGraph t;
  return ModelGrower(t, Random(random()), examples).run();
}

}  // namespace onnxfit::test
