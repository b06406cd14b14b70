// The IR's text form, one node to a line:
//
//     %x = input {name="x"} : f32[2,3]
//     %s = reduce_sum %x {axes=[1]} : f32[2,1]
//     output "s" = %s
//
// The printer numbers the values. The unit tests have a parser for this form.
#pragma once

#include <string>
#include <string_view>

#include "ir/graph.h"

namespace onnxfit {

std::string toText(const Graph& graph);

/// If ONNXFIT_DUMP names a folder, writes the graph there as it stands after this pass.
void dump(const Graph& graph, std::string_view pass);

}  // namespace onnxfit
