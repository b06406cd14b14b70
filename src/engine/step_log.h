#pragma once

#include <cstdio>
#include <memory>

#include "engine/run.h"

namespace onnxfit {

/// A JSON object for each step, one to a line, flushed as it is written.
class StepLog : public Callback {
 public:
  /// A resumed run keeps the lines up to the step that it resumes after.
  explicit StepLog(Run& run);

  void afterStep(StepReport& report) override {
    run_.tryToWrite([&] { write(report); });
  }

 private:
  void write(const StepReport& report);

  Run& run_;
  const std::string& path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
};

}  // namespace onnxfit
