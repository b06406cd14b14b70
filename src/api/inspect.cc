// The commands that only describe: `inspect` and `operators`.
#include "api/signature_report.h"
#include "model/obstacles.h"
#include "model/separate.h"
#include "model/weights.h"
#include "onnx/expansion.h"
#include "onnx/lowering.h"
#include "onnx/metadata.h"
#include "onnx/reader.h"
#include "onnxfit/onnxfit.h"

#include <algorithm>

namespace onnxfit {

Inspection inspect(const InspectOptions& options) {
  onnx::Model model = onnx::readModel(options.model);
  model.plugins = loadPlugins(options.plugin);
  separateMergedParameters(model);
  StoredTensors tensors = findWeights(model, model.graph.outputNames());
  selectWeights(tensors, options);

  Inspection result{.metadata = onnx::metadataOf(model),
                    .unsupported = onnx::unsupportedOperators(model, model.graph.outputNames())};
  describeSignature(model, result);
  result.obstacles = findObstacles(model, tensors);
  for (const auto& [domain, version] : model.opsets) result.opsets[domain.empty() ? "ai.onnx" : domain] = version;
  for (const StoredTensor& tensor : tensors) {
    const bool trains = tensor.role == StoredTensor::Role::Trained;
    if (trains && tensor.isState()) result.trainable_parameters += stateType(tensor).size();
    result.tensors.push_back({tensor.name, tensor.aliases, std::string(nameOf(tensor.value.dtype())),
                              tensor.value.shape(), trains, tensor.reason, tensor.tiedTo, tensor.bits()});
    if (!tensor.unpacked) continue;
    result.tensors.back().dtype = isSignedInteger(tensor.unpacked->dtype) ? "int4" : "uint4";
    result.tensors.back().shape = tensor.unpacked->shape;
  }
  return result;
}

std::vector<std::string> supportedOperators() {
  std::vector<std::string> names;
  for (const onnx::Operator& definition : onnx::allOperators()) names.emplace_back(definition.name);
  std::ranges::move(onnx::expandedOperators(), back_inserter(names));
  std::ranges::sort(names);
  return names;
}

std::string version() { return ONNXFIT_VERSION; }

}  // namespace onnxfit
