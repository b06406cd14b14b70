// The folder in which a run without `--checkpoint` saves itself, until it has written its outputs.
#pragma once

#include <string>

namespace onnxfit {

std::string autosaveFolderOf(const std::string& output);

/// Makes the folder, for this user alone. If an earlier run has left checkpoints there, they are first moved to another
/// name, which is returned. Rejects a folder that another run is using.
std::string makeAutosaveFolder(const std::string& folder);

/// Removes the checkpoints, and the folder if that leaves it empty. A failure leaves them, and is no error.
void removeAutosaveFolder(const std::string& folder);

}  // namespace onnxfit
