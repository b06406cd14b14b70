#include "engine/engine.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/notice.h"
#include "comm/job.h"
#include "engine/precision.h"
#include "model/encoding.h"
#include "onnx/reader.h"

namespace onnxfit {
namespace {

bool hasSameOptimizer(const StepPlan& a, const StepPlan& b) {
  return a.options.optimizer == b.options.optimizer &&
         a.states.ofKinds({StateKind::TrainedWeight, StateKind::Moment}) ==
             b.states.ofKinds({StateKind::TrainedWeight, StateKind::Moment});
}

bool storeAlike(const StepPlan& a, const StepPlan& b, const std::string& state) {
  return a.states.contains(state) && std::ranges::all_of(range(0, a.mesh().ranks()), [&](int64_t rank) {
           return a.states.specOf(state, rank).storesAlike(b.states.specOf(state, rank));
         });
}

/// The tensor of another module that can take this one's value.
const StoredTensor* successorOf(const StoredTensor& tensor, const Module& next) {
  const StoredTensor* successor = next.findWeight(tensor.name);
  return successor != nullptr && stateType(*successor) == stateType(tensor) ? successor : nullptr;
}

Tensor asStored(const StoredTensor& tensor, const Tensor& value) {
  return tensor.isTransposedCopy ? value.transposed({1, 0}) : value;
}

}  // namespace

Engine::Engine(const TrainOptions& options, const Observer& observer, std::optional<onnx::Model> source)
    : observer_(rank() == 0 ? observer : Observer{.stop = observer.stop, .stall = observer.stall}) {
  setOptions(options);
  source_ = source ? *std::move(source) : onnx::readModel(options.model);
}

void Engine::setOptions(const TrainOptions& options) {
  TrainOptions checked = options;
  checkValues(optionsOf(checked));
  static_cast<void>(Distribution(options));
  static_cast<void>(Optimizer(options));
  checked.precision = usablePrecision(options, observer_);
  options_ = checked;
  isCurrent_ = false;
}

std::vector<const StoredTensor*> Engine::changedTensors() const {
  std::vector<const StoredTensor*> tensors;
  if (changed_.empty()) return tensors;
  for (const StoredTensor& tensor : module().tensors) {
    if (tensor.role != StoredTensor::Role::Constant && hasChanged(tensor)) tensors.push_back(&tensor);
  }
  return tensors;
}

void Engine::encodeFor(const ArrayFile& sample) {
  const std::string preparation = Provenance::of(sample, {}).preparation;
  if (!lacksEncoding(source_, preparation)) return;
  if (!changed_.empty())
    reject("{}: its columns are not encoded like those that the model has just been trained on", sample.path);
  onnx::Model encoded = source_;
  within(sample.path, [&] { addEncoding(encoded, preparation); });
  source_ = std::move(encoded);
  isCurrent_ = false;
  isSourceAhead_ = true;
}

std::shared_ptr<const Module> Engine::moduleFor(Use use, const ArrayFile* sample) {
  if (sample != nullptr) encodeFor(*sample);
  if (use == Use::Train) checkNeeds(optionsOf(options_), Scope::Step);
  if (hasPlan() && !isSourceAhead_ && module().key == Module::keyOf(options_, use, sample)) return plan_->module;
  const auto make = [&] { return std::make_shared<const Module>(source_, options_, use, sample, observer_); };
  std::shared_ptr<const Module> next = make();
  // A changed weight that the next module does not take for one, since its loss does not need it, goes into the source.
  bool isSourceEdited = false;
  for (const StoredTensor* tensor : changedTensors()) {
    if (successorOf(*tensor, *next) != nullptr) continue;
    onnx::TensorRecord* record = source_.graph.storedTensor(tensor->name);
    if (record == nullptr || record->value.shape() != tensor->value.shape()) {
      reject("these options would lose what \"{}\" has learned. Save the model, and make a new one from that file.",
             tensor->name);
    }
    record->value = tensor->asInFile(read(*tensor));
    record->edited = isSourceEdited = true;
  }
  return isSourceEdited ? make() : next;
}

bool Engine::canKeepRanks(const StepPlan& next) const {
  const auto machineOf = [](const StepPlan& plan) {
    const TrainOptions& options = plan.options;
    return std::tuple(plan.mesh().ranks(), options.device, options.threads, options.timeout, options.layouts == "none");
  };
  return hasPlan() && machineOf(*plan_) == machineOf(next);
}

// The old ranks go only once the new ones exist, so that a missing device costs no weights.
void Engine::replaceRanks(const StepPlan& next) {
  auto team = std::make_unique<Team>(next.mesh().ranks(), next.options.threads, timeoutOf(next.options, observer_));
  std::vector<std::unique_ptr<Rank>> ranks(team->members().size());
  team->run([&](Communicator& own) {
    ranks[own.rank() - rank()] =
        std::make_unique<Rank>(own, next.options, team->threadsPerRank(), own.rank() == 0 ? observer_ : Observer());
  });
  ranks_ = std::move(ranks);
  team_ = std::move(team);
}

void Engine::adopt(StepPlan plan) {
  const auto next = std::make_shared<const StepPlan>(std::move(plan));
  isSourceAhead_ = false;
  if (hasPlan() && plan_->compilesAlike(*next)) {
    for (const auto& each : ranks_) each->follow(plan_ = next);
    isCurrent_ = true;
    return;
  }

  // Each State either stays where it is, is carried over in host memory, comes from the module, or starts as zeros.
  const bool keepsRanks = canKeepRanks(*next);
  const auto canStay = [&](const std::string& state) { return keepsRanks && storeAlike(*plan_, *next, state); };
  std::set<std::string> staying;
  NamedTensors carried;
  std::set<std::string> changed;
  for (const StoredTensor* tensor : changedTensors()) {
    const StoredTensor* successor = successorOf(*tensor, *next->module);
    const std::string state = successor != nullptr ? originalOf(*successor, next->module->tensors).name : "";
    if (state.empty() || !changed.insert(state).second) continue;
    if (state == originalOf(*tensor, module().tensors).name && canStay(state)) {
      staying.insert(state);
    } else {
      carried[state] = asStored(*successor, read(*tensor)).converted(stateType(*successor).dtype);
    }
  }
  for (const StoredTensor& tensor : next->module->tensors) {
    const StoredTensor* earlier = keepsRanks && tensor.isState() ? successorOf(tensor, module()) : nullptr;
    const bool isSame = earlier != nullptr && earlier->value.data() == tensor.value.data() && !hasChanged(*earlier) &&
                        plan_->readsInPlace(*earlier, rank()) == next->readsInPlace(tensor, rank());
    if (isSame && !changed.contains(tensor.name) && canStay(tensor.name)) staying.insert(tensor.name);
  }
  const bool continuesOptimizer = position_.step > 0 && hasSameOptimizer(*plan_, *next);
  for (const std::string& moment : continuesOptimizer ? next->states.namesOf(StateKind::Moment) : onnx::Names()) {
    if (canStay(moment)) {
      staying.insert(moment);
    } else {
      carried[moment] = fromFirstRank([&](Rank& rank) { return rank.read(moment, 0); });
    }
  }

  if (!keepsRanks) replaceRanks(*next);
  if (!continuesOptimizer) position_.step = position_.skipped = 0;
  plan_ = next;
  isCurrent_ = true;
  changed_ = std::move(changed);
  hasNotedTraining_ = false;
  onEachRank([&](Rank& rank) {
    rank.dropExecutables();
    rank.dropStates([&](const std::string& name) { return !staying.contains(name); });
    rank.follow(next);
    for (const StoredTensor& tensor : module().tensors) {
      if (tensor.isState() && !staying.contains(tensor.name) && !carried.contains(tensor.name)) rank.load(tensor);
    }
    for (const auto& [name, value] : carried) rank.write(name, value);
  });
}

void Engine::onEachRank(const std::function<void(Rank&)>& work) {
  const int64_t first = firstRank().communicator().rank();
  team_->run([&](Communicator& own) { work(*ranks_[own.rank() - first]); });
}

Tensor Engine::read(const StoredTensor& tensor) {
  const std::string& state = originalOf(tensor, module().tensors).name;
  const Tensor value = fromFirstRank([&](Rank& rank) { return rank.read(state, /*receiver=*/0); });
  return rank() == 0 ? asStored(tensor, value.converted(onnx::computeType(value.dtype()))) : value;
}

void Engine::write(const StoredTensor& tensor, const Tensor& value) {
  const std::string& state = *changed_.insert(originalOf(tensor, module().tensors).name).first;
  const Tensor stored = asStored(tensor, value).converted(stateType(tensor).dtype);
  frozenWrites_ += tensor.role == StoredTensor::Role::Trained ? 0 : 1;
  onEachRank([&](Rank& rank) { rank.write(state, stored); });
}

void Engine::keepOnlyWeights() {
  onEachRank([&](Rank& rank) {
    rank.dropExecutables();
    rank.dropStates([&](const std::string& name) { return plan_->states.at(name).owner != name; });
  });
}

void Engine::noteTraining() {
  if (std::exchange(hasNotedTraining_, true)) return;
  for (const auto& [name, type] : plan_->states.ofKinds({StateKind::TrainedWeight, StateKind::Statistic}))
    changed_.insert(name);
}

onnx::Metadata Engine::metadataOf(const Module& module) const {
  onnx::Metadata changes =
      metadata_ && metadata_->first == module.key.at("--head") ? metadata_->second : onnx::Metadata();
  changes.insert(module.metadata.begin(), module.metadata.end());
  return changes;
}

}  // namespace onnxfit
