#pragma once

#include "onnx/lowering.h"

namespace onnxfit::onnx {

Operators activationOperators();
Operators arithmeticOperators();
Operators convolutionOperators();
Operators generatorOperators();
Operators indexingOperators();
Operators linearOperators();
Operators logicOperators();
Operators normalizationOperators();
Operators paddingOperators();
Operators poolingOperators();
Operators reductionOperators();
Operators regionOperators();
Operators resizeOperators();
Operators samplingOperators();
Operators selectionOperators();
Operators shapeOperators();

}  // namespace onnxfit::onnx
