// The Place that carries a value from one stage of a pipeline to another.
#pragma once

#include "ir/builder.h"

namespace onnxfit {

inline Value staged(Value x, int64_t from, int64_t to) {
  return apply(Op::Place, {x}, {{"as", "staged"}, {"from", from}, {"to", to}});
}

inline bool isStaged(const Node& node) { return node.op == Op::Place && node.attributes.text("as") == "staged"; }

}  // namespace onnxfit
