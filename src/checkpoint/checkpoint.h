// Checkpoints on disk. docs/checkpoints.md gives the format.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "comm/communicator.h"

namespace onnxfit {

/// How far a run has come.
struct RunPosition {
  int64_t step = 0;     ///< The steps taken.
  int64_t epoch = 0;    ///< The epochs finished.
  int64_t example = 0;  ///< The examples taken in the current epoch.
  int64_t skipped = 0;  ///< The steps that changed nothing. A checkpoint has this among its settings.

  bool operator==(const RunPosition&) const = default;
};

/// Settings by name, as text.
using Settings = std::map<std::string, std::string>;

/// All that a checkpoint holds but the tensors' elements.
struct CheckpointContents {
  RunPosition position;
  /// By topic: "model", "optimizer", "schedule", "random", "data" and others.
  std::map<std::string, Settings> settings;
  /// The tensors' whole types, with their axes in logical order.
  std::map<std::string, TensorType> tensors;
};

/// Adds a checkpoint to a folder. Every replica calls this, with the same contents, and writes a file of its own.
/// `chunkOf` says which stretch of each tensor that file holds, and together they must cover each tensor once.
/// `read` is then called for every tensor in order, on every replica, so it may communicate. It returns that stretch.
void saveCheckpoint(const std::string& folder, const CheckpointContents& contents, Communicator& communicator,
                    const std::function<Chunk(const std::string& name)>& chunkOf,
                    const std::function<Tensor(const std::string& name)>& read);

/// Makes the folder if need be, and rejects one in which no checkpoint could be saved.
void prepareCheckpointFolder(const std::string& folder);

/// Rejects a prepared folder that is not the same one for all replicas, as a save would. Every replica calls this.
void checkCheckpointFolderIsShared(const std::string& folder, Communicator& communicator);

/// A saved checkpoint, which any number of replicas can read.
class Checkpoint {
 public:
  /// The one with the most steps, or none if the folder is missing or holds none.
  static std::optional<Checkpoint> newestIn(const std::string& folder);
  /// Reads checkpoints through, newest first, until one is sound, and sets the damaged ones aside. Returns a sentence
  /// about each of those. If all are damaged, it rejects the newest and changes nothing.
  static std::vector<std::string> setAsideDamagedIn(const std::string& folder);

  const std::string& path() const;
  const CheckpointContents& contents() const;
  /// A stretch of a flattened tensor, as a vector. It reads and checks only the pieces that it needs.
  Tensor read(const std::string& name, Chunk chunk) const;

 private:
  struct State;

  explicit Checkpoint(const std::string& path);
  void checkAllPieces() const;

  std::shared_ptr<State> state_;
};

}  // namespace onnxfit
