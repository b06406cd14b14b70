#include "api/task_support.h"

#include "api/conversion.h"
#include "comm/job.h"
#include "comm/launch.h"
#include "engine/evaluation.h"
#include "model/head.h"
#include "model/model_set.h"
#include "model/separate.h"
#include "onnx/reader.h"
#include "onnx/writer.h"

namespace onnxfit {

Arrays evaluateEach(const EvalOptions& given, const Observer& observer) {
  NamedTensors terms;
  runJob(given, observer, [&] {
    TrainOptions options;
    static_cast<EvalOptions&>(options) = given;
    Engine engine(options, observer);
    Loader data(ArrayFile::read(options.data));
    const std::shared_ptr<const Module> module = engine.moduleFor(Use::Evaluate, &data.peek());
    checkForEvaluation(engine, module, data);
    engine.adopt({module, engine.options()});
    engine.keepRunning([&] { terms = evaluateEach(engine, data); });
  });
  return asArrays(terms);
}

Shape scoresShape(const TrainOptions& options, const Arrays& examples) {
  const ArrayFile file = asArrayFile("the first example", examples);
  const Module module(onnx::readModel(options.model), options, Use::Predict, &file, {});
  const std::string scores = module.hasHead ? kHeadOutput : chooseOutput(module.model, options.model_output);
  const ModelInputs inputs(module.model, {scores});
  const Batch batch = sampleBatch(inputs.datasetOf(file.path, inputs.arraysOf(file)), inputs.fixedBatch);
  return module.import({scores}, onnx::Mode::Inference, batch, /*forLoss=*/false).values[0].shape();
}

Arrays readLayers(const std::string& path) {
  const onnx::Model model = onnx::readModel(path);
  NamedTensors layers;
  for (const StoredTensor& tensor : findWeights(model, model.graph.outputNames())) {
    if (tensor.role == StoredTensor::Role::Trained && tensor.value.rank() > 1)
      layers[tensor.name] = tensor.value.dtype() == DType::BF16 ? tensor.value.converted(DType::F32) : tensor.value;
  }
  return asArrays(layers);
}

void joinFiles(const std::string& encoder, const std::string& decoder, const std::string& out) {
  const onnx::Model joined = joinEncoderAndDecoder(onnx::readModel(encoder), onnx::readModel(decoder));
  onnx::writeModel(joined, out);
}

void transferWeights(const std::string& file, const std::string& original, const std::string& tuned,
                     const std::string& out) {
  onnx::Model target = onnx::readModel(file);
  const onnx::Model before = onnx::readModel(original);
  onnx::Model after = onnx::readModel(tuned);
  separateMergedParameters(after);
  takeTunedWeights(target, before, after);
  if (out.empty()) return;
  onnx::Metadata changes = onnx::metadataOf(after);
  for (const auto& [key, value] : onnx::metadataOf(before)) {
    if (changes[key] == value) changes.erase(key);
  }
  onnx::writeModel(target, out, changes);
}

bool isLaunched() { return findLaunch().has_value(); }

}  // namespace onnxfit
