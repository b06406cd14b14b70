#include "compile/module.h"

#include <algorithm>

#include "base/notice.h"
#include "compile/distribution.h"
#include "data/batcher.h"
#include "model/dropout.h"
#include "model/encoding.h"
#include "model/head_site.h"
#include "model/masks.h"
#include "model/separate.h"
#include "onnx/editor.h"

namespace onnxfit {
namespace {

TrainOptions withLossFor(const std::string& head, TrainOptions options) {
  const HeadSpec spec = HeadSpec::parse(head, "mean");
  if (options.loss.empty() && !options.teacher.empty() && spec.kind == HeadSpec::Kind::Classifier && spec.size > 1)
    options.loss = "distill";
  if (options.loss.empty() && spec.kind == HeadSpec::Kind::Span) options.loss = "span";
  if (options.loss.empty()) {
    options.loss = spec.kind == HeadSpec::Kind::Regressor ? "mse" : spec.size == 1 ? "bce" : "cross-entropy";
  }
  return options;
}

/// The shape of the labels that a new head is fitted to. Without labels to say otherwise, each example has one.
Shape labelShapeIn(const ArrayFile& file, const TrainOptions& options) {
  const std::string labels = chooseLabels(withLossFor(options.head, options), file);
  if (labels.empty()) return {};
  if (readsEveryPosition(withLossFor(options.head, options))) return {1, 1, 1};
  return file.arrays.contains(labels) ? file.arrays.at(labels).shape() : Shape{1};
}

bool isPrepared(const ArrayFile* sample) {
  return sample != nullptr && !Provenance::of(*sample, {}).preparation.empty();
}

/// Otherwise only the norms and biases around them would train, which nobody means without saying so.
void requireWeightsCanTrain(const StoredTensors& tensors, const TrainOptions& options, const std::string& path) {
  for (const StoredTensor& tensor : tensors) {
    if (!tensor.isStuck || tensor.matchesAny(options.freeze)) continue;
    reject(
        "{}: the quantised weight \"{}\" cannot train, since it is not on one linear grid of stored scales. Use "
        "--lora, "
        "or leave it as it is with --freeze.",
        path, tensor.name);
  }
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
  if (use != Use::Predict) key["prepared"] = isPrepared(sample) ? "yes" : "no";
  return key;
}

Module::Module(onnx::Model source, const TrainOptions& options, Use use, const ArrayFile* sample,
               const Observer& observer)
    : use(use),
      key(keyOf(options, use, sample)),
      model(std::move(source)),
      options_(options),
      replicas_(Distribution(options).mesh.replicas),
      isPaddingOurs_(isPrepared(sample)) {
  if (options.lora && !options.adapter.empty() && use == Use::Train) {
    reject("--adapter trains that adapter further, at its own rank. Leave out --lora, or `onnxfit merge` it first.");
  }
  model.plugins = loadPlugins(options.plugin);
  std::optional<Adapter> adapter;
  if (use == Use::Train || !options.adapter.empty()) separateMergedParameters(model);
  if (!options.adapter.empty()) adapter = readAdapterFor(model, options.adapter);
  if (adapter) metadata = adapter->modelMetadata;
  if (const std::string preparation = Provenance::of(model, metadata).preparation;
      adapter && lacksEncoding(model, preparation))
    within(options.adapter, [&] { addEncoding(model, preparation); });

  std::optional<SavedHead> head = adapter ? adapter->head : std::nullopt;
  onnx::Names added;  // These train whatever the globs say.
  std::optional<Signature> ofHead;
  if (head) {
    if (!options.head.empty()) reject("{} brings its own head, {}. Leave out --head.", options.adapter, head->head);
    if (!head->site) head->site = recoverSite(model, *head);
  } else if (!options.head.empty() && sample != nullptr) {
    forgetProvenance(model, metadata);
    head = {.head = options.head,
            .pool = options.pool,
            .source = chooseOutput(model, options.model_output),
            .labelShape = labelShapeIn(*sample, options)};
    const bool isResult =
        options.model_output.empty() || std::ranges::count(model.graph.outputNames(), head->source) > 0;
    ofHead = placeHead(model, *head, /*mayReplaceLayer=*/isResult, *sample, replicas_, observer);
  }
  if (head) {
    added = addHead(model, *head, options.seed);
    hasHead = true;
    if (use == Use::Train || ofHead) options_ = withLossFor(head->head, options_);
    if (use == Use::Train || ofHead) options_.model_output.clear();
    if (!keepsPositions(*head) && head->pool == "first") firstTokenMask_ = head->site->mask;
  }
  declaredRoles_ = findRoles(model);
  if (use != Use::Predict && !options.teacher.empty()) {
    if (options_.loss.empty()) options_.loss = "distill";
    teacher.emplace(options.teacher, chooseOutput(model, options_.model_output), model.graph.requiredInputs(), *sample,
                    model.plugins);
  }
  if (use != Use::Predict) makeLoss(*sample, std::move(ofHead), observer);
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
  if (use == Use::Train && adaptation) adaptation->checkFormat(tensors, options.adapter_out);
  if (use == Use::Train && !adaptation && options.train.empty()) requireWeightsCanTrain(tensors, options, model.path);
  if (teacher) std::ranges::copy(teacher->weights(), back_inserter(tensors));
}

void Module::makeLoss(const ArrayFile& sample, std::optional<Signature> ofHead, const Observer& observer) {
  const auto signatureOf = [&](const onnx::Names& names) {
    if (!ofHead || names != onnx::Names{kHeadOutput}) return Signature::of(model, names, sample, replicas_);
    // The head may read a mask that the model does not.
    ofHead->inputs.records = inputsBehind(model, names);
    return *ofHead;
  };
  objective = makeObjective({.model = model,
                             .options = options_,
                             .hasNewHead = !options_.head.empty(),
                             .sample = sample,
                             .signatureOf = signatureOf,
                             .observer = observer,
                             .teacher = teacher ? &*teacher : nullptr});
  if (!hasHead && options_.pool == "first") firstTokenMask_ = objective->mask();

  const ModelInputs& inputs = objective->inputs();
  if (const auto fixed = teacher ? teacher->inputs().fixedBatch : std::nullopt; fixed && fixed != inputs.fixedBatch) {
    reject("--teacher {} takes exactly {} examples, unlike the model. Export it with a dynamic batch axis.",
           options_.teacher, *fixed);
  }
  const bool isSequence = objective->signature().rowsAreSequence;
  const bool hasStates = !firstWith(InputRole::State, inputs.records, inputs.roles).empty();
  if (options_.carry_state && !hasStates)
    reject("{} has no recurrent state for --carry-state. `onnxfit inspect` shows what its inputs are.", model.path);
  if (options_.carry_state && !isSequence && inputs.fixedBatch > 1) {
    reject("--carry-state needs a model that can take one example at a time, but {} takes {}", model.path,
           *inputs.fixedBatch);
  }
  if (hasStates) carry = isSequence ? Carry::ByBatch : options_.carry_state ? Carry::ByRow : Carry::None;
  for (const onnx::ValueRecord& input : model.graph.requiredInputs()) {
    if (carry == Carry::None || inputs.roles.at(input.name).role != InputRole::State) continue;
    for (const onnx::Mode mode : {onnx::Mode::Training, onnx::Mode::Inference})
      carriedStates[carriedStateName(input.name, mode)] = typeOfState(input, 1);
  }
  if (!isSequence) return;
  notify(observer, "The model takes the rows of its data as the steps of one sequence, so they stay in order{}.",
         hasStates ? ", and its state is carried from batch to batch" : "");
}

TrainOptions Module::withImplied(TrainOptions given) const {
  given.loss = options_.loss;
  given.no_shuffle |= carry != Carry::None || (objective && objective->signature().rowsAreSequence);
  return given;
}

const Signature& Module::signatureOf(const onnx::Names& wanted, const ArrayFile& sample) const {
  std::string types;
  for (const auto& [name, array] : sample.arrays)
    types += declaredRoles_.contains(name) ? name + std::to_string(array.rank()) : "";
  const auto known = signatures_.find(wanted);
  if (known != signatures_.end() && known->second.first == types && known->second.second.failure.empty())
    return known->second.second;
  return signatures_.insert_or_assign(wanted, std::pair(types, Signature::of(model, wanted, sample, replicas_)))
      .first->second.second;
}

onnx::ImportSettings Module::settings(onnx::Mode mode) const {
  const auto batchNorm = onnx::BatchNormMode(choiceIndex("batch_norm", options_.batch_norm));
  return {.mode = mode,
          .batchNorm = mode == onnx::Mode::Training ? batchNorm : onnx::BatchNormMode::AsExported,
          .replicas = replicas_};
}

Imported Module::import(const onnx::Names& wanted, onnx::Mode mode, const Batch& batch, bool forLoss) const {
  const auto known = signatures_.find(wanted);
  const Feeding feeding =
      forLoss ? Feeding{objective->inputs().roles, carry, std::bind_front(&Objective::editInputs, objective.get()),
                        isPaddingOurs_}
              : Feeding{known != signatures_.end() ? known->second.second.inputs.roles : declaredRoles_};
  Imported imported = importModel(withDropout_, tensors, wanted, settings(mode), batch, feeding);
  if (teacher && forLoss) imported.values.push_back(teacher->importInto(imported, batch));
  return imported;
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

void Module::checkPadding(NamedTensors& arrays, const ArrayFile& file) const {
  const InputRoles& roles = objective->inputs().roles;
  for (const auto& [name, facts] : roles) {
    if (facts.isOnlyCounted && arrays.contains(name)) moveLeftPaddingRight(arrays, name);
  }
  if (!arrays.contains(firstTokenMask_)) return;
  const bool marksPadding = roles.contains(firstTokenMask_) && roles.at(firstTokenMask_).marksPadding;
  if (const auto example = findLeftPadding(arrays.at(firstTokenMask_), marksPadding)) {
    reject(
        "{}, example {}: it starts with padding, which --pool first would read. Pad on the right, or use --pool mean.",
        describeArray(file.path, firstTokenMask_), *example);
  }
}

Dataset Module::check(const ArrayFile& file, const Observer& observer) const {
  constexpr size_t kMostChecked = 64;
  const ModelInputs& inputs = objective->inputs();
  if (!file.advice.empty()) notify(observer, "{}", file.advice);
  NamedTensors arrays = inputs.arraysOf(file);
  const std::string implied = describeImpliedInputs(inputs.records, inputs.roles, arrays);
  // Prepared data leaves those arrays out on purpose.
  if (!implied.empty() && Provenance::of(file, {}).preparation.empty()) notify(observer, "{}: {}", file.path, implied);
  if (teacher) arrays.merge(within(options_.teacher, [&] { return teacher->inputs().arraysOf(file); }));
  objective->addInputs(arrays, file);

  // The targets' dtypes depend on the model's output, so the loss is added to the imported graph afterwards.
  const Batch fed = sampleBatch(inputs.datasetOf(file.path, arrays), inputs.fixedBatch);
  const std::string types = typesOf(fed);
  std::optional<Imported> imported;
  const auto importOnce = [&]() -> Imported& {
    return imported ? *imported
                    : imported.emplace(import(objective->tensors(), onnx::Mode::Inference, fed, /*forLoss=*/true));
  };
  const TensorType output = checked_.contains(types) ? checked_.at(types).output : importOnce().values[0].type();
  objective->addTargets(arrays, file, output);
  checkPadding(arrays, file);
  Dataset data = inputs.datasetOf(file.path, arrays, objective->targetAxes(arrays));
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
  if (objective->coupling() == Objective::Coupling::Unknown || carry != Carry::None) return true;
  if (objective->facts().isIndependent == Answer::No || (teacher && teacher->facts().isIndependent == Answer::No))
    return true;
  if (std::ranges::count(tensors, StoredTensor::Role::Statistic, &StoredTensor::role) == 0) return false;
  if (!updatesStatistics_) {
    updatesStatistics_ =
        !importLoss(onnx::Mode::Training, sampleBatch(data, objective->inputs().fixedBatch)).graph.updates.empty();
  }
  return *updatesStatistics_;
}

bool Module::isMapped(const Tensor& value) const {
  const auto holdsIt = [&](const auto& entry) { return entry.second->maps(value.bytes()); };
  return std::ranges::any_of(model.files, holdsIt) || (teacher && std::ranges::any_of(teacher->model().files, holdsIt));
}

void Module::releasePages() const {
  model.releasePages();
  if (teacher) teacher->model().releasePages();
}

const StoredTensor* Module::findWeight(const std::string& name) const {
  const auto found = std::ranges::find(tensors, name, &StoredTensor::name);
  return found == tensors.end() || found->role == StoredTensor::Role::Constant ? nullptr : &*found;
}

}  // namespace onnxfit
