// The folder of a run's checkpoints: which entries count, and how one appears in it whole or not at all.
#pragma once

#include "base/file.h"
#include "onnxfit/error.h"

namespace onnxfit {

struct SavedStep {
  int64_t step;
  std::string path;
};

/// The published checkpoints, with the most steps first. A missing folder has none.
std::vector<SavedStep> savedStepsIn(const std::string& folder);

/// Tidies up after saves that were killed. No other save may be under way.
void clearInterruptedSaves(const std::string& folder);

/// Removes all but the `count` with the most steps. No save may be under way.
void keepNewest(const std::string& folder, int64_t count);

/// Gives a damaged checkpoint a name under which it is neither read nor removed, and returns that path.
std::string setAside(const std::string& folder, const SavedStep& damaged);

/// A checkpoint's own folder while it is being written, under a name that readers ignore. It is removed unless it
/// is published.
class Draft {
 public:
  Draft(std::string folder, int64_t step);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  /// The draft's name in the folder. It is unique, so no machine can take an earlier save's files for this one's.
  const std::string& name() const { return name_; }
  /// Makes the draft the checkpoint of its step, in place of any other. Its files must have been synced.
  void publish();

 private:
  std::string folder_;
  int64_t step_;
  std::string name_;
};

std::string pathIn(const std::string& folder, std::string_view name);
std::string pathOfStep(const std::string& folder, int64_t step);

/// Maps one of a checkpoint's files. It must not be a link, which could lead anywhere.
std::shared_ptr<const MappedFile> mapCheckpointFile(const std::string& path);

/// What `rejectDamagedFile` throws.
class DamagedCheckpoint : public UserError {
 public:
  DamagedCheckpoint(const std::string& finding, const std::string& cure)
      : UserError(finding + ". " + cure), findingLength_(finding.size()) {}

  /// The message, without its advice on what to do.
  std::string_view finding() const { return {what(), findingLength_}; }

 private:
  size_t findingLength_;
};

/// `path` is one of a checkpoint's files.
[[noreturn]] void rejectDamagedFile(const std::string& path, std::string_view problem);

}  // namespace onnxfit
