#include "onnxfit/model.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <utility>

#include "api/conversion.h"
#include "api/file_stamps.h"
#include "base/error.h"
#include "checkpoint/peft.h"
#include "engine/delivery.h"
#include "engine/evaluation.h"
#include "engine/fit.h"
#include "engine/gradients.h"
#include "engine/prediction.h"
#include "engine/tuned_model.h"
#include "model/separate.h"
#include "onnx/reader.h"
#include "onnx/writer.h"
#include "train/schedule.h"

namespace onnxfit {
namespace {

/// A model checks every batch, but says each thing once.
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

/// Merged parameters are separated at once, so that a weight has the same name before training and after.
onnx::Model separated(onnx::Model model) {
  if (findLaunch()) reject("a Model lives in one process. Under a launcher, use the function `train`.");
  separateMergedParameters(model);
  return model;
}

/// The paths are arguments of the calls.
TrainOptions withoutPaths(TrainOptions options) {
  options.model = options.data = options.eval_data = options.out = "";
  return options;
}

Tensor joinBatches(const std::string& name, const std::vector<Tensor>& parts) {
  if (parts.size() == 1) return parts[0];
  for (const Tensor& part : parts) {
    if (part.rank() > 0 && parts[0].rank() > 0 && replaced(part.shape(), 0, 0) == replaced(parts[0].shape(), 0, 0))
      continue;
    reject("\"{}\" has shape {} for one batch and {} for another, so they cannot be joined. Predict each by itself.",
           name, toString(parts[0].shape()), toString(part.shape()));
  }
  return joinRows(parts);
}

}  // namespace

class Model::Impl {
 public:
  Impl(onnx::Model source, const TrainOptions& options, const Observer& observer)
      : options_(options),
        engine_(withoutPaths(options), withoutRepeats(observer), separated(std::move(source))),
        stamps_(engine_.source().paths()) {}

  /// Runs a method in its turn. The caller's callbacks may come back in here, but only to look.
  template <class Method, class... Args>
  static auto call(const std::unique_ptr<Impl>& impl, Method method, const Args&... args) {
    if (impl == nullptr) reject("this Model has been moved from");
    const std::lock_guard lock(impl->mutex_);
    impl->stamps_.requireUnchanged();
    const auto leave = [](int* depth) { --*depth; };
    const std::unique_ptr<int, decltype(leave)> scope(&++impl->depth_, leave);
    return std::invoke(method, *impl, args...);
  }

  onnx::Names inputs() const {
    const InputRecords all = engine_.source().graph.requiredInputs();
    const InputRoles roles = findRoles(engine_.source());
    onnx::Names names;
    for (const onnx::ValueRecord& input : all) {
      if (!roles.at(input.name).isOptional) names.push_back(input.name);
    }
    return names;
  }

  TrainOptions options() const { return options_; }

  void setOptions(const TrainOptions& options) {
    requireOutermost("set its options");
    engine_.setOptions(withoutPaths(options));
    options_ = options;
    singleSteps_ = 0;
  }

  TrainResult fit(const Data& data, const std::optional<Data>& evalData) {
    requireOutermost("fit");
    Run run(engine_, asSource("the data", data),
            evalData ? asSource("the held-out data", *evalData) : heldOutOf(options_));
    checkRunFiles(run);
    singleSteps_ = 0;
    const RunEnd end = onnxfit::fit(run);
    throwIfFailed(end, engine_.observer());
    return end.result;
  }

  Evaluation evaluate(const Data& given) {
    Loader data(asSource("the data", given));
    prepareLoss(data);
    Evaluation result;
    engine_.keepRunning([&] { result = onnxfit::evaluate(engine_, data); });
    return result;
  }

  Arrays predict(const Data& given, const onnx::Names& names) {
    Loader data(asSource("the data", given));
    preparePrediction(data.peek());
    const onnx::Model& model = engine_.module().model;
    Provenance::of(model, engine_.metadataOf(engine_.module()))
        .checkForPrediction(Provenance::of(data.peek(), options_), engine_.observer());
    for (const std::string& name : names) chooseOutput(model, name);
    std::map<std::string, std::vector<Tensor>> parts;
    data.forEachFile([&](const ArrayFile& file) {
      for (const auto& [name, part] :
           onnxfit::predict(engine_, file, names.empty() ? model.graph.outputNames() : names))
        parts[name].push_back(part);
    });
    NamedTensors results;
    for (const auto& [name, own] : parts) results[name] = joinBatches(name, own);
    return asArrays(results);
  }

  void save(const std::string& path) {
    if (path.empty()) reject("the path to save to is empty");
    const Module& module = loadedWithHead();
    onnx::checkOutputPath(module.model, path);
    refuseOverwrite(adapterFileOf(options_.adapter_out), module.model.paths());
    refuseOverwrite(options_.adapter_out, {path});
    TrainOptions paths = options_;
    paths.out = path;
    engine_.keepRunning([&] { TunedModel(engine_).write(paths); });
  }

  std::vector<std::byte> saveToMemory() {
    loadedWithHead();
    std::vector<std::byte> file;
    engine_.keepRunning([&] { file = TunedModel(engine_).serialise(); });
    return file;
  }

  StepReport step(const Arrays& arrays, std::optional<double> lr) {
    requireOutermost("take a step");
    if (lr && !(*lr >= 0 && std::isfinite(*lr))) reject("--lr must be finite and not negative");
    Loader data(asArrayFile("the batch", arrays));
    prepareLoss(data, /*takesAnyShape=*/true);
    const double rate = lr ? *lr : scheduledRate(singleSteps_ + 1);
    StepReport report;
    engine_.keepRunning([&] { report = takeStep(engine_, {data.all(), engine_.position(), rate, options_.seed}); });
    RunPosition position = engine_.position();
    position.step = report.step;
    position.skipped += report.skipped ? 1 : 0;
    // A row of single steps counts as one epoch, so that the next fit shuffles anew.
    if (singleSteps_++ == 0)
      ++position.epoch;
    else
      --report.epoch;
    engine_.advanceTo(position);
    return report;
  }

  Arrays gradients(const Arrays& arrays, const onnx::Names& names) {
    Loader data(asArrayFile("the batch", arrays));
    prepareLoss(data);
    const std::set<std::string> distinct(names.begin(), names.end());
    return asArrays(measureGradients(engine_, data,
                                     names.empty() ? engine_.plan().states.namesOf(StateKind::TrainedWeight)
                                                   : onnx::Names(distinct.begin(), distinct.end())));
  }

  Arrays weights(const onnx::Names& names) {
    const Module& module = loaded();
    NamedTensors weights;
    for (const std::string& name : names) weights[name] = engine_.read(weightNamed(name));
    for (const StoredTensor& tensor : module.tensors) {
      if (names.empty() && tensor.isState() && !tensor.isOfTeacher) weights[tensor.name] = engine_.read(tensor);
    }
    return asArrays(weights);
  }

  void setWeights(const Arrays& arrays) {
    loaded();
    const ArrayFile weights = asArrayFile("the weights", arrays);
    for (const std::string& name : keysOf(weights.unreadable)) weights.get(name, "the weight of that name");
    std::vector<std::pair<const StoredTensor*, Tensor>> checked;
    for (const auto& entry : weights.arrays) {
      const StoredTensor& tensor = weightNamed(entry.first);
      const Tensor& value = entry.second;
      within(describeArray(weights.path, tensor.name), [&] {
        const TensorType type = stateType(tensor);
        if (value.shape() != type.shape) {
          reject("its shape is {}, but the model's is {}", toString(value.shape()), toString(type.shape));
        }
        checked.emplace_back(&tensor, convertLosslessly(value, onnx::computeType(type.dtype)));
      });
    }
    for (const auto& [tensor, value] : checked) engine_.write(*tensor, value);
  }

 private:
  void requireOutermost(std::string_view what) const {
    if (depth_ > 1) reject("a model cannot {} from inside another of its calls", what);
  }

  bool trains() const { return engine_.hasPlan() && engine_.module().use == Use::Train; }

  void loadForPredicting(const ArrayFile* sample) {
    requireOutermost("be set up");
    engine_.adopt({engine_.moduleFor(Use::Predict, sample), engine_.options()});
  }

  const Module& loaded() {
    if (!engine_.hasPlan()) loadForPredicting(nullptr);
    return engine_.module();
  }

  const Module& loadedWithHead() {
    const Module& module = loaded();
    if (!options_.head.empty() && !module.hasHead && module.use == Use::Predict) {
      reject("the head takes its shape from the first batch, so there is nothing to save yet");
    }
    return module;
  }

  /// Only labels can make another module that trains, so one that does stays.
  void preparePrediction(const ArrayFile& sample) {
    engine_.encodeFor(sample);
    if (trains() || (engine_.isCurrent() && (options_.head.empty() || engine_.module().hasHead))) return;
    loadForPredicting(&sample);
  }

  /// Checks the data, and makes sure of a plan that trains under the present options.
  void prepareLoss(Loader& data, bool takesAnyShape = false) {
    engine_.encodeFor(data.peek());
    const bool hasPlan = trains() && engine_.isCurrent() && (!takesAnyShape || engine_.plan().shapesVary);
    if (!hasPlan) requireOutermost("be set up");
    const auto module = hasPlan ? engine_.plan().module : engine_.moduleFor(Use::Train, &data.peek());
    checkForEvaluation(engine_, module, data);
    if (hasPlan) return;
    engine_.adopt(planTraining(module, engine_.options(), *data.data(), /*shapesVary=*/true, engine_.planToInherit(),
                               engine_.observer()));
  }

  double scheduledRate(int64_t step) const {
    if (options_.schedule != "constant" && step > options_.steps.value_or(0)) {
      reject("--schedule {} needs --steps, the number of steps in all, to be at least {}", options_.schedule, step);
    }
    return RateSchedule(options_, options_.steps.value_or(kUnknownSteps)).rate(step);
  }

  const StoredTensor& weightNamed(const std::string& name) const {
    if (const StoredTensor* tensor = engine_.module().findWeight(name)) return *tensor;
    reject("the model has no weight \"{}\". `weights` lists them all.{}", name,
           trains() ? "" : " Those that the options add come with the first call that is given labels.");
  }

  TrainOptions options_;
  Engine engine_;
  FileStamps stamps_;
  int64_t singleSteps_ = 0;  // Since the last fit or change of options: their place in the schedule.
  std::recursive_mutex mutex_;
  int depth_ = 0;  // Of calls within calls.
};

Model::Model(const std::string& path, const TrainOptions& options, const Observer& observer)
    : impl_(std::make_unique<Impl>(onnx::readModel(path), options, observer)) {}
Model::Model(std::span<const std::byte> file, const TrainOptions& options, const Observer& observer)
    : impl_(std::make_unique<Impl>(onnx::readModel(file), options, observer)) {}
Model::Model(Model&& other) noexcept = default;
Model& Model::operator=(Model&& other) noexcept = default;
Model::~Model() = default;

std::vector<std::string> Model::inputs() const { return Impl::call(impl_, &Impl::inputs); }
TrainOptions Model::options() const { return Impl::call(impl_, &Impl::options); }
void Model::setOptions(const TrainOptions& options) { Impl::call(impl_, &Impl::setOptions, options); }

TrainResult Model::fit(const Data& data, const std::optional<Data>& eval_data) {
  return Impl::call(impl_, &Impl::fit, data, eval_data);
}

Evaluation Model::evaluate(const Data& data) { return Impl::call(impl_, &Impl::evaluate, data); }

Arrays Model::predict(const Data& data, const std::vector<std::string>& tensors) {
  return Impl::call(impl_, &Impl::predict, data, tensors);
}

void Model::save(const std::string& path) { Impl::call(impl_, &Impl::save, path); }

std::vector<std::byte> Model::saveToMemory() { return Impl::call(impl_, &Impl::saveToMemory); }

StepReport Model::step(const Arrays& batch, std::optional<double> lr) {
  return Impl::call(impl_, &Impl::step, batch, lr);
}

Arrays Model::gradients(const Arrays& batch, const std::vector<std::string>& tensors) {
  return Impl::call(impl_, &Impl::gradients, batch, tensors);
}

Arrays Model::weights(const std::vector<std::string>& tensors) { return Impl::call(impl_, &Impl::weights, tensors); }
void Model::setWeights(const Arrays& weights) { Impl::call(impl_, &Impl::setWeights, weights); }

}  // namespace onnxfit
