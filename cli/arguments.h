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

/// An option as a command declares it. Python takes its keywords from these.
struct OptionDescription {
  std::string flag;
  std::string placeholder;  ///< Empty if it takes no value.
  bool isRepeatable;
};

std::vector<OptionDescription> optionsOf(const std::string& command);

}  // namespace onnxfit::cli
