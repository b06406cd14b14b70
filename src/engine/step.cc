#include "engine/step.h"

#include <chrono>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "engine/diagnosis.h"
#include "engine/gradient_cache.h"

namespace onnxfit {
namespace {

/// One rank's share of a step.
class RankStep {
 public:
  RankStep(Rank& rank, const StepRequest& request, bool isTimed)
      : rank_(rank),
        plan_(rank.plan()),
        request_(request),
        isTimed_(isTimed),
        step_(request.before.step + 1),
        random_(randomOfStep(request.seed, step_)),
        runs_(plan_.batching.runsOf(request.examples.size())) {}

  Totals take() {
    if (request_.upcoming) rank_.batcher().prefetch(*request_.upcoming);
    if (runs_.size() > 1 && plan_.module->objective->coupling() == Objective::Coupling::Features) fillCache();
    // Each micro-batch moves the statistics, but only the last shows whether the step counts.
    NamedTensors statistics = runs_.size() > 1 ? snapshotOf(StateKind::Statistic) : NamedTensors();
    if (runs_.size() > 1) statistics.merge(snapshotOf(StateKind::Carried));
    Totals totals;
    try {
      for (size_t run = 0; run < runs_.size(); ++run) totals.add(execute(run));
    } catch (...) {
      rank_.rollBack(statistics);
      clearSums();
      throw;
    }
    const std::string heldBack = findHeldBackWeight();
    if (heldBack.empty() && !totals.isSkipped && std::isfinite(totals.lossSum)) return totals;
    rank_.rollBack(statistics);
    if (totals.isSkipped) return totals;
    rank_.ahead.reset();
    rank_.backend().expectUploads({});
    rejectFault(rank_,
                {step_, totals, heldBack, request_.examples, random_, std::bind_front(&RankStep::batchOf, this)});
  }

 private:
  const std::string& path() const { return request_.examples.data->path(); }
  NamedTensors snapshotOf(StateKind kind) const { return rank_.snapshot(plan_.states.namesOf(kind)); }

  Batch batchOf(Chunk run) {
    Batch batch = rank_.batcher().batch(request_.examples, run);
    if (cache_) cache_->annotate(batch, run.first);
    return batch;
  }

  void fillCache() {
    GradientCache cache(rank_, onnx::Mode::Training);
    for (const Chunk run : runs_) cache.add(batchOf(run), path(), random_);
    cache.compare();
    cache_.emplace(std::move(cache));
  }

  NamedTensors execute(size_t run) {
    const auto ahead = std::exchange(rank_.ahead, std::nullopt);
    Batch batch = ahead && !cache_ && ahead->first == request_.examples ? ahead->second : batchOf(runs_[run]);
    Executable& executable = rank_.executable(GraphSpec::ofStep(run, runs_.size()), batch);
    executable.setTiming(isTimed_);
    NamedTensors inputs =
        plan_.optimizer.stepInputs(request_.rate, step_ - request_.before.skipped, random_.uniform(0));
    inputs.merge(batch.inputs(random_));
    const auto meanwhile = [&] {
      if (!cache_ && run + 1 == runs_.size()) sendNextBatchAhead();
    };
    NamedTensors outputs = within(path(), [&] { return executable(inputs, meanwhile); });
    if (isTimed_) request_.onTimedRun(executable);
    return outputs;
  }

  /// Has the next step's first batch copied to a device that is still busy with this step.
  void sendNextBatchAhead() {
    const std::optional<Selection>& next = request_.upcoming;
    if (!next || !rank_.backend().isAsynchronous()) return;
    try {
      rank_.ahead = {*next, rank_.batcher().batch(*next, plan_.batching.runsOf(next->size())[0])};
      rank_.backend().expectUploads(rank_.ahead->second.arrays);
    } catch (const UserError&) {
      // A fault in the next batch must not cost this step. It comes again when that batch is due.
    }
  }

  void clearSums() {
    using enum StateKind;
    for (const std::string& name : keysOf(plan_.states.ofKinds({Gradient, GradientRows, Total}))) {
      for (const auto& [held, sum] : rank_.snapshot({name})) rank_.rollBack({{held, Tensor(sum.type())}});
    }
  }

  /// The last weight whose update any rank has held back in this step, or nothing.
  std::string findHeldBackWeight() const {
    int64_t own = 0;
    for (const auto& [name, record] : snapshotOf(StateKind::FaultRecord)) own = std::max(own, record.integer(0));
    const int64_t number = rank_.communicator().greatest(own);
    return number > 0 ? plan_.weights.at(number - 1).name : "";
  }

  Rank& rank_;
  const StepPlan& plan_;
  const StepRequest& request_;
  bool isTimed_;
  int64_t step_;
  RandomStream random_;
  std::vector<Chunk> runs_;
  std::optional<GradientCache> cache_;
};

}  // namespace

StepReport takeStep(Engine& engine, const StepRequest& request) {
  const auto start = std::chrono::steady_clock::now();
  engine.noteTraining();
  const Totals totals = engine.fromFirstRank(
      [&](Rank& rank) { return RankStep(rank, request, request.onTimedRun && &rank == &engine.firstRank()).take(); });
  return {.step = request.before.step + 1,
          .epoch = request.before.epoch + 1,
          .examples = request.examples.size(),
          .loss = totals.loss(),
          .lr = request.rate,
          .seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(),
          .gradient_norm = totals.gradientNorm,
          .skipped = totals.isSkipped};
}

}  // namespace onnxfit
