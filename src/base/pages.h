// Memory that a file stands behind, so that the process need not hold it.
#pragma once

#include <memory>
#include <string>

#include "base/tensor.h"

namespace onnxfit {

/// Zeros, in a file without a name in this folder. Its room on the disk is taken at once, so no later write can fail.
std::shared_ptr<std::byte> mapScratchFile(const std::string& folder, int64_t bytes);

/// TMPDIR or else /var/tmp, unless its files would lie in memory. Empty if neither will do.
std::string folderOnDisk();

/// Hints about a stretch of a mapped file. Pages that are dropped keep their contents, and come back when touched.
void fetchPages(Bytes mapped);
void dropPages(Bytes mapped);

}  // namespace onnxfit
