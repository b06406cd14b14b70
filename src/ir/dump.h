#pragma once

#include "ir/graph.h"

namespace onnxfit {

/// If ONNXFIT_DUMP names a folder, writes the graph there as it stands after this pass.
void dump(const Graph& graph, std::string_view pass);

}  // namespace onnxfit
