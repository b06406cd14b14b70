#pragma once

#include "base/file.h"
#include "data/arrays.h"

namespace onnxfit {

/// The arrays stay in the mapped file.
void readSafetensors(const std::shared_ptr<const MappedFile>& file, ArrayFile& arrays);

}  // namespace onnxfit
