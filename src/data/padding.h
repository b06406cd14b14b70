// Cutting the padding off the end of a batch of sequences.
#pragma once

#include "data/batch.h"
#include "onnx/model.h"

namespace onnxfit {

class Dataset;

/// A label that the cross-entropy losses skip.
inline constexpr int64_t kIgnoredLabel = -100;

/// Where the examples of a data set seem to end. Only `confirmPadding` can tell whether the model agrees.
struct Padding {
  std::set<std::string> arrays;  ///< The arrays that have the tokens on their second axis.
  std::set<std::string> masks;   ///< Of those arrays, like the next.
  std::string labels;
  int64_t paddedLength = 0;
  Ints lengths;  ///< Of each example. Empty if there is nothing to cut.

  /// The arrays that show where examples end. Either may be absent.
  struct Clues {
    std::string mask;  ///< It is 0 where a sequence is padded.
    std::string labels;
    bool masksLabels = false;  ///< No label counts where the mask is 0.
  };
  /// Goes by the mask, or else by the class numbers that count.
  static Padding find(const Dataset& data, const std::vector<onnx::ValueRecord>& inputs, const Clues& clues);

  bool isEmpty() const { return lengths.empty(); }
  /// The longest of these examples, rounded up to one of a few buckets, since each length is compiled anew.
  int64_t lengthFor(std::span<const int64_t> examples) const;
  Batch cut(Batch batch, int64_t length) const;
};

}  // namespace onnxfit
