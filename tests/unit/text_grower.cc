#include <algorithm>
#include <cmath>

#include "ir/collective.h"
#include "ir/composites.h"
#include "ir/rewrite.h"
#include "model_grower.h"

namespace onnxfit::test {
namespace {

constexpr int64_t kWords = 7;

class TextGrower {
 public:
  TextGrower(const Random& random, int64_t examples) : random_(random), examples_(examples) {}

  GrownModel run() {
    const Text text = feedText();
    Value x = embed(text);
    const Text source = oneIn(6) ? feedText() : Text();
    const Value memory = source.mask ? selfAttention(embed(source), source, /*isCausal=*/false) : Value();
    for (int64_t left = upTo(3); left > 0; --left) {
      if (!oneIn(8)) x = selfAttention(x, text, isCausal_);
      if (memory) x = attend(x, memory, masked(source, x.dim(1), /*isCausal=*/false));
      x = oneIn(10) ? seePadding(x) : mlp(x);
    }
    t_.out(head(x, text));
    model_.graph = std::make_shared<Graph>(withoutDeadNodes(t_.graph));
    return std::move(model_);
  }

 private:
  struct Text {
    Value ids;
    Value mask;  ///< As floats.
    Tensor isReal;
  };
  using Masking = std::function<Value(Value)>;

  bool oneIn(int64_t count) { return test::oneIn(random_, count); }
  int64_t upTo(int64_t most) { return between(random_, 1, most); }

  Value fed(const Tensor& array) {
    const Value value = t_.in(replaced(array.shape(), 0, kBatch), array.dtype());
    model_.data[value.node().attributes.text("name")] = array;
    return value;
  }

  /// Padded with random words, on either side. A mask may have holes, or be empty.
  Text feedText() {
    const int64_t width = oneOf(random_, {9, 13, 20, 20, 37});
    const int64_t longest = oneIn(3) ? width : upTo(width / 2);
    const int64_t shared = oneIn(4) ? 0 : upTo(longest);
    const bool isOnLeft = oneIn(3);
    const bool isOdd = oneIn(8);
    Tensor ids({DType::I64, {examples_, width}});
    Tensor mask(ids.type());
    for (int64_t example = 0; example < examples_; ++example) {
      const int64_t length = isOdd && oneIn(4) ? 0 : between(random_, std::max<int64_t>(shared, 1), longest);
      for (int64_t at = 0; at < width; ++at) {
        const int64_t token = isOnLeft ? at - (width - length) : at;
        const bool isReal = token >= 0 && token < length && !(isOdd && oneIn(5));
        mask.setInteger(example * width + at, isReal ? 1 : 0);
        ids.setInteger(example * width + at, isReal && token < shared ? token % kWords : upTo(kWords) - 1);
      }
    }
    const Value words = fed(ids);
    return {words, cast(fed(mask), DType::F32), mask};
  }

  Value weight(const Shape& shape, int64_t terms = 1) {
    Tensor value = randomTensor(random_, {DType::F32, shape});
    for (int64_t i = 0; i < value.size(); ++i) value.setReal(i, value.real(i) / std::sqrt(terms + 1));
    const std::string name = "w" + std::to_string(model_.weights.size());
    model_.weights[name] = value;
    return state(t_.graph, name, value.type());
  }

  Value linear(Value x, int64_t columns) {
    const Value y = matmul(x, weight({x.dim(-1), columns}, x.dim(-1)));
    return oneIn(2) ? y : y + weight({columns});
  }

  Value dropped(Value x) {
    if (!drops_ || oneIn(3)) return x;
    const Attributes draws = {{"stream", int64_t{x.id()}}, {"per_example", x.size() / kBatch}};
    return select(lessEqual(0.25, apply(Op::Random, {constant(t_.graph, Ints{0, 0})}, draws, {x.type()})), x * 1.25,
                  0.0);
  }

  Value embed(const Text& text) {
    const Value x = gather(weight({kWords, width_}), text.ids, 0);
    switch (upTo(6)) {
      case 1: return x + weight({x.dim(1), width_});
      case 2: return x + gather(weight({x.dim(1) + 2, width_}), constant(t_.graph, range(0, x.dim(1))), 0);
      case 3: return x + fed(randomTensor(random_, {DType::F32, {examples_, 1, width_}}));
      case 4: return dropped(x);
      default: return x * tanh(unsqueeze(cumSum(text.mask, 1), 2) * 0.25 + 0.25);
    }
  }

  Value norm(Value x) {
    if (oneIn(2)) return layerNorm(x, 1.0 + weight({width_}), weight({width_}), 2, 0.125);
    return x / sqrt(mean(square(x), {2}) + 0.125);
  }

  Value mlp(Value x) {
    const auto inner = [&](Value y) { return linear(gelu(linear(norm(y), 2 * upTo(4)), false), width_); };
    return x + dropped(oneIn(8) ? moveAxis(inner(moveAxis(x, 0, 1)), 1, 0) : inner(x));
  }

  Value seePadding(Value x) {
    switch (upTo(4)) {
      case 1: return x + 0.25 * cumSum(x, 1);
      case 2: return x + mean(x, {1});
      case 3: return attend(x, x, [](Value scores) { return scores; });
      default: {
        const Attributes same = {
            {"strides", Ints{1}}, {"dilations", Ints{1}}, {"padding", Ints{1}}, {"groups", int64_t{1}}};
        const Value channels = transposeMatrix(x);
        return transposeMatrix(
            apply(Op::Conv, {channels, weight({width_, width_, 3}, 3 * width_)}, same, {channels.type()}));
      }
    }
  }

  Masking masked(const Text& keys, int64_t queries, bool isCausal) {
    const int64_t count = keys.mask.dim(1);
    Value shown = reshape(keys.mask, {kBatch, 1, 1, count});
    if (const int64_t window = oneIn(8) ? 3 : count; isCausal || (window < count && queries == count)) {
      Tensor band({DType::F32, {count, count}});
      for (int64_t i = 0; i < band.size(); ++i) {
        const int64_t back = i / count - i % count;
        band.setReal(i, back < window && back > (isCausal ? -1 : -window) ? 1 : 0);
      }
      shown = shown * constant(t_.graph, band);
    }
    // In a row that is masked entirely, an addend would round the scores away in float32 alone.
    const bool canAdd =
        !isCausal && shown.dim(2) == 1 && std::ranges::all_of(range(0, examples_), [&](int64_t example) {
          return contains(chunkOf(keys.isReal, {example * count, count}).integers(), 1);
        });
    const double fill = oneOf(random_, {-1e4, -1e9, -1e30, -3.0});
    const bool adds = canAdd && oneIn(2);
    return [=](Value scores) { return adds ? scores + (1.0 - shown) * fill : select(less(0.5, shown), scores, fill); };
  }

  Value selfAttention(Value x, const Text& text, bool isCausal) {
    Masking& masking = maskings_[text.ids.id()];
    if (!masking || oneIn(6)) masking = masked(text, x.dim(1), isCausal);
    return attend(x, x, masking);
  }

  Value attend(Value x, Value memory, const Masking& masking) {
    const int64_t groups = upTo(2);
    const int64_t heads = groups * upTo(2);
    const int64_t depth = upTo(4);
    const auto project = [&](Value from, int64_t count) {
      const Value apart =
          unsqueeze(moveAxis(reshape(linear(from, count * depth), {kBatch, from.dim(1), count, depth}), 2, 1), 2);
      return reshape(broadcast(apart, replaced(apart.shape(), 2, heads / count)), {kBatch, heads, from.dim(1), depth});
    };
    const Value q = project(x, heads);
    Value scores = matmul(q, transposeMatrix(project(memory, groups))) / std::sqrt(depth);
    if (style_ == 1) scores = scores + weight({heads, x.dim(1), memory.dim(1)});
    if (style_ == 2) scores = 2.0 * tanh(scores);
    const Value weights = dropped(softmax(masking(scores), 3));
    const Value mixed = matmul(weights, project(memory, groups));
    return x + dropped(linear(reshape(moveAxis(mixed, 1, 2), {kBatch, x.dim(1), heads * depth}), width_));
  }

  Value head(Value x, const Text& text) {
    const Value column = unsqueeze(text.mask, 2);
    Value features = x;
    switch (upTo(isCausal_ ? 12 : 6)) {
      case 1: features = squeeze(sum(x * column, {1}) / (sum(column, {1}) + 0.5), 1); break;
      case 2: features = squeeze(sliceAxis(x, 1, oneIn(2) ? 0 : x.dim(1) - 1, 1), 1); break;
      case 3: features = squeeze(reduce(Op::ReduceMax, select(less(0.5, column), x, -2.0), {1}), 1); break;
      default: break;
    }
    const Value y = linear(features, kWords + 1);
    const Shape shape = replaced(y.shape(), 0, examples_);
    model_.loss = oneIn(6) ? "mse" : isCausal_ && y.rank() == 3 ? "next-token" : "cross-entropy";
    Tensor& labels = model_.data["labels"] = randomTensor(random_, {DType::F32, shape});
    if (model_.loss == "mse") return y;
    labels = Tensor({DType::I64, sublist(shape, 0, y.rank() - 1)});
    const int64_t sparseness = upTo(4);
    for (int64_t i = 0; i < labels.size(); ++i)
      labels.setInteger(i, y.rank() == 2 || oneIn(sparseness) ? upTo(kWords) : -100);
    return y;
  }

  Random random_;
  int64_t examples_;
  int64_t width_ = 1 + upTo(7);
  bool isCausal_ = oneIn(2);
  bool drops_ = oneIn(3);
  int64_t style_ = upTo(7);  // Of attention: 1 has a learned bias, and 2 caps its scores.
  TestGraph t_;
  GrownModel model_;
  std::map<int, Masking> maskings_;
};

}  // namespace

GrownModel growTextModel(Random& random, int64_t examples) { return TextGrower(Random(random()), examples).run(); }

}  // namespace onnxfit::test
