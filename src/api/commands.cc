// The commands that go from files to files.
#include "api/task_support.h"
#include "base/error.h"
#include "comm/job.h"
#include "data/npz.h"
#include "engine/delivery.h"
#include "engine/evaluation.h"
#include "engine/fingerprint.h"
#include "engine/fit.h"
#include "engine/prediction.h"
#include "engine/tuned_model.h"
#include "onnx/reader.h"
#include "onnx/writer.h"

namespace onnxfit {
namespace {

/// The engine takes `train`'s options, which include those of the other commands.
template <class Part>
TrainOptions asTrainOptions(const Part& part) {
  TrainOptions options;
  static_cast<Part&>(options) = part;
  return options;
}

void writeOutputs(const onnx::Model& model, NamedTensors outputs, const std::string& path) {
  for (const onnx::ValueRecord& output : model.graph.outputs) {
    if (!outputs.contains(output.name)) continue;
    // 16-bit floats were computed as float32.
    Tensor& value = outputs.at(output.name);
    if (output.dtype && onnx::computeType(*output.dtype) == value.dtype()) value = value.converted(*output.dtype);
  }
  writeNpz(path, outputs);
}

}  // namespace

TrainResult train(const TrainOptions& options, const Observer& observer) {
  return trainOn(ArrayFile::read, options, observer);
}

TrainResult trainOn(const Opener& open, const TrainOptions& options, const Observer& observer) {
  RunEnd end;
  runJob(options, observer, [&] {
    std::optional<Engine> engine(std::in_place, options, observer);
    std::optional<Run> run(std::in_place, *engine, open(options.data), heldOutOf(options, open));
    if (rank() == 0) {
      if (mainOutputOf(options).empty()) reject("--out is missing: give the path of the tuned model");
      if (!options.out.empty()) onnx::checkOutputPath(run->module->model, options.out);
      checkRunFiles(*run);
    }
    run->output = mainOutputOf(options);
    end = fit(*run);
    std::optional<TunedModel> tuned;
    const std::exception_ptr unwritable = faultOf([&] {
      if (!end.isComplete && end.isSaved()) return;
      engine->keepRunning([&] {
        engine->keepOnlyWeights();
        // A split model may not fit rank 0's memory.
        tuned.emplace(*engine, engine->plan().mesh().splitsModel() ? run->output : "");
      });
    });
    run.reset();
    engine.reset();
    const auto write = [&](const TrainOptions& paths) {
      if (unwritable) std::rethrow_exception(unwritable);
      tuned.value().write(paths);
    };
    if (rank() == 0) deliver(end, options, write, observer);
  });
  return end.result;
}

Evaluation evaluate(const EvalOptions& options, const Observer& observer) {
  return evaluateOn(ArrayFile::read, options, observer);
}

Evaluation evaluateOn(const Opener& open, const EvalOptions& given, const Observer& observer) {
  Evaluation result;
  runJob(given, observer, [&] {
    EvalOptions options = given;
    Engine engine(asTrainOptions(options), observer);
    Loader data(open(options.data));
    const std::shared_ptr<const Module> module = engine.moduleFor(Use::Evaluate, &data.peek());
    checkForEvaluation(engine, module, data);
    requireSameJob("eval", optionsOf(options), module->model, data.contents());
    StepPlan plan(module, engine.options());
    balanceReplicas(plan, *data.data());
    engine.adopt(std::move(plan));
    engine.keepRunning([&] { result = evaluate(engine, data); });
  });
  return result;
}

void run(const RunOptions& given, const Observer& observer) {
  runJob(given, observer, [&] {
    RunOptions options = given;
    checkValues(optionsOf(options));
    Engine engine(asTrainOptions<CommonOptions>(options), observer);
    const ArrayFile file = ArrayFile::read(options.data);
    engine.encodeFor(file);
    const std::shared_ptr<const Module> module = engine.moduleFor(Use::Predict, nullptr);
    refuseOverwrite(options.out, module->model.paths());
    refuseOverwrite(options.out, {options.data});
    if (rank() == 0) checkWritable(options.out);
    const onnx::Names tensors = options.model_output.empty()
                                    ? module->model.graph.outputNames()
                                    : onnx::Names{chooseOutput(module->model, options.model_output)};
    Provenance::of(module->model, module->metadata).checkForPrediction(Provenance::of(file, {}), engine.observer());
    requireSameJob("run", optionsOf(options), module->model, file.arrays);
    engine.adopt({module, engine.options()});
    const NamedTensors outputs = computeOutputs(engine, tensors, file, options);
    if (rank() == 0) writeOutputs(module->model, outputs, options.out);
  });
}

void merge(const MergeOptions& options, const Observer& observer) {
  together([&] {
    if (options.adapter.empty() || options.out.empty()) reject("merging needs both --adapter and --out");
    if (rank() != 0) return;
    TrainOptions adapted;
    adapted.adapter = options.adapter;
    adapted.plugin = options.plugin;
    Module module(onnx::readModel(options.model), adapted, Use::Predict, nullptr, observer);
    onnx::checkOutputPath(module.model, options.out);
    module.adaptation.value().mergeInto(module.model, observer);
    onnx::writeModel(module.model, options.out, module.metadata);
  });
}

}  // namespace onnxfit
