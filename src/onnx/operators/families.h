#pragma once

#include "onnx/lowering.h"

namespace onnxfit::onnx {

Operators activationOperators();
Operators arithmeticOperators();
Operators convolutionOperators();
Operators einsumOperators();
Operators generatorOperators();
Operators indexingOperators();
Operators linearOperators();
Operators logicOperators();
Operators lossOperators();
Operators normalizationOperators();
Operators paddingOperators();
Operators poolingOperators();
Operators quantizationOperators();
Operators randomOperators();
Operators reductionOperators();
Operators regionOperators();
Operators resizeOperators();
Operators samplingOperators();
Operators selectionOperators();
Operators shapeOperators();
Operators signalOperators();
Operators trigonometryOperators();

}  // namespace onnxfit::onnx
