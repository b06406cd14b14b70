#include "onnxfit/model.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <utility>

#include "api/conversion.h"
#include "api/feeding.h"
#include "api/gradients.h"
#include "api/model_state.h"
#include "base/cores.h"
#include "base/error.h"
#include "comm/launch.h"
#include "onnx/writer.h"
#include "session/commands.h"
#include "session/decoder_inputs.h"
#include "session/footprint.h"

namespace onnxfit {
namespace {

/// Rejects what can be told to be wrong without data.
TrainOptions checked(const TrainOptions& options) {
  if (findLaunch() || Distribution(options, options).mesh.ranks() > 1) {
    reject(
        "a Model is one device in one process. For --replicas, a split model or a launcher, use the function `train`.");
  }
  static_cast<void>(Optimizer(options));
  static_cast<void>(RateSchedule(options, 0));
  return options;
}

/// Without the options that only a whole run can honour.
TrainOptions outsideFit(TrainOptions options) {
  options.eval_data = options.trace = "";
  options.profile = options.keep_best = false;
  options.eval_every = options.early_stopping = std::nullopt;
  return options;
}

onnx::Names withoutRepeats(const onnx::Names& names) {
  const std::set<std::string> distinct(names.begin(), names.end());
  return {distinct.begin(), distinct.end()};
}

Tensor joinBatches(const std::string& name, const std::vector<Tensor>& parts) {
  if (parts.size() == 1) return parts[0];
  int64_t rows = 0;
  for (const Tensor& part : parts) {
    if (part.rank() == 0 || parts[0].rank() == 0 || replaced(part.shape(), 0, 0) != replaced(parts[0].shape(), 0, 0)) {
      reject("\"{}\" has shape {} for one batch and {} for another, so they cannot be joined. Predict each by itself.",
             name, toString(parts[0].shape()), toString(part.shape()));
    }
    rows += part.shape()[0];
  }
  Tensor whole({parts[0].dtype(), replaced(parts[0].shape(), 0, rows)});
  std::byte* end = whole.data();
  for (const Tensor& part : parts) end = std::ranges::copy(part.bytes(), end).out;
  return whole;
}

/// Runs `action` when it goes out of scope.
template <class Action>
class OnExit {
 public:
  explicit OnExit(Action action) : action_(std::move(action)) {}
  OnExit(const OnExit&) = delete;
  OnExit& operator=(const OnExit&) = delete;
  ~OnExit() { action_(); }

 private:
  Action action_;
};

}  // namespace

class Model::Impl {
 public:
  Impl(const std::string& path, const TrainOptions& options, const Observer& observer)
      : options_(checked(options)), observer_(observer), state_(path, observer) {}

  /// Runs a method in its turn. The caller's callbacks may come back in here, but only to look.
  template <class Method, class... Args>
  static auto call(const std::unique_ptr<Impl>& impl, Method method, const Args&... args) {
    if (impl == nullptr) reject("this Model has been moved from");
    const std::lock_guard lock(impl->mutex_);
    impl->state_.requireSameFile();
    ++impl->depth_;
    const OnExit leave([&] { --impl->depth_; });
    return std::invoke(method, *impl, args...);
  }

  onnx::Names inputs() const {
    const InputRecords all = state_.source().graph.requiredInputs();
    onnx::Names names;
    for (const onnx::ValueRecord& input : all) {
      if (!isOptionalDecoderInput(input, all)) names.push_back(input.name);
    }
    return names;
  }

  TrainOptions options() const { return options_; }

  void setOptions(const TrainOptions& options) {
    requireOutermost("set its options");
    options_ = checked(options);
    readiness_ = Readiness::None;
    singleSteps_ = 0;
  }

  TrainResult fit(const Data& data, const std::optional<Data>& evalData) {
    requireOutermost("fit");
    DataStream stream(data, "the data");
    std::optional<DataStream> heldOut;
    if (evalData) heldOut.emplace(*evalData, "the held-out data");
    if (stream.hasBatches() && !options_.memory_limit.empty()) {
      reject("--memory-limit cannot plan for batches that come one by one. Use --accumulate and --recompute.");
    }
    TrainOptions options = options_;
    options.out.clear();
    RunSources sources{.data = stream.peek(), .shapesVary = stream.hasBatches()};
    options.data = sources.data.path;
    if (heldOut) options.eval_data = sources.heldOut.emplace(heldOut->peek()).path;

    std::optional<RunCheckpoints> checkpoints;
    RunPadding padding;
    const int threads = options.threads > 0 ? options.threads : usableCores();
    singleStepper_.reset();
    readiness_ = Readiness::None;
    state_.loadForTraining(options, std::move(sources), [&](TrainingSetup& setup) {
      checkRunFiles(setup);
      checkpoints.emplace(setup, observer_);
      fitInMemory(setup, observer_);
      // An earlier model's memory is about to come free, and there is no telling how much that is.
      if (state_.loaded() == nullptr && !stream.hasBatches()) requireRoomForRun(setup, checkpoints->start());
      if (!stream.hasBatches()) padding = RunPadding::find(setup, state_.communicator(), threads);
    });
    readiness_ = Readiness::ToEvaluate;
    singleSteps_ = 0;
    LoadedModel& model = *state_.loaded();
    checkpoints->continueAfter(state_.position());
    checkpoints->restore(model.session());

    Trainer trainer(model.session(), model.setup(), checkpoints->start(), padding);
    if (stream.hasBatches()) trainer.takeBatchesFrom(feedOf(stream, model, checkpoints->start()));
    if (heldOut && heldOut->hasBatches()) trainer.evaluateWith([&] { return model.evaluate(*heldOut); });
    const auto keepPosition = [&] {
      if (trainer.state().position != state_.position()) state_.advanceTo(trainer.state().position);
    };
    const OnExit keepLastPosition(keepPosition);
    Observer observer = observer_;
    observer.step = [&](const StepReport& report) {
      keepPosition();
      if (observer_.step) observer_.step(report);
    };
    const cpu::Limits limits = options.profile ? cpu::measureLimits(threads) : cpu::Limits();
    const RunEnd end = takeSteps(trainer, model.session(), model.setup(), *checkpoints, limits, observer);
    if (!end.failure.empty()) throw Error(end.failure);
    return end.result;
  }

  Evaluation evaluate(const Data& data) {
    DataStream stream(data, "the data");
    return readyFor(Readiness::ToEvaluate, &stream.peek()).evaluate(stream);
  }

  Arrays predict(const Data& data, const onnx::Names& names) {
    DataStream stream(data, "the data");
    LoadedModel& model = readyFor(Readiness::ToPredict, &stream.peek());
    for (const std::string& name : names) chooseOutput(model.model(), name);
    const onnx::Names tensors = withoutRepeats(names.empty() ? model.model().graph.outputNames() : names);
    std::map<std::string, std::vector<Tensor>> parts;
    stream.forEach([&](const ArrayFile& file) {
      for (const auto& [name, part] : computeTensors(model.session(), file, tensors, options_.batch_size, observer_)) {
        parts[name].push_back(part);
      }
    });
    NamedTensors results;
    for (const auto& [name, own] : parts) results[name] = joinBatches(name, own);
    return asArrays(results);
  }

  void save(const std::string& path) {
    if (path.empty()) reject("the path to save to is empty");
    LoadedModel& model = readyFor(Readiness::ToReadWeights, nullptr);
    if (model.lacksHead() && !options_.head.empty()) {
      reject("the head takes its shape from the first batch, so there is nothing to save yet");
    }
    onnx::checkOutputPath(model.model(), path);
    refuseOverwrite(options_.adapter_out, model.model().paths());
    refuseOverwrite(options_.adapter_out, {path});
    TrainOptions options = options_;
    options.out = path;
    writeTuned(state_.tuned(), model.tuning(), options, observer_);
  }

  StepReport step(const Arrays& arrays, std::optional<double> lr) {
    requireOutermost("take a step");
    if (lr && !(*lr >= 0 && std::isfinite(*lr))) reject("--lr must be finite and not negative");
    const ArrayFile file = asArrayFile("the batch", arrays);
    LoadedModel& model = readyFor(Readiness::ToStep, &file);
    FedBatch batch{model.load(file), lr ? *lr : rateOfSingleStep(options_, singleSteps_ + 1)};
    if (!singleStepper_) {
      singleStepper_.emplace(model.session(), model.setup(), RunState{state_.position(), options_.seed}, RunPadding());
    }
    singleStepper_->takeBatchesFrom({[&](const RunPosition&) { return std::move(batch); }});
    // A step that fails may leave half of its micro-batches added up, which loading the model again forgets.
    readiness_ = Readiness::ToEvaluate;
    const StepReport report = singleStepper_->step();
    readiness_ = Readiness::ToStep;
    state_.advanceTo(singleStepper_->state().position);
    ++singleSteps_;
    return report;
  }

  Arrays gradients(const Arrays& arrays, const onnx::Names& names) {
    const ArrayFile file = asArrayFile("the batch", arrays);
    LoadedModel& model = readyFor(Readiness::ToEvaluate, &file);
    const std::set<std::string> chosen = names.empty() ? model.trainedNames() : std::set(names.begin(), names.end());
    const RandomStream random = RandomStream(options_.seed).fork(kRandomSteps).fork(state_.position().step + 1);
    return asArrays(
        measureGradients(model.session(), model.setup(), model.load(file), {chosen.begin(), chosen.end()}, random));
  }

  Arrays weights(const onnx::Names& names) {
    readyFor(Readiness::ToReadWeights, nullptr);
    return asArrays(state_.weights(names));
  }

  void setWeights(const Arrays& weights) {
    readyFor(Readiness::ToReadWeights, nullptr);
    state_.setWeights(asArrayFile("the weights", weights));
  }

 private:
  /// What the loaded model is good for, under the current options. Each includes those before it.
  enum class Readiness { None, ToReadWeights, ToPredict, ToEvaluate, ToStep };

  void requireOutermost(std::string_view what) const {
    if (depth_ > 1) reject("a model cannot {} from inside another of its calls", what);
  }

  /// Loads the model anew if it is not good for this yet. `sample` shows the shapes, and the labels if there are any.
  LoadedModel& readyFor(Readiness wanted, const ArrayFile* sample) {
    // Only labels can make another model that trains, and the optimizer's state needs one.
    const bool trains = state_.loaded() != nullptr && state_.loaded()->trains();
    if (readiness_ >= wanted || (trains && wanted <= Readiness::ToPredict)) return *state_.loaded();
    if (state_.loaded() != nullptr && wanted == Readiness::ToReadWeights) return *state_.loaded();
    if (depth_ > 1) reject("a model cannot be used from inside another of its calls before it is set up");
    singleStepper_.reset();
    if (wanted <= Readiness::ToPredict) {
      state_.loadForPredicting(options_, sample);
      readiness_ = options_.head.empty() ? Readiness::ToPredict : wanted;
    } else {
      state_.loadForTraining(outsideFit(options_), {.data = *sample, .shapesVary = true});
      readiness_ = Readiness::ToStep;
    }
    return *state_.loaded();
  }

  TrainOptions options_;
  Observer observer_;
  ModelState state_;
  Readiness readiness_ = Readiness::None;
  std::optional<Trainer> singleStepper_;
  int64_t singleSteps_ = 0;  // Since the last fit or change of options: their place in the schedule.
  std::recursive_mutex mutex_;
  int depth_ = 0;  // Of calls within calls.
};

Model::Model(const std::string& path, const TrainOptions& options, const Observer& observer)
    : impl_(std::make_unique<Impl>(path, options, observer)) {}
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

StepReport Model::step(const Arrays& batch, std::optional<double> lr) {
  return Impl::call(impl_, &Impl::step, batch, lr);
}

Arrays Model::gradients(const Arrays& batch, const std::vector<std::string>& tensors) {
  return Impl::call(impl_, &Impl::gradients, batch, tensors);
}

Arrays Model::weights(const std::vector<std::string>& tensors) { return Impl::call(impl_, &Impl::weights, tensors); }
void Model::setWeights(const Arrays& weights) { Impl::call(impl_, &Impl::setWeights, weights); }

}  // namespace onnxfit
