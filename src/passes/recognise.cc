#include "passes/passes.h"

#include "ir/rewrite.h"
#include "passes/patterns.h"

namespace onnxfit {

Graph recognise(const Graph& graph) {
  return rewrite(graph, [](const Node& node) {
    for (const auto pattern : {matchLayerNorm, matchGelu, matchAttention}) {
      if (const Value composite = pattern(node.result())) return Values{composite};
    }
    return Values();
  });
}

}  // namespace onnxfit
