#pragma once

#include "model/weights.h"

namespace onnxfit {

/// The rows that `--padding-row GLOB:INDEX` keeps fixed, by the name of their table. A negative index counts from the
/// end. Of tied copies, it is the original's rows that count.
std::map<std::string, Ints> findPaddingRows(const StoredTensors& tensors, const std::vector<std::string>& requests);

}  // namespace onnxfit
