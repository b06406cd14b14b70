#include "session/step_log.h"

#include <cerrno>
#include <cmath>
#include <system_error>

#include "base/error.h"

namespace onnxfit {

StepLog::StepLog(std::string path)
    : path_(std::move(path)), file_(path_.empty() ? nullptr : std::fopen(path_.c_str(), "we"), std::fclose) {
  if (!path_.empty() && !file_) {
    reject("cannot write {}: {}. Choose another --log.", path_, std::generic_category().message(errno));
  }
}

void StepLog::write(const StepReport& report) {
  if (!file_) return;
  std::string line =
      fmt::format(R"({{"step": {}, "epoch": {}, "examples": {})", report.step, report.epoch, report.examples);
  const auto add = [&](std::string_view key, std::optional<double> value) {
    if (value && std::isfinite(*value)) line += fmt::format(R"(, "{}": {})", key, *value);
  };
  add("loss", report.loss);
  add("lr", report.lr);
  add("seconds", report.seconds);
  add("gradient_norm", report.gradient_norm);
  if (report.evaluation) {
    add("eval_loss", report.evaluation->loss);
    add("eval_accuracy", report.evaluation->accuracy);
  }
  line += "}\n";
  if (std::fputs(line.c_str(), file_.get()) < 0 || std::fflush(file_.get()) != 0) {
    fail("cannot write {}: {}", path_, std::generic_category().message(errno));
  }
}

}  // namespace onnxfit
