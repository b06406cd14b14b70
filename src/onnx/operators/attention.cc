#include "onnx/expect.h"
#include "onnx/operators/families.h"
#include "onnx/operators/heads.h"

namespace onnxfit::onnx {
namespace {

/// An input that is either split into heads already, or to be split into as many as an attribute says.
Value headsOf(const OnnxNode& node, size_t position, std::string_view count) {
  const Value x = node.input(position);
  if (x.rank() != 4) return splitHeads(x, node.integer(count));
  const int64_t heads = node.integer(count, 0);
  if (heads != 0 && heads != x.dim(1)) reject("{} is {}, but input {} has {}", count, heads, position, x.dim(1));
  return x;
}

/// A mask that is shorter than the keys hides the rest of them.
void applyMask(Attention& attention, Value mask) {
  const bool isBoolean = mask.dtype() == DType::Bool;
  const int64_t keys = attention.shape()[3];
  if (mask.rank() > 0 && mask.dim(-1) < keys) {
    const Shape rest = replaced(mask.shape(), mask.rank() - 1, keys - mask.dim(-1));
    if (!isBoolean && !isFloat(mask.dtype())) mask = cast(mask, DType::F64);
    mask = concat({mask, full(mask.graph(), {mask.dtype(), rest}, isBoolean ? 0 : kMasked)}, mask.rank() - 1);
  }
  isBoolean ? attention.keepOnly(mask) : attention.addBias(mask, "attn_mask");
}

/// The queries come after the past. In a cache that the caller keeps, they are the last of each example's real keys.
void hideByPosition(const OnnxNode& node, Attention& attention) {
  Operand offset = static_cast<double>(node.hasInput(4) ? node.input(4).dim(2) : 0);
  if (node.hasInput(6)) {
    const int64_t batch = attention.shape()[0];
    const Value lengths =
        reshape(cast(withShape(node.input(6), {batch}, "nonpad_kv_seqlen"), DType::I64), {batch, 1, 1, 1});
    attention.keepOnly(less(attention.keyPositions(), lengths));
    if (!node.hasInput(4)) offset = lengths - static_cast<double>(attention.shape()[2]);
  }
  if (node.flag("is_causal")) attention.makeCausal(offset);
  attention.keepWindow(offset, node.integer("left_window_size", -1), node.integer("right_window_size", -1));
}

Value intermediate(const Attention& attention, int64_t mode) {
  switch (mode) {
    case 0: return attention.product();
    case 1: return attention.capped();
    case 2: return attention.biased();
    case 3: return attention.weights();
    default: reject("qk_matmul_output_mode {} is not in [0, 3]", mode);
  }
}

// softmax_precision is only checked: the softmax runs in the scores' dtype, which is float32 at the least.
Values attentionOperator(const OnnxNode& node) {
  if (node.hasInput(4) != node.hasInput(5)) reject("past_key and past_value must be given together");
  if (node.has("softmax_precision") && !isFloat(node.dtype("softmax_precision"))) {
    reject("softmax_precision must be a float type");
  }
  const Value q = headsOf(node, 0, "q_num_heads");
  const Value k = afterPast(node.item(4).tensor, headsOf(node, 1, "kv_num_heads"));
  const Value v = afterPast(node.item(5).tensor, headsOf(node, 2, "kv_num_heads"));
  Attention attention(q, k, v, node.real("scale", scaleOrDefault(node, q)));
  attention.setSoftcap(node.real("softcap", 0));
  if (node.hasInput(3)) applyMask(attention, node.input(3));
  hideByPosition(node, attention);
  attention.setDropout(node);
  const Value y = attention.result();
  return {node.input(0).rank() == 3 ? mergeHeads(y) : y, k, v,
          intermediate(attention, node.integer("qk_matmul_output_mode", 0))};
}

Value rotaryEmbedding(const OnnxNode& node) {
  const Value x = headsOf(node, 0, "num_heads");
  const auto angles = [&](size_t position, std::string_view name) {
    const Value cache = withRank(node.input(position), node.hasInput(3) ? 2 : 3, name);
    withShape(cache, replaced(cache.shape(), cache.rank() - 1, rotaryPairs(node, x)), name);
    return node.hasInput(3) ? gather(cache, wrapIndices(node.input(3), cache.dim(0)), 0) : cache;
  };
  const Value cosines = angles(1, "cos_cache");
  const Value y = rotate(x, cosines, angles(2, "sin_cache"), node.flag("interleaved"));
  return node.input(0).rank() == 3 ? mergeHeads(y) : y;
}

}  // namespace

Operators attentionOperators() {
  return {
      {"Attention", attentionOperator, "dddddd-"},
      {"RotaryEmbedding", rotaryEmbedding, "d-"},
  };
}

}  // namespace onnxfit::onnx
