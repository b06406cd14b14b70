#include "arguments.h"

#include <CLI/CLI.hpp>
#include <array>

#include "onnxfit/onnxfit.h"

namespace onnxfit::cli {
namespace {

/// Drops leading zeros, which CLI11 would take for octal.
std::string asDecimal(std::string number) {
  while (number.size() > 1 && number[0] == '0') number.erase(0, 1);
  return number;
}

/// Declares the options of one command under headings.
class Declarations {
 public:
  Declarations(CLI::App& app, const std::string& name, const std::string& description, const std::string& example)
      : command_(*app.add_subcommand(name, description)) {
    command_.footer("Example:\n  onnxfit " + name + " " + example);
  }

  bool wasGiven() const { return command_.parsed(); }
  void heading(std::string heading) { heading_ = std::move(heading); }

  template <class T>
  CLI::Option* value(const std::string& name, const std::string& placeholder, T& target, const std::string& help) {
    CLI::Option* option = command_.add_option(name, target, help)->type_name(placeholder)->group(heading_);
    return placeholder == "N" || placeholder == "STEPS" ? option->transform(asDecimal) : option;
  }

  void repeatable(const std::string& name, const std::string& placeholder, std::vector<std::string>& target,
                  const std::string& help) {
    value(name, placeholder, target, help + " (repeatable)")->allow_extra_args(false)->take_all();
  }

  void flag(const std::string& name, bool& target, const std::string& help) {
    command_.add_flag(name, target, help)->group(heading_);
  }

  void model(std::string& target) {
    command_.add_option("MODEL", target, "The .onnx file. It is never modified")->type_name("")->required();
  }

 private:
  CLI::App& command_;
  std::string heading_ = "Options";
};

void declareFiles(Declarations& add, CommonOptions& options) {
  add.model(options.model);
  add.value("--data", "FILE", options.data, ".npz or .safetensors, with an array for each input")->required();
  add.value("--adapter", "FILE", options.adapter, "Apply this LoRA adapter to the model");
}

void declareMachine(Declarations& add, CommonOptions& options) {
  add.heading("Machine");
  add.value("--threads", "N", options.threads, "For this process, shared by its replicas (all usable cores)");
  add.value("--device", "NAME", options.device,
            "cpu; cuda, which has not yet run on a GPU; or reference, the slow scalar oracle (cpu)");
  add.value("--precision", "NAME", options.precision, "fp32, or bf16 for large products and their activations (fp32)");
  add.value("--replicas", "N", options.replicas, "Data-parallel copies (1, or as many as mpirun or srun started)");
  add.value("--bucket-mb", "X", options.bucket_mb, "The size of a merged collective in MiB; 0 merges none (25)");
  add.value("--timeout", "SECONDS", options.timeout,
            "End the job once a rank has stalled this long; 0 never does (600)");
}

void declareLoss(Declarations& add, EvalOptions& options) {
  add.heading("Loss");
  add.value("--loss", "NAME", options.loss,
            "cross-entropy, next-token, mse, l1, bce, contrastive, output:NAME or graph:FILE");
  add.value("--labels", "KEY", options.labels, "The array of targets (labels)");
  add.value("--model-output", "NAME", options.model_output,
            "The tensor that the head or loss reads (the first output)");
  add.value("--class-axis", "N", options.class_axis, "The axis of the classes (the last, or 1 if only that fits)");
  add.value("--label-smoothing", "X", options.label_smoothing, "The share of each label that goes to all classes (0)");
  add.value("--class-weights", "X,X,...", options.class_weights, "A weight for each class (1)")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->take_all();
  add.value("--pool", "NAME", options.pool, "How a head or the contrastive loss pools tokens: mean or first (mean)");
  add.value("--temperature", "X", options.temperature, "For contrastive: divides the cosine similarities (0.05)");
}

void declarePadding(Declarations& add, EvalOptions& options) {
  add.flag("--keep-padding", options.keep_padding, "Do not cut batches of text to their longest sequence");
}

void declareWeights(Declarations& add, WeightOptions& options) {
  add.heading("What trains");
  add.repeatable("--train", "GLOB", options.train, "Train only these tensors");
  add.repeatable("--freeze", "GLOB", options.freeze, "Never train these tensors");
}

void declareOptimizer(Declarations& add, OptimizerOptions& options) {
  add.heading("Optimizer");
  add.value("--optimizer", "NAME", options.optimizer,
            "sgd, adam, adamw, lamb, adamax, adagrad, rmsprop or adadelta (adamw)");
  add.value("--lr", "X", options.lr, "Learning rate (1e-4)");
  add.repeatable("--lr-for", "GLOB:X", options.lr_for, "Another learning rate for these tensors");
  add.value("--schedule", "NAME", options.schedule, "constant, linear or cosine (constant)");
  add.value("--warmup", "STEPS", options.warmup, "Steps over which the rate rises (0)");
  add.value("--weight-decay", "X", options.weight_decay, "(0)");
  add.repeatable("--no-decay", "GLOB", options.no_decay, "Except these tensors from weight decay");
  add.value("--clip-norm", "X", options.clip_norm, "Limit the norm of all gradients together (off)");
  add.flag("--skip-nonfinite", options.skip_nonfinite,
           "Skip a step that meets an infinity or NaN, instead of stopping");
  add.flag("--sparse-updates", options.sparse_updates, "Update only the rows of a table that the batch looks up");
  add.value("--momentum", "X", options.momentum, "For sgd and rmsprop (0)");
  add.flag("--nesterov", options.nesterov, "For sgd: Nesterov's form of momentum");
  add.value("--beta1", "X", options.beta1, "For adam, adamw, lamb and adamax (0.9)");
  add.value("--beta2", "X", options.beta2, "For the same (0.999)");
  add.value("--rho", "X", options.rho, "How slowly the squares fade, for rmsprop (0.99) and adadelta (0.9)");
  add.value("--eps", "X", options.eps, "(1e-8; 1e-6 for lamb and adadelta; 1e-10 for adagrad)");
  add.flag("--no-bias-correction", options.no_bias_correction, "For the Adam family: use the moments as they are");
  add.value("--max-weight-norm", "X", options.max_weight_norm,
            "For lamb: cap the weight's norm in the trust ratio (off)");
}

void declareSharding(Declarations& add, ShardOptions& options) {
  add.value("--shard", "LEVEL", options.shard, "What replicas divide: none, optimizer, gradients or weights (none)");
  add.value("--shard-min-elements", "N", options.shard_min_elements, "Smaller tensors stay whole (8192)");
  add.value("--shard-group", "N", options.shard_group, "Replicas that share one copy (all)");
  add.value("--tensor-parallel", "N", options.tensor_parallel, "Devices that split each layer (1)");
  add.value("--pipeline", "N", options.pipeline, "Stages that the layers are divided into (1)");
}

void declareLora(Declarations& add, TrainOptions& options) {
  add.heading("LoRA");
  add.value("--lora", "N", options.lora, "Freeze the model, and train changes of this rank to its linear layers");
  add.value("--lora-alpha", "X", options.lora_alpha, "The changes are scaled by this over the rank (the rank)");
  add.repeatable("--lora-target", "GLOB", options.lora_target, "Change only these layers (all but the last)");
  add.value("--adapter-out", "FILE", options.adapter_out,
            "Write what was trained as an adapter; --out is then optional");
}

void declareTrain(Declarations& add, TrainOptions& options) {
  declareFiles(add, options);
  add.value("--out", "FILE", options.out, "Where to write the tuned .onnx");
  declareLoss(add, options);
  declareWeights(add, options);
  add.value("--head", "KIND:N", options.head, "classifier:N or regressor:N: a new last layer, output as \"logits\"");
  add.value("--batch-norm", "MODE", options.batch_norm, "Its statistics: frozen, update, or as exported (exported)");
  add.repeatable("--padding-row", "GLOB:INDEX", options.padding_row, "Keep this row of these tables fixed");
  add.value("--dropout", "P", options.dropout, "Add it on attention, on residual branches and before the head (0)");
  declareLora(add, options);
  declareOptimizer(add, options);
  add.heading("Batches");
  add.value("--batch-size", "N", options.batch_size, "Examples per optimizer step (32)");
  add.value("--accumulate", "N", options.accumulate, "Split each batch into N micro-batches, to save memory (1)");
  add.value("--epochs", "N", options.epochs, "Passes over the data (1)");
  add.value("--steps", "N", options.steps, "Overrides --epochs: the data repeats as needed");
  add.value("--seed", "N", options.seed, "For shuffling, dropout and new weights (0)")
      ->check(CLI::NonNegativeNumber.description(""));
  add.flag("--no-shuffle", options.no_shuffle, "Take the examples in the file's order");
  declarePadding(add, options);
  add.heading("Memory");
  add.value("--recompute", "WHAT", options.recompute,
            "What the backward pass computes again: none, cheap or all (cheap)");
  add.value("--memory-limit", "SIZE", options.memory_limit,
            "Such as 4GB: picks --accumulate and --recompute to fit (none)");
  add.heading("Checkpoints");
  add.value("--checkpoint", "DIR", options.checkpoint, "Save the run in this folder, at its end at least");
  add.value("--checkpoint-every", "STEPS", options.checkpoint_every, "Save this often too");
  add.value("--keep", "N", options.keep, "Remove all but the newest N checkpoints; 0 keeps all (3)");
  add.flag("--resume", options.resume, "Continue from the folder's newest checkpoint, on any number of replicas");
  add.heading("Reports");
  add.value("--eval-data", "FILE", options.eval_data, "Held-out data, evaluated after each epoch and at the end");
  add.value("--eval-every", "STEPS", options.eval_every, "Evaluate this often, instead of after each epoch");
  add.value("--early-stopping", "N", options.early_stopping, "Stop once N evaluations in a row fail to improve");
  add.flag("--keep-best", options.keep_best, "Write the weights of the best evaluation, instead of the last");
  add.value("--monitor", "WHAT", options.monitor, "What those two go by: loss or accuracy (loss)");
  add.value("--log", "FILE", options.log, "Write a line of JSON for each step");
  add.value("--tensorboard", "DIR", options.tensorboard, "Write the run's curves to this folder, for TensorBoard");
  add.value("--report", "FILE", options.report, "Write a page of HTML with the run's curves and options");
  add.flag("--profile", options.profile, "Print the time spent in each kind of kernel and each ONNX node");
  add.value("--trace", "FILE", options.trace, "Write a timeline of the first steps, as JSON that Perfetto opens");
  declareMachine(add, options);
  declareSharding(add, options);
  add.value("--layouts", "WHICH", options.layouts,
            "What gets the layout that its readers want: all, activations or none (all)");
}

std::string asLines(const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items) text += item + "\n";
  return text;
}

/// Declares the commands in `app`, which can only be looked at afterwards, and reads the command line.
Command parseWith(CLI::App& app, int argc, const char* const* argv) {
  app.name("onnxfit")->description(
      "Trains ONNX models: an .onnx file and data go in, and a tuned .onnx file comes out.");
  app.footer("`onnxfit COMMAND --help` lists a command's options. Defaults are in parentheses.");
  app.set_version_flag("--version", "onnxfit " + version());
  app.get_formatter()->column_width(28);
  app.get_formatter()->label("REQUIRED", "");
  app.option_defaults()->take_last();
  app.require_subcommand(0, 1);
  bool json = false;

  TrainOptions trainOptions;
  Declarations train(app, "train", "Fine-tune a model and write the result",
                     "model.onnx --data train.npz --head classifier:10 --epochs 3 --out tuned.onnx");
  declareTrain(train, trainOptions);

  Declarations plan(app, "plan", "Show the memory, collectives and layouts of `train` with the same options",
                    "model.onnx --data train.npz --loss next-token --replicas 64 --shard weights");
  plan.flag("--json", json, "Print JSON");
  declareTrain(plan, trainOptions);

  EvalOptions evalOptions;
  Declarations eval(app, "eval", "Measure a model's loss and accuracy",
                    "tuned.onnx --data test.npz --loss cross-entropy");
  declareFiles(eval, evalOptions);
  eval.value("--batch-size", "N", evalOptions.batch_size, "Examples computed at once (32)");
  declarePadding(eval, evalOptions);
  eval.flag("--json", json, "Print JSON");
  declareLoss(eval, evalOptions);
  declareMachine(eval, evalOptions);

  RunOptions runOptions;
  Declarations run(app, "run", "Compute a model's outputs", "tuned.onnx --data inputs.npz --out outputs.npz");
  declareFiles(run, runOptions);
  run.value("--out", "FILE", runOptions.out, "Where to write the outputs, as .npz")->required();
  run.value("--batch-size", "N", runOptions.batch_size, "Examples computed at once (the arrays are fed whole)");
  run.flag("--per-replica", runOptions.per_replica,
           "Every input and output has an entry for each replica on its first axis");
  declareMachine(run, runOptions);

  InspectOptions inspectOptions;
  Declarations inspect(app, "inspect", "Show inputs, outputs, what would train and why, and what is unsupported",
                       "model.onnx --freeze '*embeddings*'");
  inspect.model(inspectOptions.model);
  inspect.flag("--json", json, "Print JSON");
  declareWeights(inspect, inspectOptions);

  MergeOptions mergeOptions;
  Declarations merge(app, "merge", "Write a model with a LoRA adapter merged into it",
                     "model.onnx --adapter adapter.safetensors --out tuned.onnx");
  merge.model(mergeOptions.model);
  merge.value("--adapter", "FILE", mergeOptions.adapter, "What `train --adapter-out` wrote")->required();
  merge.value("--out", "FILE", mergeOptions.out, "Where to write the merged .onnx")->required();

  const Declarations operators(app, "operators", "List the supported ONNX operators", "| grep Conv");

  app.add_subcommand("prepare", "Turn tables, text or images into a data file (comes with the Python package)");
  if (argc > 1 && std::string_view(argv[1]) == "prepare") {
    throw UserError("`prepare` comes with onnxfit's Python package. Install that with pip, and use its `onnxfit`.");
  }

  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForVersion& request) {
    return {TextRequest{std::string(request.what()) + "\n"}};
  } catch (const CLI::Success&) {
    return {TextRequest{app.help()}};
  } catch (const CLI::ParseError& error) {
    const std::string command = app.get_subcommands().empty() ? "" : app.get_subcommands()[0]->get_name() + " ";
    throw UserError(std::string(error.what()) + ". See `onnxfit " + command + "--help`.");
  }
  if (train.wasGiven()) return {trainOptions};
  if (plan.wasGiven()) return {PlanRequest{trainOptions}, json};
  if (eval.wasGiven()) return {evalOptions, json};
  if (run.wasGiven()) return {runOptions};
  if (inspect.wasGiven()) return {inspectOptions, json};
  if (merge.wasGiven()) return {mergeOptions};
  if (operators.wasGiven()) return {TextRequest{asLines(supportedOperators())}};
  throw UserError("a command is missing: train, plan, eval, run, inspect, merge or operators. See `onnxfit --help`.");
}

}  // namespace

Command parseArguments(int argc, const char* const* argv) {
  CLI::App app;
  return parseWith(app, argc, argv);
}

std::vector<OptionDescription> optionsOf(const std::string& command) {
  CLI::App app;
  const std::array argv = {"onnxfit", "--version"};
  parseWith(app, argv.size(), argv.data());
  std::vector<OptionDescription> options;
  for (const CLI::Option* option : app.get_subcommand(command)->get_options()) {
    if (option->get_positional() || option->get_name() == "--help") continue;
    const std::string type = option->get_type_name();
    options.push_back({option->get_name(), option->get_expected_min() == 0 ? "" : type.substr(0, type.find(':')),
                       option->get_multi_option_policy() == CLI::MultiOptionPolicy::TakeAll});
  }
  return options;
}

}  // namespace onnxfit::cli
