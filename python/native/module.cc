// onnxfit._native: the library, with options as command lines. The package's Python files make the public API of it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "arrays.h"
#include "gil.h"
#include "listener.h"
#include "reports.h"

namespace onnxfit::python {
namespace {

using CommandLine = std::vector<nb::bytes>;
using Names = std::vector<std::string>;

cli::Command parse(const CommandLine& words) {
  std::vector<const char*> argv = {"onnxfit"};
  for (const nb::bytes& word : words) argv.push_back(word.c_str());
  return cli::parseArguments(static_cast<int>(argv.size()), argv.data());
}

TrainOptions parsePlan(const CommandLine& words) { return std::get<cli::PlanRequest>(parse(words).options).options; }

/// The reports that have many parts come back as the command's JSON.
nb::object execute(const CommandLine& words, nb::handle onStep, bool showsProgress) {
  const auto command = parse(words).options;
  Listener listener;
  const Observer observer = listener.observer();
  if (const auto* options = std::get_if<TrainOptions>(&command)) {
    return listener.follow([&] { return train(*options, observer); }, onStep, showsProgress);
  }
  if (const auto* options = std::get_if<EvalOptions>(&command)) {
    return fromResult(withoutGil([&] { return evaluate(*options, observer); }));
  }
  if (const auto* request = std::get_if<cli::PlanRequest>(&command)) {
    return fromString(withoutGil([&] { return cli::report(plan(request->options, observer), /*json=*/true); }));
  }
  if (const auto* options = std::get_if<InspectOptions>(&command)) {
    return fromString(withoutGil([&] { return cli::report(inspect(*options), /*json=*/true); }));
  }
  if (const auto* options = std::get_if<MergeOptions>(&command)) {
    withoutGil([&] { merge(*options, observer); });
  } else {
    withoutGil([&] { run(std::get<RunOptions>(command), observer); });
  }
  return nb::none();
}

nb::list optionsOf(const std::string& command) {
  nb::list options;
  for (const auto& [flag, placeholder, isRepeatable] : cli::optionsOf(command)) {
    options.append(nb::make_tuple(flag, placeholder, isRepeatable));
  }
  return options;
}

/// Python's Model lets one thread in at a time.
class NativeModel {
 public:
  explicit NativeModel(const CommandLine& words) : NativeModel(parsePlan(words)) {}

  Names inputs() const { return model_.inputs(); }
  int64_t stepsFitted() const { return listener_.stepsHeard(); }
  void setOptions(const CommandLine& words) { model_.setOptions(parsePlan(words)); }

  nb::object fit(nb::handle given, nb::handle givenHeldOut, nb::handle onStep, bool showsProgress) {
    const Data data = toData(given);
    const std::optional<Data> heldOut = givenHeldOut.is_none() ? std::nullopt : std::optional(toData(givenHeldOut));
    return listener_.follow([&] { return model_.fit(data, heldOut); }, onStep, showsProgress);
  }

  nb::object evaluate(nb::handle given) {
    const Data data = toData(given);
    return fromResult(withoutGil([&] { return model_.evaluate(data); }));
  }

  nb::dict predict(nb::handle given, const Names& tensors) {
    const Data data = toData(given);
    return fromArrays(withoutGil([&] { return model_.predict(data, tensors); }));
  }

  void save(const nb::bytes& given) {
    const std::string path = toString(given);
    withoutGil([&] { model_.save(path); });
  }

  nb::object step(const nb::dict& given, std::optional<double> lr) {
    const Arrays batch = toArrays(given);
    return fromResult(withoutGil([&] { return model_.step(batch, lr); }));
  }

  nb::dict gradients(const nb::dict& given, const Names& tensors) {
    const Arrays batch = toArrays(given);
    return fromArrays(withoutGil([&] { return model_.gradients(batch, tensors); }));
  }

  nb::dict weights(const Names& tensors) {
    return fromArrays(withoutGil([&] { return model_.weights(tensors); }));
  }

  void setWeights(const nb::dict& given) {
    const Arrays weights = toArrays(given);
    withoutGil([&] { model_.setWeights(weights); });
  }

 private:
  explicit NativeModel(const TrainOptions& options)
      : model_(withoutGil([&] { return Model(options.model, options, listener_.observer()); })) {}

  Listener listener_;
  Model model_;
};

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object messages = nb::module_::import_("onnxfit._messages");
    const nb::object type = messages.attr(dynamic_cast<const UserError*>(&error) != nullptr ? "UserError" : "Error");
    PyErr_SetObject(type.ptr(), messages.attr("with_keywords")(fromString(error.what())).ptr());
  }
}

}  // namespace

NB_MODULE(_native, module) {
  const auto maybeNone = nb::arg().none();
  // Daemon threads and tracebacks may hold a model until the interpreter has ended.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.def("execute", execute, nb::arg(), maybeNone, nb::arg())
      .def("options_of", optionsOf)
      .def("operators", supportedOperators)
      .def("rank", rank)
      .def("version", version);
  nb::class_<NativeModel>(module, "Model")
      .def(nb::init<const CommandLine&>())
      .def("inputs", &NativeModel::inputs)
      .def("steps_fitted", &NativeModel::stepsFitted)
      .def("set_options", &NativeModel::setOptions)
      .def("fit", &NativeModel::fit, nb::arg(), maybeNone, maybeNone, nb::arg())
      .def("evaluate", &NativeModel::evaluate)
      .def("predict", &NativeModel::predict)
      .def("save", &NativeModel::save)
      .def("step", &NativeModel::step, nb::arg(), maybeNone)
      .def("gradients", &NativeModel::gradients)
      .def("weights", &NativeModel::weights)
      .def("set_weights", &NativeModel::setWeights);
}

}  // namespace onnxfit::python
