#include "passes/decompose.h"

#include "ir/composites.h"
#include "ir/rewrite.h"

namespace onnxfit {

Graph decomposeUnless(const Graph& graph, const std::function<bool(const Node&)>& hasKernel) {
  return rewrite(graph, [&](const Node& node) {
    return isComposite(node.op) && !hasKernel(node) ? decompose(node, node.operands) : Values();
  });
}

}  // namespace onnxfit
