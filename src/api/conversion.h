// Between the public arrays and our tensors. Nothing here copies elements.
#pragma once

#include "data/loader.h"
#include "onnxfit/model.h"

namespace onnxfit {

/// The dtype under which Python passes an array of strings, as their codes.
inline constexpr const char* kCodesOfStrings = "codes of strings";

/// `name` stands in messages where a file's path would.
ArrayFile asArrayFile(std::string name, const Arrays& arrays);

/// `data` must outlive the result.
Source asSource(std::string name, const Data& data);

Arrays asArrays(const NamedTensors& tensors);

}  // namespace onnxfit
