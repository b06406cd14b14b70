// LoRA adapters on disk. docs/lora.md gives the format.
#pragma once

#include <optional>

#include "base/file.h"

namespace onnxfit {

/// All that it takes to add the same head again, without any data.
struct SavedHead {
  std::string head;  ///< As `--head` spells it. Likewise `pool` and `--pool`.
  std::string pool;
  std::string source;   ///< The tensor that the head was put on.
  TensorType features;  ///< The head's input, in the batch whose labels had `labelShape`.
  Shape labelShape;
};

struct Adapter {
  static Adapter read(const std::string& path, const std::shared_ptr<const MappedFile>& file);
  /// Writes the file atomically.
  void write(const std::string& path) const;

  int64_t rank = 0;
  double alpha = 0;
  std::string baseChecksum;  ///< Of the weights that the adapter changes.
  std::optional<SavedHead> head;
  NamedTensors tensors;                              ///< The factors, and any other tensors that were trained.
  std::map<std::string, std::string> modelMetadata;  ///< The entries that the run changed, such as the labels' names.
};

}  // namespace onnxfit
