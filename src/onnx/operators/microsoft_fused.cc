// The short chains of standard operators that ONNX Runtime's optimisers fuse into one.
#include "ir/composites.h"
#include "onnx/expect.h"
#include "onnx/operators/families.h"
#include "onnx/operators/named_activation.h"

namespace onnxfit::onnx {
namespace {

/// An input with one number for each feature of `x`.
Value perFeature(const OnnxNode& node, size_t position, Value x) {
  return withShape(node.input(position), {x.dim(-1)}, fmt::format("input {}", position));
}

Value withFeatureBias(const OnnxNode& node, size_t position, Value x) {
  return node.hasInput(position) ? x + perFeature(node, position, x) : x;
}

Value plainGelu(const OnnxNode& node) { return gelu(node.input(0), false); }
Value biasGelu(const OnnxNode& node) { return gelu(node.input(0) + perFeature(node, 1, node.input(0)), false); }
Value fastGelu(const OnnxNode& node) { return gelu(withFeatureBias(node, 1, node.input(0)), true); }
Value gemmFastGelu(const OnnxNode& node) {
  return gelu(withFeatureBias(node, 2, matmul(node.input(0), node.input(1))), true);
}
Value quickGelu(const OnnxNode& node) { return node.input(0) * sigmoid(node.real("alpha", 1.702F) * node.input(0)); }

Value biasAdd(const OnnxNode& node) {
  const Value x = node.input(0);
  return x + perFeature(node, 1, x) + withShape(node.input(2), x.shape(), "skip");
}

Value biasSplitGelu(const OnnxNode& node) {
  const Value x = node.input(0) + perFeature(node, 1, node.input(0));
  if (x.dim(-1) % 2 != 0) reject("cannot halve {} features", x.dim(-1));
  const int64_t half = x.dim(-1) / 2;
  return sliceAxis(x, x.rank() - 1, 0, half) * gelu(sliceAxis(x, x.rank() - 1, half, half), false);
}

// The softmax runs over all the axes from `axis` on. Each row of the bias serves either a run of rows, or every nth.
Value biasSoftmax(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value bias = node.input(1);
  const int64_t columns = flatten(x, node.axis(1)).dim(1);
  if (bias.size() == 0 || columns == 0 || bias.size() % columns != 0 || x.size() % bias.size() != 0) {
    reject("a bias of shape {} does not fit {}", toString(bias.shape()), toString(x.shape()));
  }
  const int64_t repeatedAxis = node.integer("is_inner_broadcast") != 0 ? 1 : 0;
  const Value rows = unsqueeze(reshape(bias, {bias.size() / columns, columns}), repeatedAxis);
  return reshape(softmax(reshape(x, replaced(rows.shape(), repeatedAxis, x.size() / bias.size())) + rows, 2),
                 x.shape());
}

Value activated(const OnnxNode& node, Value x) {
  ActivationReader reader(node);
  return node.has("activation") ? reader.next(node.text("activation", ""))(x) : x;
}

Value fusedMatMul(const OnnxNode& node) {
  const auto operand = [&](size_t position, const std::string& letter) {
    Value x = node.input(position);
    if (node.flag("transBatch" + letter) && x.rank() != 1) x = moveAxis(x, 0, x.rank() - 2);
    return node.flag("trans" + letter) && x.rank() != 1 ? transposeMatrix(x) : x;
  };
  const Value product = node.lowerAs("MatMul", {operand(0, "A"), operand(1, "B")});
  return node.real("alpha", 1) == 1 ? product : node.real("alpha", 1) * product;
}

Value fusedGemm(const OnnxNode& node) {
  return activated(node, node.lowerAs("Gemm", {node.input(0), node.input(1), node.item(2).tensor}));
}

Value fusedConv(const OnnxNode& node) {
  const Value y = node.lowerAs("Conv", {node.input(0), node.input(1), node.item(2).tensor});
  return activated(node, node.hasInput(3) ? y + withShape(node.input(3), y.shape(), "Z") : y);
}

Value channelsLastConv(const OnnxNode& node) {
  const auto channelsFirst = [](Value x) { return moveAxis(x, wrapAxis(-1, x.rank()), wrapAxis(1, x.rank())); };
  const Value y =
      node.lowerAs("Conv", {channelsFirst(node.input(0)), channelsFirst(node.input(1)), node.item(2).tensor});
  return moveAxis(y, 1, y.rank() - 1);
}

double fusedEpsilon(const OnnxNode& node) { return node.real("epsilon", 1e-12F); }

/// With the scale at input `position`, and the optional bias after it.
Value normalised(const OnnxNode& node, size_t position, Value x) {
  const Value bias =
      node.hasInput(position + 1) ? perFeature(node, position + 1, x) : full(x.graph(), {x.dtype(), {}}, 0);
  return layerNorm(x, perFeature(node, position, x), bias, x.rank() - 1, fusedEpsilon(node));
}

Value withSkip(const OnnxNode& node, size_t biasPosition) {
  return withFeatureBias(node, biasPosition, node.input(0)) + stretchedTo(node.input(1), node.input(0).shape(), "skip");
}

Value featureMean(Value x) { return mean(x, {wrapAxis(-1, x.rank())}); }

Values skipLayerNormalization(const OnnxNode& node) {
  const Value x = withSkip(node, 4);
  const Value centre = featureMean(x);
  return {normalised(node, 2, x), centre, 1.0 / sqrt(featureMean(square(x - centre)) + fusedEpsilon(node)), x};
}

Values skipSimplifiedLayerNormalization(const OnnxNode& node) {
  const Value x = withSkip(node, 3);
  const Value inverse = 1.0 / sqrt(featureMean(square(x)) + fusedEpsilon(node));
  return {x * inverse * perFeature(node, 2, x), fullLike(inverse, 0), inverse, x};
}

Values embedLayerNormalization(const OnnxNode& node) {
  node.ignore({"mask_index_type"});  // It only tells shape inference whether the second result exists.
  const Value words = withRank(node.input(0), 2, "input_ids");
  const Shape shape = joined(words.shape(), {node.input(2).dim(-1)});
  const auto rows = [&](size_t position, Value ids, std::string_view name) {
    const Value table = withRank(node.input(position), 2, name);
    return stretchedTo(gather(table, indicesBelow(ids, table.dim(0)), 0), shape, name);
  };
  const Value positions = node.hasInput(8) ? node.input(8) : iota(node.graph(), words.shape(), 1);
  Value x = rows(2, words, "word_embedding") + rows(3, positions, "position_embedding");
  if (node.hasInput(1) || node.hasInput(4)) x = x + rows(4, node.input(1), "segment_embedding");
  const Value mask = node.hasInput(7) ? withShape(node.input(7), words.shape(), "mask") : fullLike(words, 0);
  return {normalised(node, 5, x), squeeze(sum(cast(equal(mask, 1.0), DType::I32), {1}), 1), x};
}

}  // namespace

Operators microsoftFusedOperators() {
  return {
      {"com.microsoft.BiasAdd", biasAdd, "dwd"},
      {"com.microsoft.BiasGelu", biasGelu, "dw"},
      {"com.microsoft.BiasSoftmax", biasSoftmax},
      {"com.microsoft.BiasSplitGelu", biasSplitGelu, "dw"},
      {"com.microsoft.EmbedLayerNormalization", embedLayerNormalization, "--wwwww-"},
      {"com.microsoft.FastGelu", fastGelu, "dw"},
      {"com.microsoft.FusedConv", fusedConv, "dwwd"},
      {"com.microsoft.FusedGemm", fusedGemm, "w"},
      {"com.microsoft.FusedMatMul", fusedMatMul, "w"},
      {"com.microsoft.Gelu", plainGelu},
      {"com.microsoft.GemmFastGelu", gemmFastGelu, "w"},
      {"com.microsoft.NhwcConv", channelsLastConv, "dw"},
      {"com.microsoft.QuickGelu", quickGelu},
      {"com.microsoft.SkipLayerNormalization", skipLayerNormalization, "ddw"},
      {"com.microsoft.SkipSimplifiedLayerNormalization", skipSimplifiedLayerNormalization, "ddw"},
  };
}

}  // namespace onnxfit::onnx
