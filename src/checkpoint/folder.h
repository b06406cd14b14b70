// The folder of a run's checkpoints: which entries count, and how one appears in it whole or not at all.
#pragma once

#include "base/file.h"

namespace onnxfit {

struct SavedStep {
  int64_t step;
  std::string path;
};

/// The published checkpoints, with the most steps first. A missing folder has none.
std::vector<SavedStep> savedStepsIn(const std::string& folder);

/// Tidies up after saves that were killed. No other save may be under way.
void clearInterruptedSaves(const std::string& folder);

/// A checkpoint's own folder while it is being written, under a name that readers ignore. It is removed unless it
/// is published.
class Draft {
 public:
  Draft(std::string folder, int64_t step);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  /// Within the folder. No earlier save had this name, so no machine can take an earlier save's files for its own.
  const std::string& name() const { return name_; }
  /// Makes it the checkpoint of its step, in place of any other. The files in it must have been synced.
  void publish();

 private:
  std::string folder_;
  int64_t step_;
  std::string name_;
};

std::string pathIn(const std::string& folder, std::string_view name);

/// Maps one of a checkpoint's files. It must not be a link, which could lead anywhere.
std::shared_ptr<const MappedFile> mapCheckpointFile(const std::string& path);

/// `path` is one of a checkpoint's files.
[[noreturn]] void rejectDamagedFile(const std::string& path, std::string_view problem);

}  // namespace onnxfit
