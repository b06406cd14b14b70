#pragma once

#include <chrono>

#include "onnxfit/onnxfit.h"
#include "report/event_file.h"
#include "report/page.h"

namespace onnxfit {

class TrainingSetup;

/// What --tensorboard and --report write. Rank 0 alone has one.
class RunReports {
 public:
  /// Rejects a path that cannot be written, or that another of the run's files has.
  static void checkPaths(const TrainOptions& options, const std::vector<std::string>& modelPaths);

  /// A resumed run keeps the curves up to the step that it resumes after.
  RunReports(const TrainingSetup& setup, int64_t keptSteps, int64_t totalSteps);
  RunReports(const RunReports&) = delete;
  RunReports& operator=(const RunReports&) = delete;
  /// A run that fails still leaves a page, since that is when its curves are wanted most.
  ~RunReports();

  /// Call it before the step's checkpoint is saved, so that the page never lacks steps that a run resumes after.
  void add(const StepReport& report);
  void finish();

 private:
  using Clock = std::chrono::steady_clock;

  void writePage(const std::string& state);

  std::optional<EventFile> events_;
  std::string pagePath_;  // Empty without a page, and once that is final.
  ReportPage page_;
  std::optional<int64_t> checkpointEvery_;
  Clock::time_point lastWritten_;
};

}  // namespace onnxfit
