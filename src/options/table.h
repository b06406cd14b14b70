// The rows of onnxfit/option_table.h at run time, each bound to its field of some options.
#pragma once

#include <cfloat>
#include <functional>
#include <map>
#include <string_view>
#include <variant>

#include "onnxfit/options.h"

namespace onnxfit {

inline constexpr int64_t kMostRanks = 1 << 16;

/// What happens if an option differs from that of the checkpoint that a run resumes.
enum class OnResume {
  Free,          ///< Nothing: the option only says how far the run goes, or what it writes.
  Rounding,      ///< Nothing: the result changes only by rounding.
  NewHolds,      ///< The new value holds, with a notice.
  NewMetric,     ///< As NewHolds, and earlier evaluations no longer count.
  SavedHolds,    ///< The checkpoint's value holds, with a notice.
  DataChecked,   ///< The file's contents are compared, and not its path.
  ModelChecked,  ///< The run is refused if other tensors train, or the model's files differ.
  OtherModel,    ///< The run is refused, like the next two. The message names the subject.
  OtherOptimizer,
  OtherRun,
};

/// Whether all ranks of a job must be given the same value. Of a path, only its presence is compared.
enum class Ranks { Same, Own };

/// The first thing that an Engine must make anew when the option changes: its Module, its executables, or neither.
enum class Scope { Module, Step, Run };

/// The numbers that an option takes.
struct Range {
  double low = -DBL_MAX;
  double high = DBL_MAX;
  bool excludesLow = false;
  bool excludesHigh = false;
  const char* noun = "";
};

struct Option {
  using Field = std::variant<bool*, int*, int64_t*, uint64_t*, double*, std::string*, std::optional<int64_t>*,
                             std::optional<double>*, std::vector<double>*, std::vector<std::string>*>;

  std::string flag() const;
  bool isList() const;
  bool isPath() const { return placeholder == "FILE" || placeholder == "DIR"; }
  bool isDefault() const { return text() == defaultText; }
  /// The value, which is empty if there is none.
  std::string text() const;
  /// Sets the value, or adds to a list. Rejects text that is not of the field's type.
  void parse(const std::string& text) const;
  /// The help, with the choices and the default.
  std::string describe() const;
  /// `onResume` in a few words.
  std::string_view resumePolicy() const;

  std::string_view name;
  Field field;
  std::string defaultText;
  std::string_view heading;
  std::string_view placeholder;  ///< Empty if the flag takes no value.
  OnResume onResume;
  Ranks ranks;
  Scope scope;
  std::string help;
  // The further rules.
  Range range;
  std::string_view choices;  ///< The values that it takes, as words.
  std::string_view needs;    ///< It may only be given together with one of these options.
  bool isRequired = false;
};

using Options = std::vector<Option>;

/// The options of each command, in the order of its help.
Options optionsOf(TrainOptions& options);
Options optionsOf(EvalOptions& options);
Options optionsOf(RunOptions& options);
Options optionsOf(InspectOptions& options);
Options optionsOf(MergeOptions& options);

/// Null if there is no such option.
const Option* findOption(const Options& options, std::string_view name);

/// Rejects a value outside its range or its choices.
void checkValues(const Options& options);
/// Rejects an option of this scope, or of an earlier one, that is given without one that it needs.
void checkNeeds(const Options& options, Scope scope);

/// The place of a value among an option's choices, for an enum that lists them in the same order.
size_t choiceIndex(std::string_view option, const std::string& value);

/// Values as text, by name.
using Settings = std::map<std::string, std::string>;

/// The values of the options that pass a test, by flag.
Settings settingsOf(const Options& options, const std::function<bool(const Option&)>& test);
/// Those that ranks must agree on.
Settings sharedSettings(const Options& options);
/// Those of this scope and of the earlier ones.
Settings settingsOf(TrainOptions options, Scope scope);

std::vector<std::string> wordsOf(std::string_view text);
/// "a, b or c"
std::string listOfAlternatives(const std::vector<std::string>& words);
/// The values of `--loss`, listed like that.
std::string lossNames();

}  // namespace onnxfit
