// onnxfit._native: the library. The package's Python files make the public API of it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "api/task_support.h"
#include "arrays.h"
#include "base/checksum.h"
#include "base/error.h"
#include "base/printable.h"
#include "gil.h"
#include "keywords.h"
#include "listener.h"
#include "reports.h"

namespace onnxfit::python {
namespace {

using Names = std::vector<std::string>;

nb::object trainFiles(const nb::dict& keywords, const nb::dict& catalogs, nb::handle onStep, bool showsProgress) {
  const auto options = fromKeywords<TrainOptions>(keywords);
  const Opener open = toOpener(catalogs);
  Listener listener;
  return listener.follow([&] { return trainOn(open, options, listener.observer()); }, onStep, showsProgress);
}

/// Calls one of the other commands, without the GIL.
template <class Command, class Result>
Result execute(Result (*command)(const Command&, const Observer&), const nb::dict& keywords) {
  const auto options = fromKeywords<Command>(keywords);
  Listener listener;
  return withoutGil([&] { return command(options, listener.observer()); });
}

template <class Command, class Result>
Result execute(Result (*command)(const Opener&, const Command&, const Observer&), const nb::dict& keywords,
               const nb::dict& catalogs) {
  const auto options = fromKeywords<Command>(keywords);
  const Opener open = toOpener(catalogs);
  Listener listener;
  return withoutGil([&] { return command(open, options, listener.observer()); });
}

nb::object stringCodes(const std::vector<nb::bytes>& strings) {
  Names texts;
  for (const nb::bytes& text : strings) texts.push_back(toString(text));
  return fromArrays(asArrays({{"codes", codesOfStrings(texts, {std::ssize(texts)})}}))["codes"];
}

/// Calls a function of paths, without the GIL.
template <class... Paths>
auto onPaths(auto function) {
  return [=](const Paths&... paths) { withoutGil(std::bind_front(function, toString(paths)...)); };
}

Inspection inspectFile(const InspectOptions& options, const Observer& /*observer*/) { return inspect(options); }

/// The reports that have many parts come back as the command prints them.
template <class Report>
nb::object asPrinted(const Report& report, bool asJson = true) {
  return fromString(cli::report(report, asJson));
}

/// Python's Model lets one thread in at a time.
class NativeModel {
 public:
  explicit NativeModel(const nb::dict& keywords) : NativeModel(fromKeywords<TrainOptions>(keywords)) {}

  Names inputs() const { return model_.inputs(); }
  int64_t stepsFitted() const { return listener_.stepsHeard(); }
  void setOptions(const nb::dict& keywords) { model_.setOptions(fromKeywords<TrainOptions>(keywords)); }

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
    PyErr_SetObject(type.ptr(), fromString(error.what()).ptr());
  }
}

}  // namespace

NB_MODULE(_native, module) {
  const auto maybeNone = nb::arg().none();
  // Daemon threads and tracebacks may hold a model until the interpreter has ended.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  spellOptions = spellAsKeywords;
  prepareForForks();
  module.def("train", trainFiles, nb::arg(), nb::arg(), maybeNone, nb::arg())
      .def("evaluate", [](const nb::dict& keywords,
                          const nb::dict& catalogs) { return fromResult(execute(evaluateOn, keywords, catalogs)); })
      .def("evaluate_each", [](const nb::dict& keywords) { return fromArrays(execute(evaluateEach, keywords)); })
      .def("join_files", onPaths<nb::bytes, nb::bytes, nb::bytes>(joinFiles))
      .def("transfer_weights", onPaths<nb::bytes, nb::bytes, nb::bytes, nb::bytes>(transferWeights))
      .def("scores_shape",
           [](const nb::dict& keywords, const nb::dict& examples) {
             return scoresShape(fromKeywords<TrainOptions>(keywords), toArrays(examples));
           })
      .def("read_layers", [](const nb::bytes& path) { return fromArrays(readLayers(toString(path))); })
      .def("string_codes", stringCodes)
      .def("is_launched", isLaunched)
      .def("spell_as_flags", [] { spellOptions = [](std::string_view text) { return std::string(text); }; })
      .def("run", [](const nb::dict& keywords) { execute(run, keywords); })
      .def("merge", [](const nb::dict& keywords) { execute(merge, keywords); })
      .def("plan", [](const nb::dict& keywords, const nb::dict& catalogs,
                      bool asJson) { return asPrinted(execute(planOn, keywords, catalogs), asJson); })
      .def("inspect", [](const nb::dict& keywords) { return asPrinted(execute(inspectFile, keywords)); })
      .def("options_of", describeOptions)
      .def("operators", supportedOperators)
      .def("printable", [](const nb::bytes& text) { return printable(toString(text)); })
      .def("rank", rank)
      .def("version", version);
  nb::class_<NativeModel>(module, "Model")
      .def(nb::init<const nb::dict&>())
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
