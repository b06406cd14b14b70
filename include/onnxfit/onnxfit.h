// The public API: one function for each command. A fault in the options, the model or the data throws UserError.
// Nothing here prints.
#pragma once

#include <functional>
#include <map>

#include "onnxfit/error.h"
#include "onnxfit/options.h"

namespace onnxfit {

struct Evaluation {
  double loss = 0;
  std::optional<double> accuracy;  ///< For the losses that have one.
  int64_t examples = 0;
};

struct StepReport {
  int64_t step = 0;  ///< From 1.
  int64_t total_steps = 0;
  int64_t epoch = 0;  ///< From 1.
  int64_t examples = 0;
  double loss = 0;  ///< Before this step's update.
  double lr = 0;
  double seconds = 0;
  std::optional<double> gradient_norm;  ///< Before clipping, when that is on.
  std::optional<Evaluation> evaluation;
};

/// Either callback may be empty. An exception from one ends the command without writing its output.
struct Observer {
  std::function<void(const std::string&)> notice;
  std::function<void(const StepReport&)> step;
};

struct TrainResult {
  StepReport last_step;
  std::string profile;  ///< A table of time by kernel, if asked for.
};

struct Inspection {
  struct Port {
    std::string name;
    std::string dtype;
    std::string shape;
  };
  struct Tensor {
    std::string name;
    std::vector<std::string> aliases;  ///< Other names that globs match.
    std::string dtype;
    std::vector<int64_t> shape;
    bool trainable = false;
    std::string reason;
    std::string tied_to;  ///< The tensor that this is a copy of, if any.
  };

  std::map<std::string, int64_t> opsets;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Tensor> tensors;
  int64_t trainable_parameters = 0;
  std::map<std::string, int> unsupported;  ///< Operators, each with the number of its nodes.
};

TrainResult train(const TrainOptions& options, const Observer& observer = {});
Evaluation evaluate(const EvalOptions& options, const Observer& observer = {});
void run(const RunOptions& options, const Observer& observer = {});
Inspection inspect(const InspectOptions& options);

/// In order, each with its domain in front unless that is the standard one: "Relu", "com.microsoft.FastGelu".
std::vector<std::string> supportedOperators();
std::string version();

}  // namespace onnxfit
