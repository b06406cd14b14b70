#include "compile/module.h"

#include <algorithm>

#include "base/notice.h"
#include "compile/distribution.h"
#include "data/batcher.h"
#include "model/dropout.h"
#include "model/head.h"
#include "model/separate.h"
#include "onnx/editor.h"

namespace onnxfit {
namespace {

TrainOptions withLossFor(const std::string& head, TrainOptions options) {
  const HeadSpec spec = HeadSpec::parse(head, "mean");
  if (options.loss.empty()) {
    options.loss = spec.kind == HeadSpec::Kind::Regressor ? "mse" : spec.size == 1 ? "bce" : "cross-entropy";
  }
  return options;
}

/// The shape of the labels that a new head is fitted to. Without labels to say otherwise, each example has one.
Shape labelShapeIn(const ArrayFile& file, const TrainOptions& options) {
  const std::string labels = chooseLabels(withLossFor(options.head, options), file);
  if (labels.empty()) return {};
  return file.arrays.contains(labels) ? file.arrays.at(labels).shape() : Shape{1};
}

std::string typesOf(const Batch& batch) {
  std::string text;
  for (const auto& [name, array] : batch.arrays) text += name + toString(array.type()) + '\0';
  return text;
}

}  // namespace

Settings Module::keyOf(const TrainOptions& options, Use use, const ArrayFile* sample) {
  Settings key = settingsOf(options, Scope::Module);
  key["use"] = std::to_string(static_cast<int>(use));
  if (!options.head.empty() && sample != nullptr) key["labels"] = std::to_string(labelShapeIn(*sample, options).size());
  return key;
}

Module::Module(onnx::Model source, const TrainOptions& options, Use use, const ArrayFile* sample,
               const Observer& observer)
    : use(use),
      key(keyOf(options, use, sample)),
      model(std::move(source)),
      options_(options),
      replicas_(Distribution(options).mesh.replicas) {
  if (options.lora && !options.adapter.empty() && use == Use::Train) {
    reject("--adapter trains that adapter further, at its own rank. Leave out --lora, or `onnxfit merge` it first.");
  }
  std::optional<Adapter> adapter;
  if (use == Use::Train || !options.adapter.empty()) separateMergedParameters(model);
  if (!options.adapter.empty()) adapter = readAdapterFor(model, options.adapter);
  if (adapter) metadata = adapter->modelMetadata;

  std::optional<SavedHead> head = adapter ? adapter->head : std::nullopt;
  onnx::Names added;  // These train whatever the globs say.
  if (head) {
    if (!options.head.empty()) reject("{} brings its own head, {}. Leave out --head.", options.adapter, head->head);
    added = attach(*head, nullptr, use == Use::Train ? observer : Observer());
  } else if (!options.head.empty() && sample != nullptr) {
    forgetProvenance(model, metadata);
    head = {options.head, options.pool, chooseOutput(model, options.model_output)};
    added = attach(*head, sample, observer);
  }

  if (use != Use::Predict) objective = makeObjective(model, options_, !options.head.empty(), observer);
  const onnx::Names outputs = objective ? objective->tensors() : model.graph.outputNames();
  // Before LoRA, whose branches would hide the places for dropout.
  withDropout_ = withDropout(model, outputs.at(0), use == Use::Train ? options.dropout : 0,
                             [&](const std::string& text) { notify(observer, "{}", text); });
  if (adapter) {
    adapter->head = head;
    adaptation.emplace(model, *std::move(adapter), options.adapter);
  } else if (options.lora && use == Use::Train) {
    adaptation.emplace(model, outputs, options, head, added);
  }
  if (adaptation) {
    for (onnx::Model* each : {&model, &withDropout_}) {
      adaptation->applyTo(*each);
      if (use != Use::Train) onnx::switchToInference(*each);
    }
    std::ranges::move(adaptation->tensorNames(), back_inserter(added));
    if (use == Use::Train) notify(observer, "{}", adaptation->describe());
  }
  tensors = use == Use::Train ? findWeights(model, outputs) : frozenWeights(model, outputs);
  if (use == Use::Train) selectWeights(tensors, options, added, /*freezesModel=*/adaptation.has_value());
}

// A sample gives a new head the shapes that a saved one has already.
onnx::Names Module::attach(SavedHead& head, const ArrayFile* sample, const Observer& observer) {
  const HeadSpec spec = HeadSpec::parse(head.head, head.pool);
  Batch batch;
  if (sample != nullptr) {
    const ModelInputs inputs(model, {head.source});
    batch = sampleBatch({sample->path, arraysFor(inputs.records, *sample), inputs.ragged}, inputs.fixedBatch);
    head.labelShape = labelShapeIn(*sample, options_);
    if (!head.labelShape.empty()) head.labelShape[0] = batch.examples;
  }
  const auto typeOf = [&](const std::string& name) {
    if (sample == nullptr) return head.features;
    return head.features =
               importModel(model, frozenWeights(model, {name}), {name}, settings(onnx::Mode::Inference), batch)
                   .values[0]
                   .type();
  };
  const HeadContext context{typeOf, [&](const std::string& text) { notify(observer, "{}", text); }, head.labelShape,
                            options_.seed};
  if (use == Use::Train || sample != nullptr) {
    options_ = withLossFor(head.head, options_);
    options_.model_output.clear();
  }
  hasHead = true;
  const bool isOutput = std::ranges::count(model.graph.outputNames(), head.source) > 0;
  return addHead(model, spec, head.source, /*replaceLastLayer=*/isOutput, context);
}

TrainOptions Module::withImpliedLoss(TrainOptions given) const {
  given.loss = options_.loss;
  return given;
}

onnx::ImportSettings Module::settings(onnx::Mode mode) const {
  const auto batchNorm = onnx::BatchNormMode(choiceIndex("batch_norm", options_.batch_norm));
  return {.mode = mode,
          .batchNorm = mode == onnx::Mode::Training ? batchNorm : onnx::BatchNormMode::AsExported,
          .replicas = replicas_};
}

Imported Module::import(const onnx::Names& wanted, onnx::Mode mode, const Batch& batch, bool forLoss) const {
  return importModel(withDropout_, tensors, wanted, settings(mode), batch, [&](InputValues& inputs) {
    if (forLoss) objective->editInputs(inputs);
  });
}

void Module::addLoss(Imported& imported, onnx::Mode mode, const Batch& batch) const {
  imported.graph.outputs =
      objective->loss(imported.values, batch, settings(mode)).outputs(mode != onnx::Mode::Training);
}

Imported Module::importLoss(onnx::Mode mode, const Batch& batch) const {
  Imported imported = import(objective->tensors(), mode, batch, /*forLoss=*/true);
  addLoss(imported, mode, batch);
  return imported;
}

Dataset Module::check(const ArrayFile& file, const Observer& observer) const {
  constexpr size_t kMostChecked = 64;
  const ModelInputs& inputs = objective->inputs();
  if (!file.advice.empty()) notify(observer, "{}", file.advice);
  NamedTensors arrays = arraysFor(inputs.records, file);
  const std::string implied = describeDecoderInputs(inputs.records, arrays);
  if (!implied.empty()) notify(observer, "{}: {}", file.path, implied);
  objective->addInputs(arrays, file);

  // The targets' dtypes depend on the model's output, so the loss is added to the imported graph afterwards.
  const Batch fed = sampleBatch({file.path, arrays, inputs.ragged}, inputs.fixedBatch);
  const std::string types = typesOf(fed);
  std::optional<Imported> imported;
  const auto importOnce = [&]() -> Imported& {
    return imported ? *imported
                    : imported.emplace(import(objective->tensors(), onnx::Mode::Inference, fed, /*forLoss=*/true));
  };
  const TensorType output = checked_.contains(types) ? checked_.at(types).output : importOnce().values[0].type();
  objective->addTargets(arrays, file, output, observer);
  Dataset data(file.path, std::move(arrays), inputs.ragged);
  const Batch sample = sampleBatch(data, inputs.fixedBatch);
  if (imported || checked_.at(types).targets != typesOf(sample)) {
    Imported& model = importOnce();
    within(file.path, [&] { addLoss(model, onnx::Mode::Inference, sample); });
    if (checked_.size() >= kMostChecked) checked_.clear();
    checked_[types] = {output, typesOf(sample), std::move(model.graph)};
  }
  // A graph whose shapes depend on the values holds for these arrays alone.
  auto entry = checked_.extract(types);
  const Graph& graph = entry.mapped().graph;
  if (!imported || imported->knownInputs.empty()) checked_.insert(std::move(entry));
  checkIndicesAhead(graph, file.path, data.arrays(),
                    [&](const std::string& name) { return objective->nameInFile(name, file); });
  return data;
}

bool Module::couplesExamples(const Dataset& data) const {
  if (objective->coupling() == Objective::Coupling::Unknown) return true;
  if (std::ranges::count(tensors, StoredTensor::Role::Statistic, &StoredTensor::role) == 0) return false;
  if (!updatesStatistics_) {
    updatesStatistics_ =
        !importLoss(onnx::Mode::Training, sampleBatch(data, objective->inputs().fixedBatch)).graph.updates.empty();
  }
  return *updatesStatistics_;
}

const StoredTensor* Module::findWeight(const std::string& name) const {
  const auto found = std::ranges::find(tensors, name, &StoredTensor::name);
  return found == tensors.end() || found->role == StoredTensor::Role::Constant ? nullptr : &*found;
}

}  // namespace onnxfit
