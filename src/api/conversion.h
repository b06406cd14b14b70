// Between the public arrays and our tensors. Nothing here copies elements.
#pragma once

#include "data/arrays.h"
#include "onnxfit/array.h"

namespace onnxfit {

/// `name` stands in messages where a file's path would.
ArrayFile asArrayFile(std::string name, const Arrays& arrays);

Arrays asArrays(const NamedTensors& tensors);

}  // namespace onnxfit
