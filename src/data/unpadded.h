// Files that store sequences without their padding. docs/data.md has the format.
#pragma once

#include "data/arrays.h"

namespace onnxfit {

/// Replaces the values and lengths of each such array by the padded one.
void restorePadding(ArrayFile& file);

}  // namespace onnxfit
