// The public API: one function for each command. A fault in the options, the model or the data throws UserError.
// Nothing here prints. Under mpirun or srun, every process makes the same call, and rank 0 alone reports and writes.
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
  int64_t step = 0;         ///< From 1.
  int64_t total_steps = 0;  ///< 0 while that is not known.
  int64_t epoch = 0;        ///< From 1.
  int64_t examples = 0;
  double loss = 0;  ///< Before this step's update.
  double lr = 0;
  double seconds = 0;
  std::optional<double> gradient_norm;  ///< Before clipping, when that is on.
  std::optional<Evaluation> evaluation;
  bool skipped = false;  ///< By `skip_nonfinite`. Only then can the loss or the norm be infinite or NaN.
};

/// Any callback may be empty. An exception from one ends the command without writing its output. Messages, like
/// errors, hold names from the user's files as they are, control codes included.
struct Observer {
  std::function<void(const std::string&)> notice;
  std::function<void(const StepReport&)> step;
  std::function<void()> batch;  ///< Before each batch that is evaluated or run: a chance to cancel.
  /// Asked before the first step and after each. Once any process gets true, all save their training and return.
  std::function<bool()> stop;
  /// Told, on another thread, of a rank that has stalled for `timeout`. It may end the process, and must not throw.
  std::function<void(const std::string&)> stall;
  /// The notices that a user must not miss. Without this, `notice` hears them too.
  std::function<void(const std::string&)> warning;
};

struct TrainResult {
  StepReport last_step;
  std::optional<Evaluation> evaluation;  ///< Of the weights that were written, which `keep_best` may take from earlier.
  std::string profile;                   ///< A table of time by kernel, if asked for.
  bool interrupted = false;              ///< By the observer's `stop`. `out` and `adapter_out` were not written.
};

struct Inspection {
  struct Port {
    std::string name;
    std::string dtype;
    std::string shape;
    // The model's Signature.
    std::string role;  ///< Such as "ids", "mask" or "state" of an input, and "logits" or "features" of an output.
    std::string reason;
    std::optional<int64_t> example_axis;
    std::optional<int64_t> token_axis;
    std::optional<int64_t> class_axis;  ///< Or that of the channels.
    bool optional = false;              ///< An input that data may leave out.
    bool marks_padding = false;         ///< A mask that is 1 where there is no token.
    bool only_counted = false;          ///< A mask of which the model reads only the number of tokens.
    bool fills_missing = false;         ///< An input in which NaN stands for a missing value.
    double scale = 1;                   ///< Before any layer, an input's x becomes x * scale + offset, on average.
    double offset = 0;
    std::string mask;  ///< Of an output: the input that says which of its positions are real.
    /// Of an output, where the graph shows it: whether each element depends on one example alone, and whether no
    /// position depends on a later one.
    std::optional<bool> independent;
    std::optional<bool> causal;
  };
  struct Tensor {
    std::string name;
    std::vector<std::string> aliases;  ///< Other names that globs match.
    std::string dtype;
    std::vector<int64_t> shape;
    bool trainable = false;
    std::string reason;
    std::string tied_to;  ///< The tensor that this is a copy of, if any.
    int64_t bits = 0;     ///< Of each level of a quantised weight. 0 for any other tensor.
  };

  std::map<std::string, int64_t> opsets;
  std::map<std::string, std::string> metadata;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  Port scores;  ///< What a loss or a head reads by default: the first output, or the scores behind a decision.
  std::vector<int64_t> classes;  ///< The numbers by which the model names those scores, unless they count from 0.
  std::vector<std::string> class_names;  ///< Or the strings.
  std::vector<Tensor> tensors;
  int64_t trainable_parameters = 0;
  std::map<std::string, int> unsupported;  ///< Operators, each with the number of its nodes.
  std::vector<std::string> obstacles;      ///< What else would stop it from training, found by a trial import.
};

/// What a step of training would need on the rank that needs the most.
struct Plan {
  /// In bytes.
  struct Memory {
    int64_t weights = 0;
    int64_t gradients = 0;  ///< Kept from one micro-batch to the next.
    int64_t optimizer = 0;
    int64_t activations = 0;  ///< At the peak, with the gradients that pass through and the kernels' scratch.
    int64_t in_transit = 0;   ///< What collectives read or write, at the same moment.
    int64_t constants = 0;
    int64_t paged = 0;    ///< The most that is in memory at once of what lies in files.
    int64_t process = 0;  ///< The program and the data, as measured while planning. Replicas in one process share it.

    int64_t total() const {
      return weights + gradients + optimizer + activations + in_transit + constants + paged + process;
    }
  };
  struct Collective {
    std::string kind;
    std::string axis;       ///< "data", "tensor" or "pipeline".
    int64_t stage = 0;      ///< The one that starts it.
    std::string reduction;  ///< Empty for all_gather, send and receive.
    int64_t group_size = 0;
    int64_t tensors = 0;
    int64_t bytes = 0;       ///< Of the whole tensors.
    int64_t bytes_sent = 0;  ///< By each member, on average.
    int64_t messages_sent = 0;
    int64_t per_step = 0;
    std::string origin;       ///< What its first tensor is for.
    bool by_library = false;  ///< MPI's or NCCL's own, whose messages are an estimate.
  };

  /// How a weight, and with it its gradient, moments and shards, lies in memory.
  struct Layout {
    struct Part {
      std::string region;             ///< "[0:768, 0:768]"
      std::string order;              ///< The axes from the outermost in; "1:16" is a block of 16 along axis 1.
      std::string creator;            ///< The consumer that asked for it. Empty if none did.
      std::vector<std::string> path;  ///< The operations between the weight and that consumer.
    };
    std::string tensor;
    std::vector<Part> parts;
  };
  /// A kernel that only moves elements.
  struct Copy {
    std::string kind;  ///< "copy", "concat" or "pad".
    std::string type;
    std::string origin;
    int64_t bytes = 0;
    int64_t per_step = 0;
  };

  /// Work that a step is spared, or is not.
  struct Saving {
    std::string kind;  ///< "rows", "prefixes" or "frozen".
    bool applies = false;
    std::string detail;  ///< How much is skipped, or what prevents it.
  };

  /// Where a weight lives in a split model.
  struct Placement {
    std::string tensor;
    int64_t stage = 0;
    std::optional<int64_t> split_axis;
    std::vector<int64_t> split_sizes;  ///< Along that axis, by device.
    std::string reason;                ///< What it is split as, or why it is not.
  };

  int64_t replicas = 1;
  int64_t tensor_parallel = 1;
  int64_t pipeline = 1;
  std::string shard;
  int64_t accumulate = 1;  ///< With `recompute`, as --memory-limit has left it.
  std::string recompute;
  int64_t trainable_parameters = 0;
  Memory memory;
  std::vector<Memory> stages;           ///< The same for each stage of a pipeline.
  std::vector<Collective> collectives;  ///< By stage, in the order in which they start.
  std::vector<Placement> placements;    ///< Empty unless the model is split.
  std::vector<Layout> layouts;
  std::vector<Copy> copies;
  std::vector<Saving> savings;
  std::vector<std::string> slow_paths;  ///< Work that the device does in a much slower way than usual.
};

TrainResult train(const TrainOptions& options, const Observer& observer = {});
Evaluation evaluate(const EvalOptions& options, const Observer& observer = {});
void run(const RunOptions& options, const Observer& observer = {});
/// Takes `train`'s options, but neither allocates the run's memory nor writes anything.
Plan plan(const TrainOptions& options, const Observer& observer = {});
Inspection inspect(const InspectOptions& options);
/// Writes the model that `train` would have written beside this adapter.
void merge(const MergeOptions& options, const Observer& observer = {});

/// This process's rank under mpirun or srun, and otherwise 0.
int64_t rank();
/// Runs `work`. Under mpirun or srun, an exception in any process is thrown in all, instead of leaving them waiting.
void together(const std::function<void()>& work);

/// In order, each with its domain in front unless that is the standard one: "Relu", "com.microsoft.FastGelu".
std::vector<std::string> supportedOperators();
std::string version();

}  // namespace onnxfit
