#include "session/trainer.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "base/error.h"
#include "session/feeds.h"
#include "train/padding_rows.h"

namespace onnxfit {
namespace {

int64_t countSteps(const TrainOptions& options, int64_t stepsPerEpoch) {
  constexpr int64_t kMostEpochs = 1 << 30;
  if (options.steps.value_or(0) < 0) reject("--steps must not be negative");
  const int64_t epochs = options.epochs.value_or(1);
  if (epochs < 0 || epochs > kMostEpochs) reject("--epochs must be from 0 to {}", kMostEpochs);
  return options.steps.value_or(epochs * stepsPerEpoch);
}

onnx::BatchNormMode batchNormMode(const std::string& name) {
  if (name == "exported") return onnx::BatchNormMode::AsExported;
  if (name == "frozen") return onnx::BatchNormMode::Frozen;
  if (name == "update") return onnx::BatchNormMode::Updated;
  reject("--batch-norm must be exported, frozen or update, not \"{}\"", name);
}

std::vector<TrainedWeight> trainedWeights(const StoredTensors& tensors, const TrainOptions& options) {
  const std::vector<std::string>& noDecay = options.no_decay;
  for (const std::string& glob : noDecay) requireMatch(tensors, "--no-decay", glob);
  std::map<std::string, Ints> paddingRows = findPaddingRows(tensors, options.padding_row);
  std::vector<TrainedWeight> weights;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.role != StoredTensor::Role::Trained || !tensor.isState()) continue;
    const bool decays = std::ranges::none_of(noDecay, [&](const std::string& glob) { return tensor.matches(glob); });
    const TensorType type{onnx::computeType(tensor.value.dtype()), tensor.value.shape()};
    weights.push_back({tensor.name, type, decays, paddingRows[tensor.name]});
  }
  return weights;
}

}  // namespace

Trainer::Trainer(Session& session, const Task& task, Dataset& data, const Optimizer& optimizer,
                 const TrainOptions& options)
    : session_(session),
      task_(task),
      data_(data),
      optimizer_(optimizer),
      options_(options),
      stepsPerEpoch_(ceilDiv(data.size(), std::min(options.batch_size, data.size()))),
      totalSteps_(countSteps(options, stepsPerEpoch_)),
      schedule_(options, totalSteps_) {
  if (options.accumulate < 1 || options.accumulate > options.batch_size) {
    reject("--accumulate must be from 1 to the --batch-size, {}", options.batch_size);
  }
  const onnx::ImportSettings settings{.mode = onnx::Mode::Training, .batchNorm = batchNormMode(options.batch_norm)};
  const std::vector<TrainedWeight> weights = trainedWeights(session.tensors(), options);
  for (const StepPhase phase : {StepPhase::Whole, StepPhase::Accumulate, StepPhase::Finish}) {
    Recipe& recipe = recipes_[static_cast<size_t>(phase)];
    recipe = task.recipe(fmt::format("train {}", static_cast<int>(phase)), settings);
    recipe.addBackward = [=, &optimizer](Graph& graph) { appendTrainingStep(graph, phase, weights, optimizer); };
  }
}

Ints Trainer::cuts(int64_t examples) const {
  const std::optional<int64_t> fixed = task_.fixedBatch();
  const int64_t parts = fixed ? ceilDiv(examples, *fixed) : std::min(options_.accumulate, examples);
  Ints cuts;
  for (int64_t part = 0; part < parts; ++part) cuts.push_back(fixed ? part * *fixed : ceilDiv(examples * part, parts));
  cuts.push_back(examples);
  return cuts;
}

std::span<const int64_t> Trainer::examplesOf(int64_t step) {
  const int64_t epoch = (step - 1) / stepsPerEpoch_;
  if (epoch != orderedEpoch_) {
    order_ = options_.no_shuffle ? range(0, data_.size()) : shuffledOrder(data_.size(), options_.seed, epoch);
    orderedEpoch_ = epoch;
  }
  const int64_t first = (step - 1) % stepsPerEpoch_ * options_.batch_size;
  return std::span(order_).subspan(first, std::min(options_.batch_size, data_.size() - first));
}

StepReport Trainer::step(int64_t step) {
  const auto start = std::chrono::steady_clock::now();
  const std::span<const int64_t> examples = examplesOf(step);
  const RandomStream random = RandomStream(options_.seed).fork(kRandomSteps).fork(step);
  const double rate = schedule_.rate(step);
  const Ints bounds = cuts(std::ssize(examples));
  // The first step also pays for touching all its memory, which would blur a profile.
  const bool timed = options_.profile && (step > 1 || totalSteps_ == 1);
  Totals totals;
  for (size_t part = 0; part + 1 < bounds.size(); ++part) {
    const StepPhase phase = bounds.size() == 2          ? StepPhase::Whole
                            : part + 2 == bounds.size() ? StepPhase::Finish
                                                        : StepPhase::Accumulate;
    NamedTensors extra = optimizer_.stepInputs(rate, step);
    extra.merge(randomKey(random, bounds[part]));
    task_.addBatch(session_, recipes_[static_cast<size_t>(phase)], data_,
                   examples.subspan(bounds[part], bounds[part + 1] - bounds[part]), extra, totals, timed);
  }
  if (!std::isfinite(totals.lossSum)) {
    reject("step {}: the loss is not finite ({}), so nothing was written. {}Check {} for infinities and NaN.", step,
           std::isnan(totals.lossSum) ? "NaN" : "infinite", step > 1 ? "Try a lower --lr, or --clip-norm. " : "",
           data_.path());
  }
  return {.step = step,
          .total_steps = totalSteps_,
          .epoch = orderedEpoch_ + 1,
          .examples = std::ssize(examples),
          .loss = totals.loss(),
          .lr = rate,
          .seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(),
          .gradient_norm = totals.gradientNorm};
}

}  // namespace onnxfit
