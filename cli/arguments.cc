#include "arguments.h"

#include <CLI/CLI.hpp>
#include <filesystem>

#include "onnxfit/onnxfit.h"
#include "options/table.h"

namespace onnxfit::cli {
namespace {

void declare(CLI::App& command, const Option& option) {
  const auto parse = [option](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) option.parse(text);
    return true;
  };
  CLI::Option* declared =
      option.placeholder.empty()
          ? command.add_flag(option.flag(), *std::get<bool*>(option.field), option.describe())
          : command.add_option(option.flag(), parse, option.describe())->type_name(std::string(option.placeholder));
  declared->group(std::string(option.heading))->required(option.isRequired);
  if (option.isList()) declared->take_all();
}

CLI::App* addCommand(CLI::App& app, const std::string& name, const std::string& description,
                     const std::string& example) {
  return app.add_subcommand(name, description)->footer("Example:\n  onnxfit " + name + " " + example);
}

template <class Options>
CLI::App* addCommand(CLI::App& app, const std::string& name, Options& options, const std::string& description,
                     const std::string& example) {
  CLI::App* command = addCommand(app, name, description, example);
  command->add_option("MODEL", options.model, "The .onnx file. It is never modified")->type_name("")->required();
  for (const Option& option : optionsOf(options)) declare(*command, option);
  return command;
}

std::string asLines(const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items) text += item + "\n";
  return text;
}

void refuseWorkOfPackage(const std::vector<std::string>& words) {
  const auto refuse = [](const std::string& what) {
    throw UserError(what +
                    " comes with onnxfit's Python package. Run pip install 'onnxfit[all]', and use its `onnxfit`.");
  };
  if (!words.empty() && (words[0] == "prepare" || words[0] == "predict")) refuse("`" + words[0] + "`");
  std::error_code ignored;
  if (words.size() > 1 && (words[1].starts_with("hf://") || std::filesystem::is_directory(words[1], ignored)))
    refuse("reading a model from a folder");
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string flag = words[i].substr(0, words[i].find('='));
    const std::string& value = flag == words[i] && i + 1 < words.size() ? words[i + 1] : words[i];
    if (flag == "--task") refuse("--task");
    if (flag == "--out" && words[0] == "train" && value.ends_with('/')) refuse("writing a model to a folder");
    if (flag == "--data" && std::filesystem::is_directory(value, ignored)) refuse("reading a folder of data");
  }
}

}  // namespace

Command parseArguments(int argc, const char* const* argv) {
  CLI::App app;
  app.name("onnxfit")->description(
      "Trains ONNX models: an .onnx file and data go in, and a tuned .onnx file comes out.");
  app.footer("`onnxfit COMMAND --help` lists a command's options. Defaults are in parentheses.");
  app.set_version_flag("--version", "onnxfit " + version());
  app.get_formatter()->column_width(28);
  app.get_formatter()->label("REQUIRED", "");
  app.option_defaults()->take_last();
  app.require_subcommand(0, 1);

  TrainOptions trainOptions;
  EvalOptions evalOptions;
  RunOptions runOptions;
  InspectOptions inspectOptions;
  MergeOptions mergeOptions;
  CLI::App* train = addCommand(app, "train", trainOptions, "Fine-tune a model and write the result",
                               "model.onnx --data train.npz --head classifier:10 --epochs 3 --out tuned.onnx");
  CLI::App* plan =
      addCommand(app, "plan", trainOptions, "Show the memory, collectives and layouts of `train` with the same options",
                 "model.onnx --data train.npz --loss next-token --replicas 64 --shard weights");
  CLI::App* eval = addCommand(app, "eval", evalOptions, "Measure a model's loss and accuracy",
                              "tuned.onnx --data test.npz --loss cross-entropy");
  CLI::App* run =
      addCommand(app, "run", runOptions, "Compute a model's outputs", "tuned.onnx --data inputs.npz --out outputs.npz");
  CLI::App* inspect = addCommand(app, "inspect", inspectOptions,
                                 "Show inputs, outputs, what would train and why, and what is unsupported",
                                 "model.onnx --freeze '*embeddings*'");
  CLI::App* merge = addCommand(app, "merge", mergeOptions, "Write a model with a LoRA adapter merged into it",
                               "model.onnx --adapter adapter.safetensors --out tuned.onnx");
  CLI::App* operators = addCommand(app, "operators", "List the supported ONNX operators", "| grep Conv");
  bool json = false;
  for (CLI::App* command : {plan, eval, inspect}) command->add_flag("--json", json, "Print JSON");

  app.add_subcommand("prepare", "Turn tables, text or images into a data file (comes with the Python package)");
  app.add_subcommand("predict", "Give labels, spans, scores, vectors or text (comes with the Python package)");
  refuseWorkOfPackage({argv + 1, argv + argc});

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
  if (train->parsed()) return {trainOptions};
  if (plan->parsed()) return {PlanRequest{trainOptions}, json};
  if (eval->parsed()) return {evalOptions, json};
  if (run->parsed()) return {runOptions};
  if (inspect->parsed()) return {inspectOptions, json};
  if (merge->parsed()) return {mergeOptions};
  if (operators->parsed()) return {TextRequest{asLines(supportedOperators())}};
  throw UserError("a command is missing: train, plan, eval, run, inspect, merge or operators. See `onnxfit --help`.");
}

}  // namespace onnxfit::cli
