#include "api/loaded_model.h"

#include <algorithm>

#include "base/error.h"
#include "session/precision.h"

namespace onnxfit {
namespace {

void writeState(Session& session, const std::string& name, const Tensor& value) {
  session.write(name, value.type(), [&](Chunk chunk) { return chunkOf(value, chunk); });
}

/// The optimizer's States, with their types.
std::map<std::string, TensorType> momentsOf(const TrainingSetup& setup) {
  std::map<std::string, TensorType> moments;
  for (const StoredTensor& tensor : setup.tensors()) {
    if (tensor.role != StoredTensor::Role::Trained || !tensor.isState()) continue;
    for (const std::string& name : setup.optimizer().stateNames(tensor.name)) moments[name] = stateType(tensor);
  }
  return moments;
}

}  // namespace

LoadedModel::LoadedModel(const onnx::Model& source, TrainOptions options, const ArrayFile* sample,
                         const Observer& observer)
    : options_(std::move(options)), model_(source), lacksHead_(options_.head.empty() || sample == nullptr) {
  options_.precision = withUsablePrecision(options_, observer).precision;
  if (!options_.adapter.empty()) adaptation_.emplace(applyAdapter(model_, options_.adapter));
  if (!lacksHead_) {
    // Without labels to say otherwise, each example is taken to have one.
    ArrayFile labelled = *sample;
    labelled.arrays.try_emplace(options_.labels.empty() ? "labels" : options_.labels, TensorType{DType::I64, {1}});
    attachHead(model_, options_, labelled, /*replicas=*/1, observer);
  }
  tensors_ = frozenWeights(model_, model_.graph.outputNames());
}

LoadedModel::LoadedModel(const TrainOptions& options, const RunSources& sources, const Observer& observer)
    : options_(options), setup_(std::make_unique<TrainingSetup>(options, observer, &sources)) {
  setup_->chooseLayouts();
}

Tuning LoadedModel::tuning() const {
  return trains() ? Tuning{tensors(), setup_->adaptation(), setup_->metadata()} : Tuning{tensors_, adaptation_};
}

const StoredTensor* LoadedModel::findWeight(const std::string& name) const {
  const auto found = std::ranges::find(tensors(), name, &StoredTensor::name);
  return found == tensors().end() || found->role == StoredTensor::Role::Constant ? nullptr : &*found;
}

std::set<std::string> LoadedModel::trainedNames() const {
  std::set<std::string> names;
  for (const StoredTensor& tensor : tensors()) {
    if (tensor.role == StoredTensor::Role::Trained && tensor.isState()) names.insert(tensor.name);
  }
  return names;
}

void LoadedModel::start(Communicator& communicator) {
  const int threads = options_.threads;
  session_.emplace(
      trains() ? setup_->compiler(0, threads) : Compiler(model_, tensors_, options_, threads, Distribution(options_)),
      communicator);
}

Tensor LoadedModel::read(const StoredTensor& tensor) {
  const StoredTensor& original = originalOf(tensor, tensors());
  const Tensor value = session_->read(original.name, stateType(original));
  return tensor.isTransposedCopy ? value.transposed({1, 0}) : value;
}

void LoadedModel::write(const StoredTensor& tensor, const Tensor& value) {
  writeState(*session_, originalOf(tensor, tensors()).name, tensor.isTransposedCopy ? value.transposed({1, 0}) : value);
}

bool LoadedModel::continueOptimizer(LoadedModel& earlier) {
  if (!trains() || !earlier.trains() || options_.optimizer != earlier.options_.optimizer) return false;
  const std::map<std::string, TensorType> moments = momentsOf(*setup_);
  if (trainedNames() != earlier.trainedNames() || moments != momentsOf(*earlier.setup_)) return false;
  for (const auto& [name, type] : moments) writeState(*session_, name, earlier.session_->read(name, type));
  return true;
}

Totals LoadedModel::addUp(const Dataset& data, const Padding& padding) {
  return setup_->task().addUp(*session_, setup_->batcher(0), data, padding, setup_->options().accumulate);
}

Evaluation LoadedModel::evaluate(DataStream& data) {
  const Task& task = setup_->task();
  const std::string name = data.hasBatches() ? "the batches" : data.peek().path;
  Totals totals;
  int64_t examples = 0;
  data.forEach([&](const ArrayFile& file) {
    const Dataset part = load(file);
    const Padding padding = data.hasBatches() ? Padding() : task.findPadding(part);
    totals.add(addUp(part, task.confirmPadding(*session_, padding, part, {onnx::Mode::Inference})));
    examples += part.size();
  });
  return totals.evaluation(name, examples);
}

}  // namespace onnxfit
