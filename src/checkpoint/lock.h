#pragma once

#include <string>

namespace onnxfit {

/// A run's claim on a checkpoint folder. The kernel holds it, so it ends with the process, however that ends.
class FolderLock {
 public:
  /// Rejects a folder that another run has, also one in this process.
  explicit FolderLock(const std::string& folder);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

  /// False on a file system that has no locks.
  bool isEnforced() const { return isEnforced_; }

 private:
  bool tryToTake();
  bool isStillAtItsPath() const;

  std::string path_;
  int descriptor_ = -1;
  bool isEnforced_ = false;
};

}  // namespace onnxfit
