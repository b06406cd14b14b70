#pragma once

#include "engine/rank.h"

namespace onnxfit {

/// The loss of a batch whose examples are coupled through their features, when it comes in parts. All parts' features
/// are computed first, with nothing kept for a backward pass, and then compared. Each part can then be run again and
/// trained on, against the gradient of its features.
class GradientCache {
 public:
  GradientCache(Rank& rank, onnx::Mode mode) : rank_(rank), mode_(mode) {}

  /// Takes the parts in order, with the random numbers that training on them will have.
  void add(const Batch& part, const std::string& path, const RandomStream& random = RandomStream(0));
  /// The outputs of the whole batch's loss.
  NamedTensors compare();
  /// After that, adds to a part what a step on it needs. It starts at this example of the whole batch.
  void annotate(Batch& part, int64_t first) const;

 private:
  Rank& rank_;
  onnx::Mode mode_;
  std::vector<Tensor> parts_;
  NamedTensors annotations_;
};

}  // namespace onnxfit
