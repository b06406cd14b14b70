#pragma once

#include <cstdio>
#include <memory>

#include "onnxfit/onnxfit.h"

namespace onnxfit {

/// A JSON object for each step, one to a line, flushed as it is written. An empty path logs nothing.
class StepLog {
 public:
  /// A resumed run keeps the lines up to the step that it resumes after.
  StepLog(std::string path, int64_t keptSteps);

  void write(const StepReport& report);

 private:
  std::string path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
};

}  // namespace onnxfit
