// The attention operators that ONNX Runtime's transformer optimiser writes.
#include <algorithm>

#include "onnx/expect.h"
#include "onnx/operators/families.h"
#include "onnx/operators/heads.h"
#include "onnx/unrolling.h"

namespace onnxfit::onnx {
namespace {

void refuseFlags(const OnnxNode& node, std::initializer_list<std::string_view> names) {
  for (std::string_view name : names) {
    if (node.flag(name)) reject("attribute \"{}\" is not supported", name);
  }
}

void refuseInputsFrom(const OnnxNode& node, size_t first, std::string_view purpose) {
  for (size_t position = first; position < node.inputCount(); ++position) {
    if (node.hasInput(position)) reject("input {}, for {}, is not supported", position, purpose);
  }
}

/// Queries, keys and values that lie side by side on the last axis.
Values splitColumns(Value x, const Ints& sizes) {
  const auto fits = [&](int64_t size) { return size > 0 && size <= x.dim(-1); };
  if (sizes.size() != 3 || !std::ranges::all_of(sizes, fits) || sizes[0] + sizes[1] + sizes[2] != x.dim(-1)) {
    reject("cannot split {} columns into queries, keys and values of sizes {}", x.dim(-1), toString(sizes));
  }
  const auto columns = [&](int64_t start, int64_t count) { return sliceAxis(x, x.rank() - 1, start, count); };
  return {columns(0, sizes[0]), columns(sizes[0], sizes[1]), columns(sizes[0] + sizes[1], sizes[2])};
}

/// A mask holds a flag for each key or each pair of query and key; or the end of each example's keys, which their
/// starts may follow.
Value visibleKeys(const Attention& attention, Value mask) {
  const Shape& shape = attention.shape();
  const int64_t batch = shape[0];
  if (mask.rank() == 2)
    return less(0.0, reshape(withShape(mask, {batch, shape[3]}, "the mask"), {batch, 1, 1, shape[3]}));
  if (mask.rank() == 3) return less(0.0, unsqueeze(mask, 1));
  if (mask.shape() != Shape{batch} && mask.shape() != Shape{2 * batch}) {
    reject("a mask of shape {} is not supported", toString(mask.shape()));
  }
  const auto bound = [&](int64_t start) {
    return reshape(cast(sliceAxis(mask, 0, start, batch), DType::I64), {batch, 1, 1, 1});
  };
  const Value beforeEnd = less(attention.keyPositions(), bound(0));
  return mask.dim(0) == batch ? beforeEnd : beforeEnd & lessEqual(bound(batch), attention.keyPositions());
}

/// What Attention and MultiHeadAttention have in common. The first `past` keys come before the first query.
Value attend(const OnnxNode& node, const Values& qkv, Value mask, int64_t past) {
  const Value q = qkv[0];
  Attention attention(q, qkv[1], qkv[2], scaleOrDefault(node, q));
  const double fill = node.real("mask_filter_value", -10000);
  if (mask) {
    const Value penalty = full(node.graph(), {q.dtype(), {}}, fill);
    attention.addBias(select(visibleKeys(attention, mask), 0.0, penalty), "the mask");
  }
  if (node.hasInput(5)) attention.addBias(node.input(5), "attention_bias");
  if (node.flag("unidirectional") && q.dim(2) > 1) attention.makeCausal(static_cast<double>(past));
  attention.setDropout(node);
  return mergeHeads(attention.result());
}

Values projectedAttention(const OnnxNode& node) {
  refuseFlags(node, {"do_rotary", "past_present_share_buffer"});
  refuseInputsFrom(node, 6, "a shared cache");
  node.ignore({"rotary_embedding_dim"});  // It matters only with do_rotary.
  Value projected = matmul(withRank(node.input(0), 3, "input"), withRank(node.input(1), 2, "weights"));
  if (node.hasInput(2)) projected = projected + withShape(node.input(2), {projected.dim(2)}, "bias");
  Values qkv = splitColumns(projected, node.ints("qkv_hidden_sizes", Ints(3, projected.dim(2) / 3)));
  for (Value& x : qkv) x = splitHeads(x, node.integer("num_heads"));
  if (node.hasInput(4)) {
    const Values past = unstack(withRank(node.input(4), 5, "past"), 0);
    if (past.size() != 2) reject("past must hold keys and values along its first axis");
    qkv = {qkv[0], afterPast(past[0], qkv[1]), afterPast(past[1], qkv[2])};
  }
  const Value y = attend(node, qkv, node.item(3).tensor, qkv[1].dim(2) - qkv[0].dim(2));
  return {y, node.hasOutput(1) ? stack({qkv[1], qkv[2]}, 0) : Value()};
}

/// `count` sets of heads from [batch, position, head, count, feature].
Values unpacked(Value x, int64_t count, int64_t heads) {
  withShape(x, {x.dim(0), x.dim(1), heads, count, x.dim(-1)}, "a packed input");
  return unstack(moveAxis(x, 2, 1), 3);
}

Values multiHeadAttention(const OnnxNode& node) {
  refuseInputsFrom(node, 8, "a shared cache");
  if (node.hasInput(6) != node.hasInput(7)) reject("past_key and past_value must be given together");
  const int64_t heads = node.integer("num_heads");
  // Keys and values that come as heads are a cache, to which the bias has been added already.
  const bool cached = node.hasInput(1) && node.input(1).rank() == 4;
  Values qkv = node.hasInput(1) ? Values{splitHeads(node.input(0), heads)} : unpacked(node.input(0), 3, heads);
  if (node.hasInput(1) && !node.hasInput(2)) {
    std::ranges::copy(unpacked(node.input(1), 2, heads), back_inserter(qkv));
  } else if (node.hasInput(1)) {
    for (const size_t i : {1, 2}) {
      qkv.push_back(cached ? withRank(node.input(i), 4, "the value") : splitHeads(node.input(i), heads));
    }
  }
  if (node.hasInput(3)) {
    const Ints sizes = {heads * qkv[0].dim(3), heads * qkv[1].dim(3), heads * qkv[2].dim(3)};
    const Values biases = splitColumns(withRank(node.input(3), 1, "bias"), sizes);
    for (size_t i = 0; i < (cached ? 1 : 3); ++i) qkv[i] = qkv[i] + reshape(biases[i], {heads, 1, qkv[i].dim(3)});
  }
  qkv = {qkv[0], afterPast(node.item(6).tensor, qkv[1]), afterPast(node.item(7).tensor, qkv[2])};
  return {attend(node, qkv, node.item(4).tensor, node.hasInput(6) ? node.input(6).dim(2) : 0), qkv[1], qkv[2]};
}

/// Rotates heads by the rows of two tables that `positions` picks.
Value rotateAt(Value x, Value positions, Value cosines, Value sines, bool interleaved) {
  withShape(sines, withRank(cosines, 2, "cos_cache").shape(), "sin_cache");
  const Value rows = indicesBelow(positions, cosines.dim(0));
  return rotate(x, gather(cosines, rows, 0), gather(sines, rows, 0), interleaved);
}

Value countingFrom(Value first, int64_t count) { return cast(first, DType::I64) + iota(first.graph(), {1, count}, 1); }

Value rotaryAtPositions(const OnnxNode& node) {
  refuseFlags(node, {"is_packed_batching"});
  if (node.real("scale", 1) != 1) reject("a scale other than 1 is not supported");
  const Value given = node.input(0);
  const Value cosines = withRank(node.input(2), 2, "cos_cache");
  int64_t heads = node.integer("num_heads", 0);
  if (heads == 0) heads = given.dim(-1) / std::max<int64_t>(2 * cosines.dim(1), 1);
  const Value x = given.rank() == 4 ? given : splitHeads(given, heads);
  withShape(cosines, {cosines.dim(0), rotaryPairs(node, x)}, "cos_cache");
  const Value ids = node.input(1);
  const Value positions =
      ids.rank() < 2 && ids.size() == 1 ? countingFrom(ids, x.dim(2)) : withRank(ids, 2, "position_ids");
  const Value y = rotateAt(x, positions, cosines, node.input(3), node.flag("interleaved"));
  return given.rank() == 4 ? y : mergeHeads(y);
}

/// A cache with room for `capacity` positions: each example's first `used` of `past`, then `x`, then zeros. With
/// nothing to append, it is `past` as it is.
Value appendToCache(Value past, Value x, Value used, int64_t capacity) {
  const int64_t batch = x.dim(0);
  const Value all = afterPast(past, x);
  const int64_t stored = all.dim(2) - x.dim(2);
  if (past && x.dim(2) == 0) return past;
  if (stored == 0) return pad(x, Ints(4, 0), Ints(4, 1), replaced(x.shape(), 2, capacity));
  const Value place = iota(x.graph(), {1, capacity}, 1);
  const Value source = select(less(place, used), place, place - used + static_cast<double>(stored));
  const auto length = static_cast<double>(all.dim(2));
  const Value rows = select(less(source, length), source + iota(x.graph(), {batch, 1}, 0) * length, -1.0);
  return moveAxis(gather(reshape(moveAxis(all, 2, 1), {batch * all.dim(2), x.dim(1), x.dim(3)}), rows, 0), 1, 2);
}

Values groupedHeads(const OnnxNode& node) {
  const int64_t heads = node.integer("num_heads");
  const int64_t shared = node.integer("kv_num_heads");
  if (node.hasInput(1) || node.hasInput(2)) {
    return {splitHeads(node.input(0), heads), splitHeads(node.input(1), shared), splitHeads(node.input(2), shared)};
  }
  if (std::min(heads, shared) < 1 || std::max(heads, shared) > node.input(0).dim(-1)) {
    reject("cannot split {} into {} query heads and {} key heads", toString(node.input(0).shape()), heads, shared);
  }
  const Value packed = splitHeads(node.input(0), heads + 2 * shared);
  return {sliceAxis(packed, 1, 0, heads), sliceAxis(packed, 1, heads, shared),
          sliceAxis(packed, 1, heads + shared, shared)};
}

/// Applies an RMS norm to each head, if its weight is there.
Value normalisedHeads(const OnnxNode& node, Value x, size_t position, const std::string& name) {
  const double epsilon = node.real(name + "_epsilon", node.real("qk_norm_epsilon", 1e-6F));
  if (!node.hasInput(position)) return x;
  return x / sqrt(mean(square(x), {3}) + epsilon) * withShape(node.input(position), {x.dim(3)}, name + "_weight");
}

/// `before` is the number of keys that come before each example's first query.
void hideFromQueries(const OnnxNode& node, Attention& attention, Value before) {
  const int64_t window = node.integer("local_window_size", -1);
  if (window == 0 || window < -1 || (window > 0 && !node.flag("causal", true))) {
    reject("local_window_size must be -1, or positive in causal attention");
  }
  if (node.flag("causal", true)) attention.makeCausal(before);
  if (window != -1) attention.keepWindow(before, window - 1, -1);
}

Values groupQueryAttention(const OnnxNode& node) {
  refuseFlags(node, {"sliding_window_cache"});
  refuseInputsFrom(node, 16, "padded queries");
  if (node.text("k_quant_type", "NONE") != "NONE" || node.text("v_quant_type", "NONE") != "NONE") {
    reject("a quantised cache is not supported");
  }
  // These configure a quantised cache, and a fourth result that is refused if anything reads it.
  node.ignore({"kv_cache_bit_width", "qk_output"});
  if (node.hasInput(3) != node.hasInput(4)) reject("past_key and past_value must be given together");
  Values qkv = groupedHeads(node);
  qkv[0] = normalisedHeads(node, qkv[0], 14, "q_norm");
  qkv[1] = normalisedHeads(node, qkv[1], 15, "k_norm");
  const int64_t batch = qkv[0].dim(0);
  const int64_t queries = qkv[0].dim(2);
  const int64_t stored = node.hasInput(3) ? node.input(3).dim(2) : 0;
  const int64_t total = node.knownScalar(6).integer(0);
  // A layer that shares another's cache brings no keys of its own.
  const int64_t keys = qkv[1].dim(2);
  if (keys != queries && keys != 0) reject("it needs a key for each of {} queries, or none, but has {}", queries, keys);
  if (total < queries || total > stored + keys) {
    reject("total_sequence_length is {}, but there are {} new positions and {} past ones", total, keys, stored);
  }
  if (node.input(5).size() != batch) reject("seqlens_k must have one entry for each of {} examples", batch);
  const Value lengths = indicesBelow(reshape(node.input(5), {batch, 1}), total) + 1.0;
  // A first prompt is padded on the right, so it may be shorter than the queries.
  const bool isPrompt = total == queries;
  const Value before =
      isPrompt ? full(node.graph(), {DType::I64, {1, 1}}, 0) : maximum(lengths - static_cast<double>(queries), 0.0);
  if (node.flag("do_rotary")) {
    Value positions = node.hasInput(9) ? withRank(node.input(9), 2, "position_ids") : countingFrom(before, queries);
    if (node.hasInput(9) && isPrompt) positions = countingFrom(slice(positions, {0, 0}, {1, 1}, {1, 1}), queries);
    for (const int64_t i : range(0, keys == 0 ? 1 : 2)) {
      qkv[i] = rotateAt(qkv[i], positions, node.input(7), node.input(8), node.flag("rotary_interleaved"));
    }
  } else {
    node.ignore({"rotary_interleaved"});
    node.ignoreInputs({7, 8, 9});
  }
  const Value k = appendToCache(node.item(3).tensor, qkv[1], before, std::max(total, stored));
  const Value v = appendToCache(node.item(4).tensor, qkv[2], before, std::max(total, stored));

  Attention attention(qkv[0], sliceAxis(k, 2, 0, total), sliceAxis(v, 2, 0, total), scaleOrDefault(node, qkv[0]));
  attention.setSoftcap(node.real("softcap", 0));
  if (node.hasInput(10)) attention.addBias(node.input(10), "attention_bias");
  attention.keepOnly(less(attention.keyPositions(), reshape(lengths, {batch, 1, 1, 1})));
  hideFromQueries(node, attention, reshape(before, {before.dim(0), 1, 1, 1}));
  if (node.integer("smooth_softmax", 0) == 1 || node.hasInput(11)) {
    const Shape heads = {qkv[0].dim(1)};
    attention.setSinks(node.hasInput(11) ? withShape(node.input(11), heads, "head_sink")
                                         : full(node.graph(), {k.dtype(), heads}, 0));
  }
  attention.setDropout(node);
  return {mergeHeads(attention.result()), k, v};
}

}  // namespace

Operators microsoftAttentionOperators() {
  return {
      {"com.microsoft.Attention", projectedAttention, "dww-dd-"},
      {"com.microsoft.GroupQueryAttention", groupQueryAttention, "ddddd-----dw--ww-"},
      {"com.microsoft.MultiHeadAttention", multiHeadAttention, "dddw-ddd-"},
      {"com.microsoft.RotaryEmbedding", rotaryAtPositions, "d-"},
  };
}

}  // namespace onnxfit::onnx
