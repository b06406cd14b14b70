#include "engine/step_log.h"

#include <cerrno>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <system_error>

#include "base/error.h"

namespace onnxfit {

namespace {

constexpr std::string_view kLineStart = R"({"step": )";

std::FILE* openAfter(const std::string& path, int64_t keptSteps) {
  std::error_code error;
  if (keptSteps == 0 || !std::filesystem::is_regular_file(path, error)) return std::fopen(path.c_str(), "we");
  std::ifstream old(path);
  uintmax_t keptBytes = 0;
  for (std::string line; std::getline(old, line) && !old.eof() && line.starts_with(kLineStart);) {
    if (std::strtoll(line.c_str() + kLineStart.size(), nullptr, 10) > keptSteps) break;
    keptBytes += line.size() + 1;
  }
  std::filesystem::resize_file(path, keptBytes, error);
  return std::fopen(path.c_str(), "ae");
}

}  // namespace

StepLog::StepLog(Run& run)
    : run_(run), path_(run.options.log), file_(openAfter(path_, run.position.step), std::fclose) {
  if (!file_) {
    reject("cannot write {}: {}. Choose another --log.", path_, std::generic_category().message(errno));
  }
}

void StepLog::write(const StepReport& report) {
  std::string line =
      fmt::format(R"({}{}, "epoch": {}, "examples": {})", kLineStart, report.step, report.epoch, report.examples);
  const auto add = [&](std::string_view key, std::optional<double> value) {
    if (value) line += fmt::format(R"(, "{}": {})", key, std::isfinite(*value) ? fmt::format("{}", *value) : "null");
  };
  add("loss", report.loss);
  add("lr", report.lr);
  add("seconds", report.seconds);
  add("gradient_norm", report.gradient_norm);
  if (report.evaluation) {
    add("eval_loss", report.evaluation->loss);
    add("eval_accuracy", report.evaluation->accuracy);
  }
  line += report.skipped ? ", \"skipped\": true}\n" : "}\n";
  if (std::fputs(line.c_str(), file_.get()) < 0 || std::fflush(file_.get()) != 0) {
    fail("cannot write {}: {}", path_, std::generic_category().message(errno));
  }
}

}  // namespace onnxfit
