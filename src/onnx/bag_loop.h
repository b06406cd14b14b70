// The Loop that PyTorch's exporters write for an embedding bag. It slices a flat list at each pair of offsets, so
// unrolling it would take a compile for every batch.
#pragma once

#include "onnx/model.h"

namespace onnxfit::onnx {

/// Bag i pools the rows from offsets[i] up to offsets[i + 1]. The strings are names of tensors.
struct BagLoop {
  enum class Pooling { Sum, Mean, Max };

  Pooling pooling;
  std::string count;  ///< Of bags.
  std::string offsets;
  std::string rows;
  std::string indices;  ///< If not empty, `rows` is a table in which these are looked up.
  std::string weights;  ///< If not empty, a factor for each row.
  /// Which of two outputs holds the bags, if they are a sequence. It is only ever concatenated.
  std::optional<size_t> sequenceOutput;

  /// Rows whose entry of `ids` is `index` do not count. A negative id counts back from `tableSize`.
  struct Padding {
    std::string ids;
    std::string tableSize;
    std::string index;
  };
  std::optional<Padding> padding;
};

std::optional<BagLoop> findBagLoop(const GraphRecord& graph, const NodeRecord& loop);

}  // namespace onnxfit::onnx
