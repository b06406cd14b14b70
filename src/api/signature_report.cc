#include "api/signature_report.h"

#include <algorithm>

#include "base/error.h"
#include "model/input_scaling.h"
#include "onnx/importer.h"

namespace onnxfit {
namespace {

Inspection::Port portOf(const onnx::ValueRecord& value) {
  const std::string_view dtype = !value.dtype ? "unsupported" : value.isString ? "string" : nameOf(*value.dtype);
  return {value.name, std::string(dtype), value.describeShape()};
}

std::optional<bool> asBool(Answer answer) {
  return answer == Answer::Unknown ? std::nullopt : std::optional(answer == Answer::Yes);
}

void describe(const InputFacts& facts, Inspection::Port& port) {
  port.role = nameOf(facts.role);
  port.reason = facts.reason;
  port.example_axis = facts.exampleAxis;
  port.token_axis = facts.lengthAxis;
  port.class_axis = facts.channelAxis;
  port.optional = facts.isOptional;
  port.marks_padding = facts.marksPadding;
  port.only_counted = facts.isOnlyCounted;
}

void describe(const InputScaling& scaling, Inspection::Port& port) {
  port.scale = scaling.factor;
  port.offset = scaling.offset;
  port.fills_missing = scaling.fillsMissing;
}

void describe(const TensorFacts& facts, Inspection::Port& port) {
  port.role = nameOf(facts.meaning);
  port.reason = facts.reason;
  port.example_axis = facts.exampleAxis;
  port.token_axis = facts.tokenAxis;
  port.class_axis = facts.classAxis;
  port.mask = facts.mask;
  port.independent = asBool(facts.isIndependent);
  port.causal = asBool(facts.isCausal);
}

/// Of the scores, and of the outputs that can be computed beside them.
std::optional<Signature> study(const onnx::Model& model, const std::string& scores, const InputRoles& roles) {
  onnx::Names names = {scores};
  // A decoder's hundreds of caches say nothing new.
  const bool hasCaches = !firstWith(InputRole::Cache, model.graph.requiredInputs(), roles).empty();
  for (const onnx::ValueRecord& output : model.graph.outputs) {
    if (!hasCaches && output.dtype && output.name != scores && onnx::unsupportedOperators(model, {output.name}).empty())
      names.push_back(output.name);
  }
  try {
    Signature signature = Signature::of(model, names);
    return signature.failure.empty() || names.size() == 1 ? std::move(signature) : Signature::of(model, {scores});
  } catch (const UserError&) {
    // The list of what is unsupported says why.
    return std::nullopt;
  }
}

}  // namespace

void describeSignature(const onnx::Model& model, Inspection& inspection) {
  const std::string scores = chooseOutput(model, "");
  const InputRoles declared = findRoles(model);
  const std::optional<Signature> signature = study(model, scores, declared);
  const std::map<std::string, InputScaling> scalings = findInputScalings(model);
  for (const onnx::ValueRecord& input : model.graph.requiredInputs()) {
    Inspection::Port& port = inspection.inputs.emplace_back(portOf(input));
    describe((signature ? signature->inputs.roles : declared).at(input.name), port);
    if (port.role == nameOf(InputRole::Values) || port.role == nameOf(InputRole::Pixels))
      describe(scalings.at(input.name), port);
  }
  const auto isKnown = [&](const std::string& name) {
    return signature && signature->failure.empty() && signature->tensors.contains(name);
  };
  for (const onnx::ValueRecord& output : model.graph.outputs) {
    Inspection::Port& port = inspection.outputs.emplace_back(portOf(output));
    if (isKnown(output.name)) describe(signature.value().tensors.at(output.name), port);
  }
  const auto output = std::ranges::find(inspection.outputs, scores, &Inspection::Port::name);
  if (output != inspection.outputs.end() && output->dtype != "unsupported") {
    inspection.scores = *output;
  } else if (isKnown(scores)) {
    const TensorFacts& facts = signature.value().tensors.at(scores);
    std::vector<onnx::Dimension> shape;
    for (const int64_t size : facts.type.shape)
      shape.push_back({std::ssize(shape) == facts.exampleAxis.value_or(0) || std::ssize(shape) == facts.tokenAxis
                           ? std::nullopt
                           : std::optional(size)});
    describe(facts, inspection.scores = portOf({scores, facts.type.dtype, shape}));
  } else {
    inspection.scores = inspection.outputs.at(0);
  }
  inspection.classes = findClassNumbers(model);
  inspection.class_names = findClassNames(model);
}

}  // namespace onnxfit
