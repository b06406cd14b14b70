// How a run divides its model: the choices, and the advice when there are none.
#pragma once

#include "compile/distribution.h"
#include "onnx/model.h"

namespace onnxfit {

/// Takes the stages from the file's own annotations, if it has any for this mesh. A file that has split its layers
/// itself needs no more than that, so its devices count as stages too.
void followAnnotations(const onnx::Model& model, Distribution& distribution);

/// Chooses the splits and the stages that the mesh asks for, on the whole model's forward graph. Rejects a mesh that
/// would gain nothing, and names the nearest that would.
void divideModel(const Graph& forward, const StageCosts& costs, const std::set<std::string>& keptWhole,
                 Distribution& distribution);

}  // namespace onnxfit
