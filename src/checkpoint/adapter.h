// LoRA adapters on disk. docs/lora.md gives the format.
#pragma once

#include <optional>

#include "base/file.h"

namespace onnxfit {

/// All that it takes to add the same head again, without any data.
struct SavedHead {
  std::string head;  ///< As `--head` and `--pool` spell them.
  std::string pool;
  std::string source;   ///< The tensor that it was put on.
  TensorType features;  ///< What it reads, and the labels' shape, in one and the same batch.
  Shape labelShape;
};

struct Adapter {
  static Adapter read(const std::string& path, const std::shared_ptr<const MappedFile>& file);
  /// Whole or not at all.
  void write(const std::string& path) const;

  int64_t rank = 0;
  double alpha = 0;
  std::string baseChecksum;  ///< Of the weights that it changes.
  std::optional<SavedHead> head;
  NamedTensors tensors;                              ///< The factors, and any other tensors that were trained.
  std::map<std::string, std::string> modelMetadata;  ///< What the run changed of it, such as the labels' names.
};

}  // namespace onnxfit
