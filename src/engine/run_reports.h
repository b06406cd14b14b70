#pragma once

#include <chrono>

#include "engine/run.h"
#include "report/event_file.h"
#include "report/page.h"

namespace onnxfit {

/// What --tensorboard and --report write. Rank 0 alone has one.
class RunReports : public Callback {
 public:
  /// Rejects a path that cannot be written, or that another of the run's files has.
  static void checkPaths(const TrainOptions& options, const std::vector<std::string>& modelPaths);

  /// A resumed run keeps the curves up to the step that it resumes after.
  explicit RunReports(Run& run);
  RunReports(const RunReports&) = delete;
  RunReports& operator=(const RunReports&) = delete;
  /// A run that fails still leaves a page, since that is when its curves are wanted most.
  ~RunReports() override;

  void atStart() override;
  /// It comes before the step's checkpoint is saved, so that the page never lacks steps that a run resumes after.
  void afterStep(StepReport& report) override {
    run_.tryToWrite([&] { add(report); });
  }
  void atEnd() override;

 private:
  using Clock = std::chrono::steady_clock;

  void add(const StepReport& report);
  void writePage(const std::string& state);

  Run& run_;
  std::optional<EventFile> events_;
  std::string pagePath_;  // Empty without a page, and once that is final.
  ReportPage page_;
  Clock::time_point lastWritten_;
};

}  // namespace onnxfit
