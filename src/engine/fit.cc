#include "engine/fit.h"

#include "base/notice.h"
#include "checkpoint/peft.h"
#include "comm/job.h"
#include "compile/memory_search.h"
#include "engine/checkpoints.h"
#include "engine/divergence.h"
#include "engine/frozen_cache.h"
#include "engine/held_out.h"
#include "engine/run_reports.h"
#include "engine/step_log.h"
#include "engine/timing.h"
#include "train/schedule.h"

namespace onnxfit {
namespace {

void announce(const Run& run) {
  const Observer& observer = run.engine.observer();
  if (run.hasStoppedEarly())
    return warn(observer, "The run has stopped early already. For more steps, raise --early-stopping or leave it out.");
  if (run.position.step > 0 && run.isDone())
    return warn(observer, "The run has had {} steps already. For more, raise --steps or --epochs.", run.position.step);
  const StepPlan& plan = run.engine.plan();
  const Mesh& mesh = plan.mesh();
  std::string rest = run.data.isStream()
                         ? ""
                         : fmt::format(" on {} examples for {} steps", run.data.size(), run.lastStep - run.origin.step);
  if (mesh.replicas > 1) rest += fmt::format(", on {} replicas", mesh.replicas);
  if (mesh.stages > 1)
    rest += formatMessage(", in {} stages with --accumulate {}", mesh.stages, plan.options.accumulate);
  if (mesh.devices > 1) rest += fmt::format(", each layer on {} devices", mesh.devices);
  notify(observer, "Training {} parameters in {} tensors{}.", plan.trainedParameters(), plan.weights.size(), rest);
}

class Loop {
 public:
  Loop(Run& run, Checkpoints& checkpoints)
      : run_(run),
        observer_(run.engine.observer()),
        checkpoints_(checkpoints),
        divergence_(run),
        plannedEnd_(run.lastStep),
        schedule_(run.options, plannedEnd_ - run.origin.step) {
    // In this order, each has what it needs of the ones before.
    add<Timing>();
    cache_ = &add<FrozenCache>();
    callbacks_.push_back(&divergence_);
    if (run.heldOut) add<HeldOutEvaluation>();
    if (rank() == 0 && !run.options.log.empty()) add<StepLog>();
    if (rank() == 0) add<RunReports>();
    callbacks_.push_back(&checkpoints);
  }

  /// An error ends the steps, but is only thrown from here if there are no trained weights to keep.
  void run() {
    RunEnd& end = run_.end;
    end.fault = faultOf([&] {
      bool goesOn = allGoOn();
      announce(run_);
      for (Callback* callback : callbacks_) callback->atStart();
      for (goesOn = goesOn && cache_->fill([this] { return allGoOn(); }); goesOn && !run_.isDone(); goesOn = allGoOn())
        step();
    });
    if (end.fault && run_.position.step == run_.origin.step) std::rethrow_exception(end.fault);
    end.step = run_.position.step;
    end.isComplete = run_.isDone() && !end.fault;
    end.result.interrupted = !run_.isDone() && !end.fault;
    // The checkpoint needs the last weights, so it comes before the best ones take their place.
    keepFirstFault([&] { checkpoints_.atEnd(); });
    keepFirstFault([&] {
      for (const auto& callback : owned_) callback->atEnd();
      if (skipped_ > 0) warn(observer_, "Skipped {} step{} in all.", skipped_, skipped_ == 1 ? "" : "s");
    });
  }

 private:
  template <class Kind>
  Kind& add() {
    return static_cast<Kind&>(*callbacks_.emplace_back(owned_.emplace_back(std::make_unique<Kind>(run_)).get()));
  }

  void keepFirstFault(const std::function<void()>& work) {
    const std::exception_ptr fault = faultOf(work);
    if (!fault || run_.end.fault) return;
    run_.end.fault = fault;
    run_.end.isComplete = false;
  }

  /// A request or a failure may reach only one process.
  bool allGoOn() const {
    return largestOnAnyRank((observer_.stop && observer_.stop()) || !run_.end.failure.empty() ? 1 : 0) == 0;
  }

  void step() {
    constexpr int64_t kMostSkipsNamed = 10;
    const TrainOptions& options = run_.options;
    RunPosition next = run_.position;
    const int64_t step = ++next.step;
    StepRequest request{.examples = run_.data.next(next, /*isLast=*/options.steps && step == plannedEnd_),
                        .before = run_.position,
                        .rate = schedule_.rate(std::min(step, plannedEnd_) - run_.origin.step),
                        .seed = options.seed};
    // A stream's count may be wrong, so it is the batches that end the last epoch.
    const bool endsLastEpoch = next.epoch - run_.origin.epoch >= options.epochs.value_or(1);
    if (!options.steps) run_.lastStep = endsLastEpoch ? step : std::max(plannedEnd_, step + 1);
    if (step < run_.lastStep) request.upcoming = run_.data.upcoming(next);
    for (Callback* callback : callbacks_) callback->beforeStep(request);

    StepReport& report = run_.end.result.last_step = takeStep(run_.engine, request);
    report.total_steps = run_.lastStep == kUnknownSteps ? 0 : run_.lastStep;
    next.skipped += report.skipped ? 1 : 0;
    run_.engine.advanceTo(run_.position = next);
    if (report.skipped && ++skipped_ <= kMostSkipsNamed)
      notify(observer_, "Step {} is skipped, since it met an infinity or NaN.", step);
    for (Callback* callback : callbacks_) callback->afterStep(report);
    if (observer_.step) observer_.step(report);
    divergence_.judge();
  }

  Run& run_;
  const Observer& observer_;
  Checkpoints& checkpoints_;
  DivergenceCheck divergence_;
  int64_t plannedEnd_;
  RateSchedule schedule_;
  std::vector<std::unique_ptr<Callback>> owned_;
  std::vector<Callback*> callbacks_;
  FrozenCache* cache_ = nullptr;
  int64_t skipped_ = 0;
};

}  // namespace

void checkRunFiles(const Run& run) {
  const TrainOptions& options = run.options;
  onnx::Names taken = run.module->model.paths();
  taken.insert(taken.end(), {options.data, options.eval_data, options.teacher, run.module->objective->file()});
  for (const std::string& path : {options.out, adapterFileOf(options.adapter_out), options.log, options.trace}) {
    refuseOverwrite(path, taken);
    taken.push_back(path);
  }
  if (!options.adapter_out.empty()) checkAdapterPath(options.adapter_out);
  if (!options.trace.empty()) checkWritable(options.trace);
  RunReports::checkPaths(options, taken);
}

RunEnd fit(Run& run) {
  Engine& engine = run.engine;
  StepPlan plan = run.plan();
  Checkpoints checkpoints(run, plan);
  run.data.setOrder(run.options.batch_size, run.options.no_shuffle ? std::nullopt : std::optional(run.options.seed));
  run.lastStep = run.findLastStep();
  // An earlier plan's memory may be about to come free, and there is no telling how much that is.
  if (!engine.hasPlan() && !run.data.isStream())
    requireMemoryForRun(plan, *run.data.data(), run.lastStep - run.position.step);
  engine.adopt(std::move(plan));
  engine.setMetadata(run.metadata);
  if (!checkpoints.resumes()) {
    run.position = run.origin = engine.position();
    run.lastStep = run.findLastStep();
  }
  engine.keepRunning([&] {
    checkpoints.restore();
    engine.advanceTo(run.position);
    Loop(run, checkpoints).run();
    engine.onEachRank([](Rank& rank) {
      rank.dropStates(
          [&](const std::string& name) { return rank.plan().states.at(name).kind == StateKind::BestWeight; });
    });
  });
  return run.end;
}

}  // namespace onnxfit
