#include "train/objective.h"

#include <algorithm>

#include "base/error.h"
#include "ir/builder.h"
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
  bool readsEveryPosition = false;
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

Objective::Objective(const ObjectiveContext& context, onnx::Names tensors)
    : tensors_(std::move(tensors)), signature_(context.signatureOf(tensors_)) {
  if (!inputs().records.empty()) return;
  reject("{}: \"{}\" depends on none of the model's inputs, so the data cannot change it. The outputs are {}.",
         context.model.path, tensors_[0], quotedList(context.model.graph.outputNames()));
}

std::string Objective::mask() const {
  // For a model without a mask, the data may still have one under the usual name.
  constexpr const char* kUsualName = "attention_mask";
  if (!facts().tokenAxis) return "";
  const bool hasOwn = std::ranges::any_of(inputs().roles, [](const auto& input) {
    return input.second.role == InputRole::Mask || input.first == kUsualName;
  });
  return hasOwn ? facts().mask : kUsualName;
}

MaskArray Objective::maskIn(const Dataset& data) const {
  const std::string name = mask().empty() ? firstWith(InputRole::Mask, inputs().records, inputs().roles) : mask();
  if (!data.arrays().contains(name) || !data.hasRowPerExample(name) || data.arrays().at(name).rank() != 2) return {};
  return {name, inputs().roles.contains(name) && inputs().roles.at(name).marksPadding};
}

void Objective::addInputs(NamedTensors& arrays, const ArrayFile& file) const {
  const std::string name = mask();
  if (name.empty() || arrays.contains(name) || !file.contains(name)) return;
  arrays[name] =
      within(describeArray(file.path, name), [&] { return convertLosslessly(file.get(name, "the mask"), DType::I64); });
}

Value Objective::realPositions(Value given, int64_t count) const {
  if (!given) return {};
  if (given.rank() != 2 || given.dim(1) < count) {
    reject("\"{}\" has shape {}, which does not fit the model's {} positions. Check --model-output.", mask(),
           toString(given.shape()), count);
  }
  // With a cache, the mask also covers the earlier tokens.
  const Value isZero = equal(sliceAxis(given, 1, given.dim(1) - count, count), 0.0);
  return inputs().roles.contains(mask()) && inputs().roles.at(mask()).marksPadding ? isZero : logicalNot(isZero);
}

Value Objective::realElements(Value output, const Batch& batch) const {
  const Value isReal = batch.inputOf(output.graph(), kIsRealInput);
  const Value given = mask().empty() ? Value() : batch.inputOf(output.graph(), mask());
  if (!given) return isReal;
  const int64_t axis = facts().tokenAxis.value();
  const Value positions = realPositions(given, output.dim(axis < facts().exampleAxis ? axis + 1 : axis));
  return isReal ? positions & unsqueeze(isReal, 1) : positions;
}

void Objective::beginLoss(Value output) {
  if (!isFloat(output.dtype())) {
    reject("the loss needs floats, but the model's output is {}. Choose another with --model-output.",
           toString(output.type()));
  }
  output.graph().setOrigin("the loss");
}

Value Objective::examplesFirst(Value output) const { return moveAxis(output, facts().exampleAxis.value_or(0), 0); }

std::unique_ptr<Objective> makeObjective(ObjectiveContext context) {
  const std::string& name = context.options.loss;
  const LossRow& row = lossNamed(name);
  refuseOptionsOfOtherLosses(row, context.options, context.hasNewHead);
  context.argument = name.substr(name.find(':') + 1);
  return row.make(context);
}

double temperatureOf(const EvalOptions& options) {
  return options.temperature.value_or(options.teacher.empty() ? 0.05 : 2);
}

std::string chooseLabels(const EvalOptions& options, const ArrayFile& file) {
  const std::vector<std::string> usual = wordsOf(lossNamed(options.loss).labels);
  if (usual.empty()) return "";
  if (!options.labels.empty()) return options.labels;
  const auto found = std::ranges::find_if(usual, [&](const std::string& name) { return file.contains(name); });
  return found != usual.end() ? *found : usual[0];
}

bool readsEveryPosition(const EvalOptions& options) { return lossNamed(options.loss).readsEveryPosition; }

}  // namespace onnxfit
