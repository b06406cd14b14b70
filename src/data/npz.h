#pragma once

#include "base/file.h"
#include "data/arrays.h"

namespace onnxfit {

/// Reads a zip archive of .npy files, stored or compressed, and checks it for damage. Large arrays that are
/// stored as we would have them in memory stay in the mapped file.
void readNpz(const std::shared_ptr<const MappedFile>& file, ArrayFile& arrays);

/// Writes the file whole or not at all. NumPy has no bfloat16, so such arrays become float32.
void writeNpz(const std::string& path, const NamedTensors& arrays);

}  // namespace onnxfit
