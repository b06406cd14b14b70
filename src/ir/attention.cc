#include "ir/attention.h"

#include <limits>

#include "base/error.h"
#include "ir/builder.h"
#include "ir/rewrite.h"

namespace onnxfit {
namespace {

struct Definition {
  Definition(const Node& node, const Values& in)
      : attributes(node.attributes),
        terms(AttentionTerms::of(node, in)),
        q(in[0]),
        k(repeatHeads(in[1], q.dim(1))),
        v(repeatHeads(in[2], q.dim(1))),
        scores(scaled(matmul(q, transposeMatrix(k))) + terms.bias) {}

  /// `scaled` and `dropped` are their own adjoints, so the backward pass uses them too.
  Value scaled(Value x) const {
    x = x * attributes.real("scale");
    return terms.shown ? select(terms.shown, x, 0.0) : x;
  }

  Value dropped(Value x) const { return terms.kept ? select(terms.kept, x * attributes.real("boost"), 0.0) : x; }

  Value weights(Value largest, Value total) const {
    const Value plain = exp(scores - largest) / total;
    if (attributes.integer("guarded") == 0) return plain;
    return select(equal(largest, -std::numeric_limits<double>::infinity()), 0.0, plain);
  }

  Value scoreGradient(Value y, Value largest, Value total, Value dy) const {
    return weights(largest, total) * (dropped(matmul(dy, transposeMatrix(v))) - sum(dy * y, {3}));
  }

  const Attributes& attributes;
  AttentionTerms terms;
  Value q;
  Value k;
  Value v;
  Value scores;
};

}  // namespace

AttentionTerms AttentionTerms::of(const Node& attention, const Values& operands) {
  const Attributes& attributes = attention.attributes;
  Values terms(operands.begin() + static_cast<int64_t>(firstAttentionTerm(attention.op)), operands.end());
  if (attributes.has("body")) terms = inlineGraph(attributes.graph("body"), operands[0].graph(), terms);
  const bool drops = attributes.has("boost");
  return {terms[0], terms.size() > (drops ? 2 : 1) ? terms[1] : Value(), drops ? terms.back() : Value()};
}

Value repeatHeads(Value x, int64_t heads) {
  if (x.dim(1) == heads) return x;
  if (x.dim(1) == 0 || heads % x.dim(1) != 0) reject("{} query heads cannot share {} key heads", heads, x.dim(1));
  const Value single = unsqueeze(x, 2);
  return reshape(broadcast(single, replaced(single.shape(), 2, heads / x.dim(1))), replaced(x.shape(), 1, heads));
}

Values decomposeAttention(const Node& attention, const Values& operands) {
  const Definition a(attention, operands);
  const Value largest = reduce(Op::ReduceMax, a.scores, {3});
  const Value total = sum(exp(a.scores - largest), {3});
  return {matmul(a.dropped(a.weights(largest, total)), a.v), largest, total};
}

Values decomposeAttentionGrad(const Node& attentionGrad, const Values& operands) {
  const Values& in = operands;
  const Definition a(attentionGrad, in);
  const Value dProduct = a.scaled(a.scoreGradient(in[3], in[4], in[5], in[6]));
  return {matmul(dProduct, a.k), matmul(transposeMatrix(dProduct), a.q),
          matmul(transposeMatrix(a.dropped(a.weights(in[4], in[5]))), in[6])};
}

Value attentionScoreGradient(const Node& attentionGrad) {
  const Values& in = attentionGrad.operands;
  return Definition(attentionGrad, in).scoreGradient(in[3], in[4], in[5], in[6]);
}

}  // namespace onnxfit
