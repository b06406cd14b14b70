#pragma once

#include "onnx/lowering.h"

namespace onnxfit::onnx {

Operators activationOperators();
Operators arithmeticOperators();
Operators attentionOperators();
Operators controlFlowOperators();
Operators convolutionOperators();
Operators einsumOperators();
Operators generatorOperators();
Operators indexingOperators();
Operators linearOperators();
Operators logicOperators();
Operators lossOperators();
Operators machineLearningOperators();
Operators microsoftAttentionOperators();
Operators microsoftBlockOperators();
Operators microsoftExpertOperators();
Operators microsoftFusedOperators();
Operators normalizationOperators();
Operators packingOperators();
Operators paddingOperators();
Operators poolingOperators();
Operators quantizationOperators();
Operators randomOperators();
Operators recurrentOperators();
Operators reductionOperators();
Operators regionOperators();
Operators replicatedOperators();
Operators resizeOperators();
Operators samplingOperators();
Operators selectionOperators();
Operators sequenceOperators();
Operators shapeOperators();
Operators signalOperators();
Operators statefulOperators();
Operators trigonometryOperators();

}  // namespace onnxfit::onnx
