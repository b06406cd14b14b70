#include "keywords.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>

#include "arrays.h"

namespace onnxfit::python {
namespace {

template <class Command>
nb::list describe() {
  // By the alternatives of Option::Field.
  constexpr std::array kTypes = {"bool",         "int", "int", "int", "float", "str", "int", "float", "Sequence[float]",
                                 "Sequence[str]"};
  static_assert(kTypes.size() == std::variant_size_v<Option::Field>);
  Command defaults;
  nb::list rows;
  for (const Option& option : optionsOf(defaults)) {
    rows.append(nb::make_tuple(
        option.flag(), option.placeholder, option.isList(),
        option.isPath() ? (option.isList() ? "Sequence[StrPath]" : "StrPath") : kTypes.at(option.field.index()),
        option.heading, option.describe(), option.resumePolicy(), option.isRequired));
  }
  return rows;
}

}  // namespace

void readKeywords(const nb::dict& given, std::string& model, const Options& options) {
  model = toString(nb::cast<nb::bytes>(given["model"]));
  for (const Option& option : options) {
    const std::string name(option.name);
    if (!given.contains(name)) continue;
    for (const nb::handle text : given[name.c_str()]) option.parse(toString(nb::cast<nb::bytes>(text)));
  }
}

nb::list describeOptions(const std::string& command) {
  if (command == "eval") return describe<EvalOptions>();
  if (command == "run") return describe<RunOptions>();
  if (command == "inspect") return describe<InspectOptions>();
  return command == "merge" ? describe<MergeOptions>() : describe<TrainOptions>();
}

std::string spellAsKeywords(std::string_view wording) {
  std::string text(wording);
  for (size_t start = 0; (start = text.find("--", start)) != text.npos; start += 2) {
    // `onnxfit prepare --like` and the like are commands, and stay so.
    if (std::ranges::count(text.substr(0, start), '`') % 2 == 1) continue;
    const size_t end = std::min(text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-", start), text.size());
    std::string name = text.substr(start + 2, end - start - 2);
    std::ranges::replace(name, '-', '_');
    TrainOptions train;
    RunOptions run;
    if (findOption(optionsOf(train), name) != nullptr || findOption(optionsOf(run), name) != nullptr)
      text.replace(start, end - start, "`" + name + "`");
  }
  return text;
}

}  // namespace onnxfit::python
