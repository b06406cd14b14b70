#pragma once

#include "model/weights.h"

namespace onnxfit {

/// A mask for each weight in which some places never change, by its name: the rows of `--padding-row GLOB:INDEX`, and
/// a converter's padding. A mask broadcasts to its weight. A negative index counts from the end. Of tied copies, it is
/// the original's rows that count.
NamedTensors findPadding(const StoredTensors& tensors, const std::vector<std::string>& paddingRows);

}  // namespace onnxfit
