#include "ir/builder.h"
#include "ir/rewrite.h"
#include "passes/passes.h"

namespace onnxfit {
namespace {

bool startsWithMatMul(const Node& node) {
  if (node.op != Op::Fused) return node.op == Op::MatMul && node.types[0].rank() == 2;
  const std::vector<const Node*>& body = node.attributes.graph("body").nodes();
  return body.size() > 2 && startsWithMatMul(*body[2]);
}

/// The product with what widens its right factor as one node. Null if that factor is not widened.
const Node* withWidening(const Node& product) {
  Value matrix = product.operands[1];
  const bool isTransposed = matrix.op() == Op::Transpose;
  if (isTransposed) matrix = matrix.operand(0);
  const Node& widening = (matrix.op() == Op::Reshape ? matrix.operand(0) : matrix).node();
  if (widening.op != Op::Dequantise && widening.op != Op::Cast) return nullptr;

  Values operands(widening.operands.begin() + 1, widening.operands.end());
  const auto own = std::ssize(operands);
  operands.insert(operands.end(), product.operands.begin(), product.operands.end());
  operands[own + 1] = widening.operands[0];
  const auto body = std::make_shared<Graph>();
  Values inputs;
  for (const Value operand : operands) inputs.push_back(input(*body, std::to_string(inputs.size()), operand.type()));
  Values narrow = {inputs[own + 1]};
  narrow.insert(narrow.end(), inputs.begin(), inputs.begin() + own);
  const Value wide = reshape(body->addLike(widening, narrow).result(), matrix.shape());
  inputs[own + 1] = isTransposed ? transposeMatrix(wide) : wide;
  for (const Value result : body->addLike(product, {inputs.begin() + own, inputs.end()}).results())
    body->outputs.push_back({std::to_string(body->outputs.size()), result});
  return &product.graph->add(Op::Fused, operands, {{"body", std::shared_ptr<const Graph>(body)}});
}

}  // namespace

Graph fuseWidening(const Graph& graph, const NodeTest& hasKernel) {
  return rewrite(graph, [&](const Node& node) {
    const Node* fused = startsWithMatMul(node) ? withWidening(node) : nullptr;
    return fused != nullptr && hasKernel(*fused) ? fused->results() : Values();
  });
}

}  // namespace onnxfit
