#include "engine/run_reports.h"

#include <cmath>
#include <filesystem>

#include "base/error.h"
#include "base/system.h"
#include "report/chart.h"

namespace onnxfit {
namespace {

Scalars scalarsOf(const StepReport& report) {
  Scalars scalars;
  const auto add = [&](const char* curve, std::optional<double> value) {
    if (value && std::isfinite(*value)) scalars[curve] = *value;
  };
  add(kLossCurve, report.loss);
  add(kExamplesCurve, static_cast<double>(report.examples));
  add(kRateCurve, report.lr);
  add(kGradientNormCurve, report.gradient_norm);
  add(kSecondsCurve, report.seconds);
  add(kThroughputCurve, static_cast<double>(report.examples) / report.seconds);
  add(kMemoryCurve, static_cast<double>(residentBytes()) / 1e6);
  if (report.evaluation) {
    add(kHeldOutLossCurve, report.evaluation->loss);
    add(kAccuracyCurve, report.evaluation->accuracy);
  }
  return scalars;
}

ReportPage::Rows factsOf(const Run& run) {
  const StepPlan& plan = run.engine.plan();
  const auto count = [](int64_t number) { return shortNumber(static_cast<double>(number)); };
  const auto describeData = [&](const Loader& data) {
    return fmt::format("{} ({} examples)", data.name(), count(data.size()));
  };
  ReportPage::Rows facts = {{"Model", run.module->model.path}, {"Data", describeData(run.data)}};
  if (run.heldOut) facts.emplace_back("Held-out data", describeData(*run.heldOut));
  facts.insert(facts.end(), {{"Tuned model", run.options.out},
                             {"Trained parameters",
                              fmt::format("{} in {} tensors", count(plan.trainedParameters()), plan.weights.size())},
                             {"Replicas", count(plan.mesh().replicas)},
                             {"onnxfit", version()}});
  return facts;
}

void listOptions(TrainOptions options, ReportPage& page) {
  TrainOptions plain;
  Settings defaults = sharedSettings(optionsOf(plain));
  for (const auto& [flag, value] : sharedSettings(optionsOf(options))) {
    const bool isDefault = value == defaults[flag];
    if (!isDefault || !value.empty()) (isDefault ? page.defaultOptions : page.chosenOptions).emplace_back(flag, value);
  }
}

History earlierHistory(const std::string& path, int64_t keptSteps) {
  std::error_code error;
  if (keptSteps == 0 || std::filesystem::file_size(path, error) == 0 || error) return {};
  return ReportPage::historyIn(asText(MappedFile::open(path)->bytes()), keptSteps);
}

}  // namespace

void RunReports::checkPaths(const TrainOptions& options, const std::vector<std::string>& modelPaths) {
  std::vector<std::string> others = modelPaths;
  others.insert(others.end(), {options.data, options.eval_data, options.out, options.out + ".data",
                               options.out + "_data", options.log, options.trace});
  refuseOverwrite(options.tensorboard, others);
  others.insert(others.end(), {options.tensorboard, options.checkpoint});
  refuseOverwrite(options.report, others);
  if (!options.report.empty()) checkWritable(options.report);
}

RunReports::RunReports(Run& run) : run_(run), pagePath_(run.options.report) {
  const TrainOptions& options = run.engine.plan().options;
  const int64_t keptSteps = run.position.step;
  if (!options.tensorboard.empty()) events_.emplace(options.tensorboard, keptSteps + 1);
  if (pagePath_.empty()) return;
  page_ = {.title = std::filesystem::path(options.out.empty() ? run.module->model.path : options.out).filename(),
           .step = keptSteps,
           .totalSteps = run.lastStep == kUnknownSteps ? 0 : run.lastStep,
           .history = earlierHistory(pagePath_, keptSteps),
           .facts = factsOf(run)};
  listOptions(options, page_);
  writePage("Running");
}

RunReports::~RunReports() {
  try {
    writePage("Stopped");
  } catch (const std::exception&) {
    // The error that stopped the run is the one to report.
  }
}

void RunReports::atStart() {
  if (!run_.start) return;
  page_.history[kHeldOutLossCurve].add(0, run_.start->loss);
  if (run_.start->accuracy) page_.history[kAccuracyCurve].add(0, *run_.start->accuracy);
}

void RunReports::add(const StepReport& report) {
  constexpr auto kRefresh = std::chrono::seconds(10);
  if (!events_ && pagePath_.empty()) return;
  const Scalars scalars = scalarsOf(report);
  if (events_) events_->write(report.step, scalars);
  for (const auto& [name, value] : scalars) page_.history[name].add(report.step, value);
  page_.step = report.step;
  if (run_.isDone() || run_.isSaveDue || Clock::now() - lastWritten_ >= kRefresh) writePage("Running");
}

void RunReports::atEnd() {
  if (!run_.end.isComplete) return;
  run_.tryToWrite([&] {
    writePage("Finished");
    pagePath_.clear();
  });
}

void RunReports::writePage(const std::string& state) {
  if (pagePath_.empty()) return;
  page_.state = state;
  AtomicFile file(pagePath_);
  file.write(asBytes(page_.html()));
  file.commit();
  lastWritten_ = Clock::now();
}

}  // namespace onnxfit
