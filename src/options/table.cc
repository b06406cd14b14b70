#include "options/table.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <iterator>
#include <sstream>

#include "base/error.h"
#include "options/losses.h"

namespace onnxfit {
namespace {

Range atLeast(double low) { return {low}; }
Range above(double low, double high = DBL_MAX) { return {low, high, true}; }
Range between(double low, double high, const char* noun = "") { return {low, high, false, false, noun}; }
Range belowOne() { return {0, 1, false, true}; }

std::string toString(const Range& range) {
  const std::string low = fmt::format("{} {}", range.excludesLow ? "above" : "at least", range.low);
  if (range.high >= DBL_MAX) return low == "at least 0" ? "0 or more" : low;
  return range.excludesHigh ? fmt::format("{} and below {}", low, range.high)
                            : fmt::format("{}from {} to {}", range.noun, range.low, range.high);
}

// Each of the next three families has a form for single values, optional ones and lists.

template <class T>
std::string textOf(const T& value) {
  return fmt::format("{}", value);
}
template <class T>
std::string textOf(const std::optional<T>& value) {
  return value ? textOf(*value) : "";
}
template <class T>
std::string textOf(const std::vector<T>& values) {
  return fmt::format("{}", fmt::join(values, " "));
}

template <class T>
bool read(std::string_view text, T& value) {
  if constexpr (std::is_same_v<T, std::string>) {
    value = text;
    return true;
  } else if constexpr (std::is_same_v<T, bool>) {
    value = text == "true";
    return value || text == "false";
  } else {
    while (text.starts_with('+') || text.starts_with(' ')) text.remove_prefix(1);
    const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
    return error == std::errc() && end == text.end();
  }
}
template <class T>
bool read(std::string_view text, std::optional<T>& value) {
  return read(text, value.emplace());
}
template <class T>
bool read(std::string_view text, std::vector<T>& values) {
  const size_t comma = std::is_arithmetic_v<T> ? text.find(',') : text.npos;
  return read(text.substr(0, comma), values.emplace_back()) &&
         (comma == text.npos || read(text.substr(comma + 1), values));
}

template <class T>
bool isWithin(const Range& range, const T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    const auto x = static_cast<double>(value);
    return (range.excludesLow ? x > range.low : x >= range.low) &&
           (range.excludesHigh ? x < range.high : x <= range.high);
  }
  return true;
}
template <class T>
bool isWithin(const Range& range, const std::optional<T>& value) {
  return !value || isWithin(range, *value);
}
template <class T>
bool isWithin(const Range& range, const std::vector<T>& values) {
  return std::ranges::all_of(values, [&](const T& value) { return isWithin(range, value); });
}

size_t findChoice(const Option& option, const std::string& value) {
  const std::vector<std::string> choices = wordsOf(option.choices);
  const auto found = std::ranges::find(choices, value);
  if (found != choices.end()) return found - choices.begin();
  reject("{} must be {}, not \"{}\"", spellOptions(option.flag()), listOfAlternatives(choices), value);
}

#define ROW(type, id, initial, placeholder_, onResume_, ranks_, scope_, help_, ...) \
  rows.push_back({.name = #id,                                                      \
                  .field = &options.id,                                             \
                  .defaultText = textOf([]() -> type { return initial; }()),        \
                  .heading = heading,                                               \
                  .placeholder = placeholder_,                                      \
                  .onResume = OnResume::onResume_,                                  \
                  .ranks = Ranks::ranks_,                                           \
                  .scope = Scope::scope_,                                           \
                  .help = help_,                                                    \
                  __VA_ARGS__});
#define SECTION(title, Part, LIST)                                                                \
  if constexpr ([[maybe_unused]] const char* heading = title; std::is_base_of_v<Part, Command>) { \
    LIST(ROW)                                                                                     \
  }

template <class Command>
Options rowsOf(Command& options) {
  Options rows;
  SECTION("Files", CommonOptions, ONNXFIT_FILE_OPTIONS)
  SECTION("Files", TrainOptions, ONNXFIT_OUTPUT_OPTIONS)
  SECTION("Files", MergeOptions, ONNXFIT_MERGE_OPTIONS)
  SECTION("Files", CommonOptions, ONNXFIT_PLUGIN_OPTIONS)
  SECTION("Files", MergeOptions, ONNXFIT_PLUGIN_OPTIONS)
  SECTION("Files", InspectOptions, ONNXFIT_PLUGIN_OPTIONS)
  SECTION("Outputs", RunOptions, ONNXFIT_RUN_OPTIONS)
  SECTION("Loss", EvalOptions, ONNXFIT_LOSS_OPTIONS)
  SECTION("What trains", WeightOptions, ONNXFIT_WEIGHT_OPTIONS)
  SECTION("What trains", TrainOptions, ONNXFIT_LAYER_OPTIONS)
  SECTION("LoRA", TrainOptions, ONNXFIT_LORA_OPTIONS)
  SECTION("Optimizer", OptimizerOptions, ONNXFIT_OPTIMIZER_OPTIONS)
  SECTION("Batches", EvalOptions, ONNXFIT_BATCH_OPTIONS)
  SECTION("Batches", TrainOptions, ONNXFIT_EPOCH_OPTIONS)
  SECTION("Memory", TrainOptions, ONNXFIT_MEMORY_OPTIONS)
  SECTION("Checkpoints", TrainOptions, ONNXFIT_CHECKPOINT_OPTIONS)
  SECTION("Reports", TrainOptions, ONNXFIT_REPORT_OPTIONS)
  SECTION("Machine", CommonOptions, ONNXFIT_MACHINE_OPTIONS)
  SECTION("Machine", ShardOptions, ONNXFIT_SHARD_OPTIONS)
  return rows;
}

}  // namespace

Options optionsOf(TrainOptions& options) { return rowsOf(options); }
Options optionsOf(EvalOptions& options) { return rowsOf(options); }
Options optionsOf(RunOptions& options) { return rowsOf(options); }
Options optionsOf(InspectOptions& options) { return rowsOf(options); }
Options optionsOf(MergeOptions& options) { return rowsOf(options); }

std::string Option::flag() const {
  std::string flag = "--" + std::string(name);
  std::ranges::replace(flag, '_', '-');
  return flag;
}

bool Option::isList() const {
  return std::holds_alternative<std::vector<std::string>*>(field) ||
         std::holds_alternative<std::vector<double>*>(field);
}

std::string Option::text() const {
  return std::visit([](const auto* value) { return textOf(*value); }, field);
}

void Option::parse(const std::string& text) const {
  if (std::visit([&](auto* value) { return read(text, *value); }, field)) return;
  const bool isWhole = placeholder == "N" || placeholder == "STEPS";
  reject("{} must be a {}number{}, not \"{}\"", spellOptions(flag()), isWhole ? "whole " : "",
         std::holds_alternative<uint64_t*>(field) ? " of at least 0" : "", text);
}

std::string Option::describe() const {
  std::string text = help;
  if (!choices.empty()) text += ": " + listOfAlternatives(wordsOf(choices));
  if (!defaultText.empty() && !placeholder.empty()) text += " (" + defaultText + ")";
  return std::holds_alternative<std::vector<std::string>*>(field) ? text + " (repeatable)" : text;
}

std::string_view Option::resumePolicy() const {
  constexpr std::array kWords = {"free",     "rounding", "new value", "new metric", "saved value",
                                 "contents", "weights",  "refused",   "refused",    "refused"};
  return kWords.at(static_cast<size_t>(onResume));
}

const Option* findOption(const Options& options, std::string_view name) {
  const auto found = std::ranges::find(options, name, &Option::name);
  return found == options.end() ? nullptr : &*found;
}

void checkValues(const Options& options) {
  for (const Option& option : options) {
    if (!option.choices.empty()) findChoice(option, option.text());
    if (std::visit([&](const auto* value) { return isWithin(option.range, *value); }, option.field)) continue;
    reject("{} must be {}, not {}", spellOptions(option.flag()),
           option.range.low > -DBL_MAX ? toString(option.range) : "finite", option.text());
  }
}

void checkNeeds(const Options& options, Scope scope) {
  for (const Option& option : options) {
    if (option.scope > scope || option.needs.empty() || option.isDefault()) continue;
    std::vector<std::string> lacking;
    for (const std::string& name : wordsOf(option.needs)) {
      const Option& other = *findOption(options, name);
      if (other.isDefault()) lacking.push_back(fmt::format("{} {}", spellOptions(other.flag()), other.placeholder));
    }
    if (lacking.size() < wordsOf(option.needs).size()) continue;
    reject("{} must be used with {}", spellOptions(option.flag()), listOfAlternatives(lacking));
  }
}

size_t choiceIndex(std::string_view option, const std::string& value) {
  TrainOptions defaults;
  return findChoice(*findOption(optionsOf(defaults), option), value);
}

Settings settingsOf(const Options& options, const std::function<bool(const Option&)>& test) {
  Settings settings;
  for (const Option& option : options) {
    if (test(option)) settings[option.flag()] = option.text();
  }
  return settings;
}

Settings sharedSettings(const Options& options) {
  Settings settings;
  for (const Option& option : options) {
    if (option.ranks == Ranks::Own) continue;
    settings[option.flag()] = option.isPath() && !option.isDefault() ? "a path" : option.text();
  }
  return settings;
}

Settings settingsOf(TrainOptions options, Scope scope) {
  return settingsOf(optionsOf(options), [&](const Option& option) { return option.scope <= scope; });
}

std::vector<std::string> wordsOf(std::string_view text) {
  std::istringstream words{std::string(text)};
  return {std::istream_iterator<std::string>(words), {}};
}

std::string listOfAlternatives(const std::vector<std::string>& words) {
  if (words.size() == 1) return words[0];
  return fmt::format("{} or {}", fmt::join(words.begin(), words.end() - 1, ", "), words.back());
}

std::string lossNames() {
#define NAME(make, name, ...) name,
  return listOfAlternatives({ONNXFIT_LOSSES(NAME)});
}

}  // namespace onnxfit
