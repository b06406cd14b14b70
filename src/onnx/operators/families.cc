#include "onnx/operators/families.h"

#include <algorithm>

namespace onnxfit::onnx {

const Operators& allOperators() {
  static const Operators sorted = [] {
    Operators all;
    for (const auto family : {
             activationOperators,
             arithmeticOperators,
             attentionOperators,
             controlFlowOperators,
             convolutionOperators,
             einsumOperators,
             generatorOperators,
             indexingOperators,
             linearOperators,
             logicOperators,
             lossOperators,
             machineLearningOperators,
             microsoftAttentionOperators,
             microsoftBlockOperators,
             microsoftExpertOperators,
             microsoftFusedOperators,
             normalizationOperators,
             packingOperators,
             paddingOperators,
             poolingOperators,
             quantizationOperators,
             randomOperators,
             recurrentOperators,
             reductionOperators,
             regionOperators,
             replicatedOperators,
             resizeOperators,
             samplingOperators,
             selectionOperators,
             sequenceOperators,
             shapeOperators,
             signalOperators,
             statefulOperators,
             trigonometryOperators,
         }) {
      std::ranges::copy(family(), back_inserter(all));
    }
    std::ranges::sort(all, {}, &Operator::name);
    return all;
  }();
  return sorted;
}

const Operator* findOperator(std::string_view name) {
  const auto found = std::ranges::lower_bound(allOperators(), name, {}, &Operator::name);
  return found != allOperators().end() && found->name == name ? &*found : nullptr;
}

}  // namespace onnxfit::onnx
