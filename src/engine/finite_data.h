#pragma once

#include "compile/module.h"

namespace onnxfit {

/// Reads the data through, and describes its first NaN or infinity that would spoil a step. Empty if there is none.
/// Those that the graph deals with are passed over: a mask's -infinity, or a NaN that it tests for or replaces.
std::string findNonFinite(const Module& module, const Dataset& data, const ArrayFile& file);

}  // namespace onnxfit
