#include "train/objective.h"

#include <algorithm>

#include "base/error.h"
#include "options/losses.h"
#include "options/table.h"

namespace onnxfit {

#define DECLARE(make, ...) std::unique_ptr<Objective> make(const ObjectiveContext& context);
ONNXFIT_LOSSES(DECLARE)

namespace {

struct LossRow {
  std::unique_ptr<Objective> (*make)(const ObjectiveContext&);
  std::string_view name;
  std::string_view labels;
  std::string_view options;
};

#define ROW(...) {__VA_ARGS__},
constexpr LossRow kLosses[] = {ONNXFIT_LOSSES(ROW)};

const LossRow& lossNamed(const std::string& text) {
  for (const LossRow& row : kLosses) {
    const size_t start = row.name.find(':') + 1;  // Of the argument, or 0 if the loss takes none.
    if (start == 0 ? text == row.name : text.size() > start && text.starts_with(row.name.substr(0, start))) return row;
  }
  if (text.empty()) reject("--loss is missing: choose {}.", lossNames());
  reject("--loss \"{}\" is unknown: choose {}.", text, lossNames());
}

void refuseOptionsOfOtherLosses(const LossRow& chosen, EvalOptions options, bool hasNewHead) {
  for (const Option& option : optionsOf(options)) {
    std::vector<std::string> readers;
    for (const LossRow& row : kLosses) {
      if (std::ranges::count(wordsOf(row.options), option.name) > 0) readers.emplace_back(row.name);
    }
    if (option.isDefault() || readers.empty() || std::ranges::count(readers, chosen.name) > 0) continue;
    if (option.name != "pool")
      reject("{} must be used with --loss {}", spellOptions(option.flag()), listOfAlternatives(readers));
    if (!hasNewHead) reject("--pool must be used with --head or --loss {}", listOfAlternatives(readers));
  }
}

}  // namespace

Objective::Objective(const onnx::Model& model, onnx::Names tensors)
    : tensors_(std::move(tensors)), inputs_(model, tensors_) {
  if (!inputs_.records.empty()) return;
  reject("{}: \"{}\" depends on none of the model's inputs, so the data cannot change it. The outputs are {}.",
         model.path, tensors_[0], quotedList(model.graph.outputNames()));
}

Value Objective::beginLoss(Value output) {
  if (!isFloat(output.dtype())) {
    reject("the loss needs floats, but the model's output is {}. Choose another with --model-output.",
           toString(output.type()));
  }
  output.graph().setOrigin("the loss");
  return output;
}

std::unique_ptr<Objective> makeObjective(const onnx::Model& model, const EvalOptions& options, bool hasNewHead,
                                         const Observer& observer) {
  const LossRow& row = lossNamed(options.loss);
  refuseOptionsOfOtherLosses(row, options, hasNewHead);
  return row.make({model, options, options.loss.substr(options.loss.find(':') + 1), hasNewHead, observer});
}

std::string chooseLabels(const EvalOptions& options, const ArrayFile& file) {
  const std::vector<std::string> usual = wordsOf(lossNamed(options.loss).labels);
  if (usual.empty()) return "";
  if (!options.labels.empty()) return options.labels;
  const auto found = std::ranges::find_if(usual, [&](const std::string& name) { return file.contains(name); });
  return found != usual.end() ? *found : usual[0];
}

}  // namespace onnxfit
