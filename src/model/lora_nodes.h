// LoRA as ONNX nodes around a layer.
#pragma once

#include "model/lora_targets.h"

namespace onnxfit {

/// Makes the targets' layers compute with their factors, which the graph must have. The layers' outputs keep their
/// names.
void addLoraNodes(onnx::Model& model, const LoraTargets& targets, double scale);
/// Undoes that. A layer must be given with all its targets.
void removeLoraNodes(onnx::Model& model, const LoraTargets& targets);

/// Edits the main graph and every subgraph.
void editGraphs(onnx::GraphRecord& graph, const std::function<void(onnx::GraphRecord&)>& edit);

}  // namespace onnxfit
