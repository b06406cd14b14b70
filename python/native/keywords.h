// Python's keywords, read into the library's options by the table that the command line uses too.
#pragma once

#include <nanobind/nanobind.h>

#include "options/table.h"

namespace onnxfit::python {

/// `given` has the model's path, and a list of texts for each option that is set. All are bytes.
void readKeywords(const nanobind::dict& given, std::string& model, const Options& options);

template <class Command>
Command fromKeywords(const nanobind::dict& given) {
  Command options;
  readKeywords(given, options.model, optionsOf(options));
  return options;
}

/// The rows of a command's options, with the fields of onnxfit._options.Option.
nanobind::list describeOptions(const std::string& command);

/// Our own wording, with each flag spelt as its keyword.
std::string spellAsKeywords(std::string_view wording);

}  // namespace onnxfit::python
