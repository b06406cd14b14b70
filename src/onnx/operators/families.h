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
Operators quantizationOperators();
Operators randomOperators();
Operators reductionOperators();
Operators shapeOperators();
Operators signalOperators();
Operators trigonometryOperators();

}  // namespace onnxfit::onnx
