#include "model/input_scaling.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "onnx/name_index.h"

namespace onnxfit {
namespace {

/// A tensor that holds the numbers of some inputs.
struct Trace {
  std::set<std::string> inputs;
  InputScaling scaling;
};

double meanOf(const std::vector<double>& values) {
  return std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
}

/// Of a stored tensor with one number for each channel or feature.
std::optional<double> meanOf(onnx::Definition tensor) {
  while (tensor.is({"Identity", "Cast", "Reshape", "Unsqueeze"})) tensor = tensor.operand(0);
  const Tensor value = tensor.stored != nullptr ? tensor.stored->value : Tensor();
  const bool isVector = value.size() == 1 || (value.size() > 0 && contains(value.shape(), value.size()));
  return isVector ? std::optional(meanOf(value.reals())) : std::nullopt;
}

/// Null if the node is a layer, or anything else that ends the preprocessing.
std::optional<InputScaling> through(onnx::Definition result, size_t position, InputScaling before) {
  const auto mapped = [&](double minus, double times) {
    return InputScaling{before.factor * times, (before.offset - minus) * times, before.fillsMissing};
  };
  if (result.is({"Concat", "Where", "FeatureVectorizer"})) return before;
  const std::optional<double> other = position < 2 ? meanOf(result.operand(1 - position)) : std::nullopt;
  if (other && result.is({"Mul"})) return mapped(0, *other);
  if (other && result.is({"Add"})) return mapped(-*other, 1);
  if (position > 0) return std::nullopt;
  if (other && result.is({"Sub"})) return mapped(*other, 1);
  if (other && result.is({"Div"})) return mapped(0, 1 / *other);
  if (result.is({"BatchNormalization"})) {
    const std::optional<double> mean = meanOf(result.operand(3));
    const std::optional<double> variance = meanOf(result.operand(4));
    return mean && variance ? std::optional(mapped(*mean, 1 / std::sqrt(*variance))) : std::nullopt;
  }
  const onnx::AttributeRecord* offset = result.node->attribute("offset");
  const onnx::AttributeRecord* scale = result.node->attribute("scale");
  if (result.is({"Scaler"}) && offset != nullptr && scale != nullptr)
    return mapped(meanOf(offset->reals), meanOf(scale->reals));
  const bool moves = result.is({"Identity", "Cast", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Gather",
                                "Slice", "Split", "Pad", "Resize", "ArrayFeatureExtractor", "Imputer"});
  return moves ? std::optional(before) : std::nullopt;
}

bool testsForNaN(const onnx::NodeRecord& node) {
  const onnx::AttributeRecord* replaced = node.attribute("replaced_value_float");
  return node.type == "IsNaN" || (replaced != nullptr && replaced->reals.size() == 1 && std::isnan(replaced->reals[0]));
}

}  // namespace

std::map<std::string, InputScaling> findInputScalings(const onnx::Model& model) {
  const onnx::NameIndex names(model.graph);
  std::map<std::string, InputScaling> found;
  std::map<std::string, Trace> traces;
  for (const onnx::ValueRecord& input : model.graph.requiredInputs())
    traces[input.name] = {{input.name}, found[input.name]};
  for (const onnx::NodeRecord& node : model.graph.nodes) {
    for (size_t i = 0; i < node.inputs.size() && !node.outputs.empty(); ++i) {
      const onnx::Definition result = names.find(node.outputs[0]);
      if (!traces.contains(node.inputs[i]) || result.node != &node) continue;
      const Trace trace = traces.at(node.inputs[i]);
      for (const std::string& input : trace.inputs) found[input].fillsMissing |= testsForNaN(node);
      const std::optional<InputScaling> after = through(result, i, trace.scaling);
      if (!after || !std::isfinite(after->factor + after->offset)) continue;
      for (const std::string& output : node.outputs) {
        traces[output].inputs.insert(trace.inputs.begin(), trace.inputs.end());
        traces[output].scaling = *after;
      }
      if (after->factor == trace.scaling.factor && after->offset == trace.scaling.offset) continue;
      for (const std::string& input : trace.inputs)
        found[input] = {after->factor, after->offset, found[input].fillsMissing};
    }
  }
  return found;
}

}  // namespace onnxfit
