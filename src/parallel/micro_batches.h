// A pipeline has several micro-batches under way at once, so its step is one graph that has them all.
#pragma once

#include <optional>

#include "ir/graph.h"

namespace onnxfit {

/// The name that a micro-batch's Input has in that graph.
std::string inMicroBatch(int64_t microBatch, const std::string& input);

struct MicroBatchInput {
  int64_t microBatch;
  std::string input;
};
/// The inverse of `inMicroBatch`. None for an Input that belongs to the whole step.
std::optional<MicroBatchInput> parseMicroBatchInput(const std::string& name);

/// One graph of the micro-batches' forward graphs. They share the States, their outputs are added up, and each one's
/// updates start from those of the one before.
Graph joinMicroBatches(const std::vector<const Graph*>& graphs);

}  // namespace onnxfit
