#include "session/run_reports.h"

#include <cmath>
#include <filesystem>

#include "base/error.h"
#include "base/resident.h"
#include "report/chart.h"
#include "session/job.h"
#include "session/setup.h"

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

ReportPage::Rows factsOf(const TrainingSetup& setup) {
  const auto count = [](int64_t number) { return shortNumber(static_cast<double>(number)); };
  const auto describeData = [&](const Dataset& data) {
    return fmt::format("{} ({} examples)", data.path(), count(data.size()));
  };
  int64_t parameters = 0;
  for (const TrainedWeight& weight : setup.weights()) parameters += weight.type.size();
  ReportPage::Rows facts = {{"Model", setup.options().model}, {"Data", describeData(setup.data())}};
  if (setup.heldOut()) facts.emplace_back("Held-out data", describeData(*setup.heldOut()));
  facts.insert(facts.end(),
               {{"Tuned model", setup.options().out},
                {"Trained parameters", fmt::format("{} in {} tensors", count(parameters), setup.weights().size())},
                {"Replicas", count(setup.distribution().replicas())},
                {"onnxfit", version()}});
  return facts;
}

void listOptions(const TrainOptions& options, ReportPage& page) {
  Settings defaults = describe(TrainOptions());
  for (const auto& [flag, value] : describe(options)) {
    if (!flag.starts_with("--")) continue;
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
  others.insert(others.end(),
                {options.data, options.eval_data, options.out, options.out + ".data", options.log, options.trace});
  refuseOverwrite(options.tensorboard, others);
  others.insert(others.end(), {options.tensorboard, options.checkpoint});
  refuseOverwrite(options.report, others);
  if (!options.report.empty()) checkWritable(options.report);
}

RunReports::RunReports(const TrainingSetup& setup, int64_t keptSteps, int64_t totalSteps)
    : pagePath_(setup.options().report), checkpointEvery_(setup.options().checkpoint_every) {
  const TrainOptions& options = setup.options();
  if (!options.tensorboard.empty()) events_.emplace(options.tensorboard, keptSteps + 1);
  if (pagePath_.empty()) return;
  page_ = {.title = std::filesystem::path(options.out.empty() ? options.model : options.out).filename(),
           .step = keptSteps,
           .totalSteps = totalSteps,
           .history = earlierHistory(pagePath_, keptSteps),
           .facts = factsOf(setup)};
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

void RunReports::add(const StepReport& report) {
  constexpr auto kRefresh = std::chrono::seconds(10);
  if (!events_ && pagePath_.empty()) return;
  const Scalars scalars = scalarsOf(report);
  if (events_) events_->write(report.step, scalars);
  for (const auto& [name, value] : scalars) page_.history[name].add(report.step, value);
  page_.step = report.step;
  const bool isSaved = report.step == report.total_steps || (checkpointEvery_ && report.step % *checkpointEvery_ == 0);
  if (isSaved || Clock::now() - lastWritten_ >= kRefresh) writePage("Running");
}

void RunReports::finish() {
  writePage("Finished");
  pagePath_.clear();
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
