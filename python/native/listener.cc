#include "listener.h"

#include <nanobind/stl/optional.h>

#include "arrays.h"
#include "gil.h"

namespace onnxfit::python {
namespace {

using namespace std::chrono_literals;

nb::object results() { return nb::module_::import_("onnxfit._results"); }

}  // namespace

nb::object fromResult(const Evaluation& evaluation) {
  return results().attr("Evaluation")(evaluation.loss, evaluation.accuracy, evaluation.examples);
}

nb::object fromResult(const StepReport& report) {
  const auto total = report.total_steps > 0 ? std::optional(report.total_steps) : std::nullopt;
  return results().attr("StepReport")(report.step, total, report.epoch, report.examples, report.loss, report.lr,
                                      report.seconds, report.gradient_norm,
                                      report.evaluation ? fromResult(*report.evaluation) : nb::none(), report.skipped);
}

Observer Listener::observer() {
  return {.notice = std::bind_front(&Listener::notice, this),
          .step = std::bind_front(&Listener::step, this),
          .batch = std::bind_front(&Listener::checkSignals, this),
          .stop = std::bind_front(&Listener::isInterrupted, this),
          .warning = std::bind_front(&Listener::warning, this)};
}

nb::object Listener::follow(const std::function<TrainResult()>& train, nb::handle onStep, bool showsProgress) {
  Training training{onStep};
  if (showsProgress) training.progress.emplace();
  const auto restore = [outer = training_](Listener* listener) { listener->training_ = outer; };
  const std::unique_ptr<Listener, decltype(restore)> scope(this, restore);
  training_ = &training;
  const TrainResult result = withoutGil(train);
  if (training.interruption) std::rethrow_exception(training.interruption);
  if (result.interrupted) {
    PyErr_SetString(PyExc_KeyboardInterrupt, "another rank was interrupted");
    throw nb::python_error();
  }
  nb::list history;
  for (const StepReport& report : training.history) history.append(fromResult(report));
  const std::optional<Evaluation>& evaluation = result.evaluation;
  return results().attr("TrainResult")(history, evaluation ? fromResult(*evaluation) : nb::none(),
                                       fromString(result.profile));
}

void Listener::notice(const std::string& message) {
  if (training_ != nullptr && training_->progress) return training_->progress->notice(message);
  withGil([&] { nb::module_::import_("onnxfit._messages").attr("notice")(fromString(message)); });
}

void Listener::warning(const std::string& message) {
  if (training_ != nullptr && training_->progress) training_->progress->endBar();
  withGil([&] { nb::module_::import_("onnxfit._messages").attr("warn")(fromString(message)); });
}

void Listener::step(const StepReport& report) {
  ++stepsHeard_;
  training_->history.push_back(report);
  if (training_->progress) training_->progress->step(report);
  if (training_->onStep.is_none()) return;
  withGil([&] {
    try {
      training_->onStep(fromResult(report));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_KeyboardInterrupt) && !error.matches(PyExc_SystemExit)) throw;
      postponeInterruption();
    }
  });
}

bool Listener::isInterrupted() {
  checkSignals();
  return training_->interruption != nullptr;
}

void Listener::postponeInterruption() {
  if (training_ == nullptr || training_->interruption) throw;
  training_->interruption = std::current_exception();
}

void Listener::checkSignals() {
  // Another thread that is running Python takes milliseconds to give the GIL up.
  const auto now = std::chrono::steady_clock::now();
  if (now - lastCheck_ < 100ms) return;
  lastCheck_ = now;
  withGil([&] {
    try {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    } catch (const nb::python_error&) {
      postponeInterruption();
    }
  });
}

}  // namespace onnxfit::python
