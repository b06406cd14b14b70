// The IR's text form, one node to a line:
//
//     %x = input {name="x"} : f32[2,3]
//     %s = reduce_sum %x {axes=[1]} : f32[2,1]
//     output "s" = %s
//
// The printer numbers the values. The parser takes any names, and needs types only on declared primitives.
#pragma once

#include <string>
#include <string_view>

#include "ir/graph.h"

namespace onnxfit {

std::string toText(const Graph& graph);
Graph parseGraph(std::string_view text);

}  // namespace onnxfit
