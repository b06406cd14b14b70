#include "session/trainer.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "session/diagnosis.h"
#include "session/padding_probe.h"

namespace onnxfit {

// A resumed run may have another batch size, so the epochs' steps are counted from where it stands.
int64_t countSteps(const TrainingSetup& setup, const RunPosition& start) {
  constexpr int64_t kMostEpochs = 1 << 30;
  const TrainOptions& options = setup.options();
  if (options.steps.value_or(0) < 0) reject("--steps must not be negative");
  const int64_t epochs = options.epochs.value_or(1);
  if (epochs < 0 || epochs > kMostEpochs) reject("--epochs must be from 0 to {}", kMostEpochs);
  if (options.steps || epochs <= start.epoch) return options.steps.value_or(start.step);
  const auto stepsFor = [&](int64_t examples) { return ceilDiv(examples, setup.fullBatchSize()); };
  const int64_t examples = setup.data().size();
  return start.step + stepsFor(examples - start.example) + (epochs - start.epoch - 1) * stepsFor(examples);
}

RunPadding RunPadding::find(const TrainingSetup& setup, Communicator& communicator, int threads) {
  const Task& task = setup.task();
  RunPadding padding;
  // A sparse update moves the rows that are looked up, even if only the padding looks them up.
  if (!setup.options().sparse_updates) padding.ofData = task.findPadding(setup.data());
  if (setup.heldOut()) padding.ofHeldOut = task.findPadding(*setup.heldOut());
  if (padding.ofData.isEmpty() && padding.ofHeldOut.isEmpty()) return {};

  Session session(setup.compiler(communicator.rank(), threads), communicator);
  disturbWeights(session);
  padding.ofData = task.confirmPadding(session, padding.ofData, setup.data(), setup.importSettings());
  if (setup.heldOut()) {
    padding.ofHeldOut = task.confirmPadding(session, padding.ofHeldOut, *setup.heldOut(), {onnx::Mode::Inference});
  }
  return padding;
}

Trainer::Trainer(Session& session, const TrainingSetup& setup, const RunState& start, RunPadding padding)
    : session_(session),
      setup_(setup),
      batcher_(setup.batcher(session.communicator().rank())),
      data_(setup.data().share()),
      padding_(std::move(padding)),
      state_(start),
      firstStep_(start.position.step + 1),
      totalSteps_(start.origin.step +
                  std::min(countSteps(setup, start.sinceOrigin()), kUnknownSteps - start.origin.step)),
      schedule_(setup.options(), totalSteps_ - start.origin.step),
      faultRecords_(faultRecordsOf(setup.weights())) {
  for (const StoredTensor& tensor : setup.tensors()) {
    if (tensor.role == StoredTensor::Role::Statistic) statistics_.push_back(tensor.name);
  }
  if (!setup.options().trace.empty() && session.communicator().rank() == 0) trace_.emplace();
}

std::span<const int64_t> Trainer::takeExamples() {
  RunPosition& position = state_.position;
  if (position.example == 0 || !order_) {
    order_ = state_.shuffles ? ExampleOrder(data_.size(), state_.seed, position.epoch) : ExampleOrder(data_.size());
  }
  examples_ = order_->slice(position.example, setup_.fullBatchSize());
  position.example = (position.example + std::ssize(examples_)) % data_.size();
  if (position.example == 0) ++position.epoch;
  if (position.example > 0 && data_.wantsPrefetch()) prefetch(order_->slice(position.example, setup_.fullBatchSize()));
  return examples_;
}

void Trainer::prefetch(std::span<const int64_t> examples) const {
  const Ints bounds = batcher_.microBatchBounds(std::ssize(examples), setup_.options().accumulate);
  for (size_t i = 0; i + 1 < bounds.size(); ++i) {
    const Split shares = Split::balanced(bounds[i + 1] - bounds[i], batcher_.replicas);
    data_.prefetch(examples.subspan(bounds[i] + shares.bounds[batcher_.replica], shares.unitsOf(batcher_.replica)));
  }
}

void Trainer::sendNextBatchAhead() {
  Backend& backend = session_.compiler().backend();
  if (!backend.isAsynchronous() || isFed() || isDone() || state_.position.example == 0) return;
  const Ints examples = order_->slice(state_.position.example, setup_.fullBatchSize());
  try {
    const auto first = std::span(examples).first(setup_.microBatches(std::ssize(examples))[0].count);
    ahead_ = padding_.ofData.cut(batcher_.batch(data_, first), padding_.ofData.lengthFor(examples));
    backend.expectUploads(ahead_->arrays);
  } catch (const UserError&) {
    // A fault in the next batch must not cost this step. It comes again when that batch is due.
  }
}

void Trainer::takeBatchesFrom(Feed feed) {
  nextBatch_ = std::move(feed.next);
  totalSteps_ = feed.totalSteps;
}

std::span<const int64_t> Trainer::takeExamples(FedBatch batch, StepReport& report) {
  data_ = std::move(batch.data);
  examples_ = range(0, data_.size());
  totalSteps_ = batch.totalSteps;
  RunPosition& position = state_.position;
  position.example = batch.endsEpoch ? 0 : position.example + data_.size();
  if (batch.endsEpoch) ++position.epoch;
  report.total_steps = totalSteps_ == kUnknownSteps ? 0 : totalSteps_;
  report.lr = batch.rate;
  return examples_;
}

void Trainer::traceStep(Trace::Clock::time_point start) {
  // Later steps would look the same, and make the file too large to open.
  constexpr int64_t kMostSteps = 10;
  trace_->addStep(state_.position.step, start);
  if (trace_->steps() < kMostSteps && !isDone()) return;
  trace_->write(setup_.options().trace);
  trace_.reset();
}

std::optional<std::string> Trainer::findHeldBackWeight() const {
  int64_t own = 0;
  for (const auto& [name, record] : session_.snapshot(faultRecords_)) own = std::max(own, record.integer(0));
  const int64_t number = session_.communicator().greatest(own);
  return number > 0 ? std::optional(setup_.weights().at(number - 1).name) : std::nullopt;
}

std::optional<Evaluation> Trainer::evaluateIfDue() {
  const TrainOptions& options = setup_.options();
  const RunPosition& position = state_.position;
  const bool isScheduled = options.eval_every ? position.step % *options.eval_every == 0 : position.example == 0;
  if (!setup_.heldOut() || !(isScheduled || isDone())) return std::nullopt;
  const Evaluation evaluation =
      evaluate_ ? evaluate_()
                : setup_.task().evaluate(session_, batcher_, *setup_.heldOut(), padding_.ofHeldOut, options.accumulate);
  recordEvaluation(session_, setup_, state_.standings, {position.step, evaluation}, isScheduled);
  return evaluation;
}

StepReport Trainer::step() {
  std::optional<FedBatch> fed = isFed() ? std::optional(nextBatch_(state_.position)) : std::nullopt;
  const auto start = std::chrono::steady_clock::now();
  const RunPosition before = state_.position;
  const int64_t step = ++state_.position.step;
  StepReport report{.step = step,
                    .total_steps = totalSteps_,
                    .epoch = state_.position.epoch + 1,
                    .lr = schedule_.rate(step - state_.origin.step)};
  const std::span<const int64_t> examples = fed ? takeExamples(std::move(*fed), report) : takeExamples();
  const RandomStream random = RandomStream(state_.seed).fork(kRandomSteps).fork(step);
  // The first step also pays for touching all its memory, which would blur a profile.
  const bool isTimed = (setup_.options().profile || trace_) && (step > firstStep_ || isDone());
  timedSteps_ += isTimed ? 1 : 0;
  // Random numbers are keyed by position, so the length must not depend on how the step is divided.
  const int64_t length = padding_.ofData.lengthFor(examples);

  const std::vector<TrainingSetup::MicroBatch> parts = setup_.microBatches(std::ssize(examples));
  std::optional<PairComparison> pairs = setup_.task().comparison(session_, setup_.importSettings(), std::ssize(parts));
  // The pairs have no annotations until they have been compared.
  const auto batchOf = [&](const TrainingSetup::MicroBatch& part) {
    Batch batch = padding_.ofData.cut(batcher_.batch(data_, examples.subspan(part.first, part.count)), length);
    if (pairs) pairs->annotate(batch, part.first);
    return batch;
  };
  if (pairs) {
    for (const TrainingSetup::MicroBatch& part : parts) {
      const Batch batch = batchOf(part);
      within(data_.path(), [&] { pairs->embed(batch, batch.inputs(random, part.first)); });
    }
    pairs->compare();
  }

  // Each micro-batch moves the statistics, but only the last shows whether the step counts.
  const NamedTensors statistics = parts.size() > 1 ? session_.snapshot(statistics_) : NamedTensors();
  Totals totals;
  for (const TrainingSetup::MicroBatch& part : parts) {
    const Batch batch = ahead_ ? *std::exchange(ahead_, std::nullopt) : batchOf(part);
    Executable& executable = session_.executable(part.recipe, batch);
    if (isTimed) executable.startTiming();
    NamedTensors inputs = setup_.optimizer().stepInputs(report.lr, step - before.skipped);
    inputs.merge(batch.inputs(random, part.first));
    const auto meanwhile = [&] {
      if (!pairs && &part == &parts.back()) sendNextBatchAhead();
    };
    totals.add(within(data_.path(), [&] { return executable(inputs, meanwhile); }));
    if (isTimed && trace_) trace_->addRun(executable);
  }
  if (isTimed && trace_) traceStep(start);
  const std::optional<std::string> heldBack = findHeldBackWeight();
  if (heldBack || totals.isSkipped || !std::isfinite(totals.lossSum)) {
    session_.rollBack(statistics);
    if (!totals.isSkipped) {
      state_.position = before;
      // The diagnosis makes this step's batches again, in the memory of the one that was sent ahead.
      ahead_.reset();
      session_.compiler().backend().expectUploads({});
      rejectFault(session_, setup_, {step, totals, heldBack.value_or(""), data_, examples, random, batchOf});
    }
    ++state_.position.skipped;
    report.skipped = true;
  }
  report.examples = std::ssize(examples);
  report.loss = totals.loss();
  report.gradient_norm = totals.gradientNorm;
  report.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  report.evaluation = evaluateIfDue();
  // Stopping early must not lose the trace.
  if (trace_ && isDone()) trace_->write(setup_.options().trace);
  return report;
}

}  // namespace onnxfit
