#include "passes/passes.h"

#include "ir/composites.h"
#include "ir/rewrite.h"

namespace onnxfit {

Graph decomposeUnless(const Graph& graph, const NodeTest& hasKernel) {
  return rewrite(graph, [&](const Node& node) {
    return isComposite(node.op) && !hasKernel(node) ? decompose(node, node.operands) : Values();
  });
}

}  // namespace onnxfit
