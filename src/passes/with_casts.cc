#include "passes/with_casts.h"

#include <algorithm>

#include "ir/builder.h"
#include "ir/rewrite.h"
#include "passes/passes.h"

namespace onnxfit {

bool isLargeProduct(const Node& node) {
  // A product with a shorter side is bound by memory, so converting its operands would cost more than it saves.
  constexpr int64_t kShortestSide = 32;
  if (node.op == Op::Fused) {
    const std::vector<const Node*>& body = node.attributes.graph("body").nodes();
    return body.size() > 2 && isLargeProduct(*body[2]);
  }
  if (isConvolution(node.op)) return isRounded(node);
  if (node.op != Op::MatMul || node.types[0].dtype != DType::F32 || node.types[0].rank() != 2) return false;
  return std::min({node.operands[0].dim(0), node.operands[0].dim(1), node.operands[1].dim(1)}) >= kShortestSide;
}

const Node& withCasts(const Node& node, const Values& operands, const std::vector<WantedResult>& results) {
  const Graph alone = node.op == Op::Fused ? Graph() : isolate(node);
  const Graph& work = node.op == Op::Fused ? node.attributes.graph("body") : alone;
  const size_t factors = isLargeProduct(node) && !isConvolution(node.op) ? 2 : 0;

  const auto body = std::make_shared<Graph>();
  Values inner;  // By the id of a value of `work`.
  size_t position = 0;
  for (const Node* each : work.nodes()) {
    if (each->op == Op::Input) {
      const Value given = input(*body, std::to_string(position), operands[position].type());
      inner.push_back(position++ < factors ? given : cast(given, each->types[0].dtype));
      continue;
    }
    Values arguments;
    for (Value operand : each->operands) arguments.push_back(inner[operand.id()]);
    std::ranges::copy(body->add(each->op, arguments, each->attributes, each->types).results(), back_inserter(inner));
  }
  for (const auto& [index, dtype] : results) {
    const Value result = cast(inner[work.outputs[index].value.id()], dtype);
    body->outputs.push_back({std::to_string(body->outputs.size()), result});
  }
  return operands[0].graph().add(Op::Fused, operands, {{"body", std::shared_ptr<const Graph>(body)}});
}

}  // namespace onnxfit
