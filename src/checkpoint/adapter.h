// LoRA adapters on disk. docs/lora.md gives the format.
#pragma once

#include <optional>

#include "base/file.h"

namespace onnxfit {

/// Where in a model a head sits.
struct HeadSite {
  std::string features;
  std::string replaced;  ///< The result of the last layer that makes way for the head, if any.
  std::string resized;   ///< The result of a Resize behind that layer, which the head repeats, if any.
  bool hasChannelsFirst = false;
  int64_t exampleAxis = 0;
  std::string mask;  ///< The input under which tokens are averaged, if any.
  bool maskMarksPadding = false;
};

/// All that it takes to add the same head again, without any data.
struct SavedHead {
  std::string head;  ///< As `--head` spells it. Likewise `pool` and `--pool`.
  std::string pool;
  std::string source;   ///< The tensor that the head was put on.
  TensorType features;  ///< The head's input, in the batch whose labels had `labelShape`.
  Shape labelShape;
  std::optional<HeadSite> site;  ///< Adapters of release 0.1.0 have none.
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
