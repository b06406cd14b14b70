// What the reader checks of every graph, so that later walks can rely on it.
#pragma once

#include "onnx/model.h"

namespace onnxfit::onnx {

/// Puts each node after those that it reads, and otherwise keeps their order. ONNX demands that, but ONNX Runtime does
/// not, and float16 converters leave their casts at the end. Rejects a cycle, and a name that is defined twice.
void sortNodes(GraphRecord& graph);

/// Rejects functions that call themselves, and a model that would be too deep or too large with its calls inlined.
void checkCalls(const Model& model);

/// The nodes of a graph and its subgraphs. Long names and lists count as further nodes.
int64_t weightOf(const GraphRecord& graph);

}  // namespace onnxfit::onnx
