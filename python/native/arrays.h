// Between Python's arrays and the library's. Call these with the GIL; what they return can be used without it.
#pragma once

#include <nanobind/nanobind.h>

#include "api/conversion.h"

namespace onnxfit::python {

namespace nb = nanobind;

/// Shares the memory of each array that is contiguous.
Arrays toArrays(const nb::dict& arrays);

/// From a path in bytes, a dict of arrays, or a function that starts a pass over such dicts and the pass's length.
Data toData(nb::handle data);

/// Opens the paths that are keys of the dict as the `Catalog`s of onnxfit._catalog that are its values.
Opener toOpener(const nb::dict& catalogs);

/// NumPy arrays, which take the memory over.
nb::dict fromArrays(const Arrays& arrays);

inline std::string toString(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
/// Names and messages come from files, and need not be valid UTF-8.
nb::object fromString(const std::string& text);

}  // namespace onnxfit::python
