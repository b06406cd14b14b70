#pragma once

#include "base/file.h"
#include "data/arrays.h"

namespace onnxfit {

/// Reads a zip archive of .npy files, stored or compressed, into memory.
void readNpz(const MappedFile& file, ArrayFile& arrays);

/// Writes the file whole or not at all. NumPy has no bfloat16, so such arrays become float32.
void writeNpz(const std::string& path, const NamedTensors& arrays);

}  // namespace onnxfit
