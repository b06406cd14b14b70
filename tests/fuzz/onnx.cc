// The reader, every walk and edit of the file's own graph, and the writer.
#include "model/dropout.h"
#include "model/head_site.h"
#include "model/lora.h"
#include "model/separate.h"
#include "model/weights.h"
#include "onnx/bag_loop.h"
#include "onnx/collectives.h"
#include "onnx/editor.h"
#include "onnx/importer.h"
#include "onnx/reader.h"
#include "onnx/writer.h"
#include "support.h"

namespace onnxfit::fuzz {
namespace {

void ignore(const std::string& /*notice*/) {}

void inspect(const onnx::Model& model) {
  const onnx::Names outputs = model.graph.outputNames();
  for (const StoredTensor& tensor : findWeights(model, outputs)) tensor.value.allFinite();
  onnx::unsupportedOperators(model, outputs);
  onnx::usesCollectives(model);
  onnx::metadataOf(model);
  for (const onnx::NodeRecord& node : model.graph.nodes) onnx::findBagLoop(model.graph, node);
  withDropout(model, outputs[0], 0.1, ignore);
}

void tune(onnx::Model& model, int64_t featureRank) {
  SavedHead saved{"classifier:3", "mean", model.graph.outputs[0].name, {DType::F32, Shape(featureRank, 2)}, {2}};
  saved.site = recoverSite(model, saved);
  findRoles(model);
  const onnx::Names head = addHead(model, saved, 0);
  const Lora lora(chooseLoraTargets(model, model.graph.outputNames(), {}, head), 2, 4);
  lora.attach(model, lora.initialFactors(0));
  lora.merge(model, ignore);
}

void write(onnx::Model model) {
  onnx::switchToInference(model);
  onnx::writeModel(model, scratchPath("tuned.onnx"));
}

}  // namespace

void testInput(std::string_view input) {
  [[maybe_unused]] static const std::string data = scratchFile("weights", std::string(256, '?'));
  onnx::Model model = onnx::readModel(scratchFile("model.onnx", input));
  separateMergedParameters(model);
  mayRefuse([&] { inspect(model); });
  mayRefuse([&] { tune(model, 2 + std::ssize(input) % 3); });
  write(model);
}

}  // namespace onnxfit::fuzz
