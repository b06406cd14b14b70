#pragma once

#include <variant>

#include "onnxfit/options.h"

namespace onnxfit::cli {

/// The user asked for the help or the version.
struct TextRequest {
  std::string text;
};

struct PlanRequest {
  TrainOptions options;
};

struct Command {
  std::variant<TextRequest, TrainOptions, PlanRequest, EvalOptions, RunOptions, InspectOptions, MergeOptions> options;
  bool json = false;
};

/// Throws UserError for a command line that it cannot read.
Command parseArguments(int argc, const char* const* argv);

}  // namespace onnxfit::cli
