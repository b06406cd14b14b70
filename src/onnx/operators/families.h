#pragma once

#include "onnx/lowering.h"

namespace onnxfit::onnx {

Operators activationOperators();
Operators arithmeticOperators();
Operators attentionOperators();
Operators controlFlowOperators();
Operators convolutionOperators();
Operators generatorOperators();
Operators indexingOperators();
Operators linearOperators();
Operators logicOperators();
Operators microsoftAttentionOperators();
Operators microsoftFusedOperators();
Operators normalizationOperators();
Operators recurrentOperators();
Operators reductionOperators();
Operators sequenceOperators();
Operators shapeOperators();
Operators statefulOperators();

}  // namespace onnxfit::onnx
