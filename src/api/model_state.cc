#include "api/model_state.h"

#include <sys/stat.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "comm/in_process.h"
#include "model/separate.h"
#include "onnx/reader.h"
#include "session/commands.h"
#include "session/feeds.h"

namespace onnxfit {
namespace {

/// Which file a path leads to, and then its size and time. Empty if there is none.
Ints stampOf(const std::filesystem::path& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) return {};
  return {static_cast<int64_t>(status.st_ino), status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

/// A model is made again and again, but says each thing once.
Observer withoutRepeats(Observer observer) {
  if (!observer.notice) return observer;
  observer.notice = [notice = observer.notice,
                     said = std::make_shared<std::set<std::string>>()](const std::string& message) {
    // What is said of one batch holds for the others too.
    const size_t batch = message.find(", batch ");
    const size_t topic = batch == std::string::npos ? 0 : std::min(message.find(':', batch), message.size());
    if (said->insert(message.substr(topic)).second) notice(message);
  };
  return observer;
}

}  // namespace

ModelState::ModelState(const std::string& path, const Observer& observer)
    : source_(onnx::readModel(path)),
      observer_(withoutRepeats(observer)),
      communicator_(std::move(connectInProcess(1)[0])) {
  separateMergedParameters(source_);
  for (const std::string& file : source_.paths()) stamps_[std::filesystem::absolute(file)] = stampOf(file);
}

void ModelState::requireSameFile() const {
  for (const auto& [path, before] : stamps_) {
    const Ints now = stampOf(path);
    if (now.empty() || before.empty() || now[0] != before[0] || now == before) continue;
    reject("{} has been overwritten since this model was read from it. Read it again.", path.string());
  }
}

void ModelState::loadForPredicting(const TrainOptions& options, const ArrayFile* sample) {
  moveTo(loadKeepingChanges([&] { return std::make_unique<LoadedModel>(source_, options, sample, observer_); }));
}

void ModelState::loadForTraining(const TrainOptions& options, RunSources sources,
                                 const std::function<void(TrainingSetup&)>& prepare) {
  std::unique_ptr<LoadedModel> next = loadKeepingChanges([&] {
    sources.model = source_;
    return std::make_unique<LoadedModel>(options, sources, observer_);
  });
  if (prepare) prepare(next->setup());
  moveTo(std::move(next));
}

std::vector<const StoredTensor*> ModelState::changedTensors() const {
  std::vector<const StoredTensor*> tensors;
  if (changed_.empty()) return tensors;
  for (const StoredTensor& tensor : loaded_->tensors()) {
    const bool isChanged = changed_.contains(originalOf(tensor, loaded_->tensors()).name);
    if (isChanged && tensor.role != StoredTensor::Role::Constant) tensors.push_back(&tensor);
  }
  return tensors;
}

// A changed weight that the next model does not take for one, since its loss does not need it, goes into the source.
std::unique_ptr<LoadedModel> ModelState::loadKeepingChanges(const Loader& load) {
  std::unique_ptr<LoadedModel> next = load();
  bool isSourceEdited = false;
  for (const StoredTensor* tensor : changedTensors()) {
    const StoredTensor* successor = next->findWeight(tensor->name);
    if (successor != nullptr && stateType(*successor) == stateType(*tensor)) continue;
    onnx::TensorRecord* record = source_.graph.storedTensor(tensor->name);
    if (record == nullptr || record->value.shape() != tensor->value.shape()) {
      reject("these options would lose what \"{}\" has learned. Save the model, and make a new one from that file.",
             tensor->name);
    }
    record->value = loaded_->read(*tensor).converted(record->value.dtype());
    record->edited = isSourceEdited = true;
  }
  return isSourceEdited ? load() : std::move(next);
}

void ModelState::moveTo(std::unique_ptr<LoadedModel> next) {
  next->start(communicator_);
  std::set<std::string> changed;
  for (const StoredTensor* tensor : changedTensors()) {
    const StoredTensor* successor = next->findWeight(tensor->name);
    if (successor == nullptr || stateType(*successor) != stateType(*tensor)) continue;
    const bool isNew = changed.insert(originalOf(*successor, next->tensors()).name).second;
    if (isNew) next->write(*successor, loaded_->read(*tensor));
  }
  if (position_.step > 0 && !next->continueOptimizer(*loaded_)) position_.step = position_.skipped = 0;
  changed_ = std::move(changed);
  hasNotedTraining_ = false;
  loaded_ = std::move(next);
}

void ModelState::advanceTo(const RunPosition& position) {
  // The next call has data of its own, so it starts an epoch.
  position_ = {position.step, position.epoch + (position.example > 0 ? 1 : 0), 0, position.skipped};
  if (position.step == 0 || std::exchange(hasNotedTraining_, true)) return;
  for (const StoredTensor& tensor : loaded_->tensors()) {
    if (tensor.isState() && tensor.role != StoredTensor::Role::Frozen) changed_.insert(tensor.name);
  }
}

const StoredTensor& ModelState::weightNamed(const std::string& name) const {
  if (const StoredTensor* tensor = loaded_->findWeight(name)) return *tensor;
  reject("the model has no weight \"{}\". `weights` lists them all.{}", name,
         loaded_->trains() ? "" : " Those that the options add come with the first call that is given labels.");
}

NamedTensors ModelState::weights(const onnx::Names& names) {
  NamedTensors weights;
  for (const std::string& name : names) weights[name] = loaded_->read(weightNamed(name));
  if (!names.empty()) return weights;
  for (const StoredTensor& tensor : loaded_->tensors()) {
    if (tensor.isState()) weights[tensor.name] = loaded_->read(tensor);
  }
  return weights;
}

void ModelState::setWeights(const ArrayFile& weights) {
  for (const std::string& name : keysOf(weights.unreadable)) weights.get(name, "the weight of that name");
  std::vector<std::pair<const StoredTensor*, Tensor>> checked;
  for (const auto& entry : weights.arrays) {
    const StoredTensor& tensor = weightNamed(entry.first);
    const Tensor& value = entry.second;
    within(describeArray(weights.path, tensor.name), [&] {
      if (value.shape() != tensor.value.shape()) {
        reject("its shape is {}, but the model's is {}", toString(value.shape()), toString(tensor.value.shape()));
      }
      checked.emplace_back(&tensor, convertLosslessly(value, stateType(tensor).dtype));
    });
  }
  for (const auto& [tensor, value] : checked) {
    loaded_->write(*tensor, value);
    changed_.insert(originalOf(*tensor, loaded_->tensors()).name);
  }
}

onnx::Model ModelState::tuned() {
  onnx::Model model = loaded_->model();
  collectWeights(loaded_->session(), model, changed_);
  return model;
}

}  // namespace onnxfit
