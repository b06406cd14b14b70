// The loop over a run's steps, and what is recorded after each.
#include "base/error.h"
#include "session/commands.h"
#include "session/run_reports.h"
#include "session/step_log.h"

namespace onnxfit {
namespace {

std::string announce(const TrainingSetup& setup, const Trainer& trainer) {
  if (trainer.state().standings.callsForStop(setup.options())) {
    return "The run has stopped early already. For more steps, raise --early-stopping or leave it out.";
  }
  if (const int64_t step = trainer.state().position.step; step > 0 && trainer.isDone()) {
    return fmt::format("The run has had {} steps already. For more, raise --steps or --epochs.", step);
  }
  int64_t parameters = 0;
  for (const TrainedWeight& weight : setup.weights()) parameters += weight.type.size();
  if (trainer.isFed()) return fmt::format("Training {} parameters in {} tensors.", parameters, setup.weights().size());
  const Mesh& mesh = setup.distribution().mesh;
  std::string spread = mesh.replicas > 1 ? fmt::format(", on {} replicas", mesh.replicas) : "";
  if (mesh.stages > 1) {
    spread += fmt::format(", in {} stages with --accumulate {}", mesh.stages, setup.options().accumulate);
  }
  if (mesh.devices > 1) spread += fmt::format(", each layer on {} devices", mesh.devices);
  return fmt::format("Training {} parameters in {} tensors on {} examples for {} steps{}.", parameters,
                     setup.weights().size(), setup.data().size(), trainer.totalSteps() - trainer.state().origin.step,
                     spread);
}

class StepLoop {
 public:
  StepLoop(Trainer& trainer, Session& session, const TrainingSetup& setup, const RunCheckpoints& checkpoints,
           const Observer& observer)
      : trainer_(trainer),
        session_(session),
        checkpoints_(checkpoints),
        observer_(observer),
        end_{.step = checkpoints.start().position.step, .checkpoint = checkpoints.resumedPath()},
        log_(session.communicator().rank() == 0 ? setup.options().log : "", end_.step) {
    if (session.communicator().rank() != 0) return;
    reports_.emplace(setup, end_.step, trainer.totalSteps() == kUnknownSteps ? 0 : trainer.totalSteps());
  }

  RunEnd run(const std::string& announcement) {
    bool goesOn = allGoOn();
    notify(observer_, announcement);
    for (; goesOn && !trainer_.isDone(); goesOn = allGoOn()) takeStep();
    end_.isComplete = trainer_.isDone();
    end_.result.interrupted = !end_.isComplete;
    if (!end_.isComplete && checkpoints_.hasFolder() && !hasTriedToSave_) save();
    if (end_.isComplete && reports_) tryToWrite([&] { reports_->finish(); });
    if (skipped_ > 0) notify(observer_, fmt::format("Skipped {} step{} in all.", skipped_, skipped_ == 1 ? "" : "s"));
    return end_;
  }

 private:
  /// A request or a failure may reach only one rank.
  bool allGoOn() {
    const bool wantsToStop = (observer_.stop && observer_.stop()) || !end_.failure.empty();
    return session_.communicator().greatest(wantsToStop ? 1 : 0) == 0;
  }

  void takeStep() {
    constexpr int64_t kMostSkipsNamed = 10;
    const StepReport& report = end_.result.last_step = trainer_.step();
    end_.step = report.step;
    end_.checkpoint.clear();
    if (report.skipped && ++skipped_ <= kMostSkipsNamed) {
      notify(observer_, fmt::format("Step {} is skipped, since it met an infinity or NaN.", report.step));
    }
    tryToWrite([&] { log_.write(report); });
    if (reports_) tryToWrite([&] { reports_->add(report); });
    hasTriedToSave_ = checkpoints_.isDue(trainer_);
    if (hasTriedToSave_) save();
    if (observer_.step) observer_.step(report);
  }

  void save() {
    std::string path;
    const std::string failure = session_.communicator().attempt([&] { path = checkpoints_.save(session_, trainer_); });
    if (failure.empty()) end_.checkpoint = path;
    if (end_.failure.empty()) end_.failure = failure;
  }

  void tryToWrite(const std::function<void()>& write) {
    try {
      write();
    } catch (const Error& error) {
      if (end_.failure.empty()) end_.failure = error.what();
    }
  }

  Trainer& trainer_;
  Session& session_;
  const RunCheckpoints& checkpoints_;
  const Observer& observer_;
  RunEnd end_;
  StepLog log_;
  std::optional<RunReports> reports_;
  bool hasTriedToSave_ = true;  // Since the last step, if there has been one.
  int64_t skipped_ = 0;
};

}  // namespace

RunEnd takeSteps(Trainer& trainer, Session& session, const TrainingSetup& setup, const RunCheckpoints& checkpoints,
                 const cpu::Limits& limits, const Observer& observer) {
  RunEnd end = StepLoop(trainer, session, setup, checkpoints, observer).run(announce(setup, trainer));
  if (!end.isComplete) return end;
  end.result.evaluation = settleWeights(session, setup, trainer.state().standings, end.step, observer);
  if (setup.options().profile && trainer.timedSteps() > 0) {
    end.result.profile =
        profileTables(session.executables(), trainer.timedSteps(), session.compiler().backend(), limits);
  }
  return end;
}

}  // namespace onnxfit
