#pragma once

#include <set>

#include "parallel/split_tensors.h"

namespace onnxfit {

struct SplitChoice {
  WeightSplits splits;
  std::map<std::string, std::string> reasons;  ///< For every State: what it is split as, or why it is not.
  double savedShare = 0;                       ///< The share of the weights' bytes that the fullest device is spared.
};

/// Finds from a forward graph's structure which weights devices can split while exchanging little:
///
/// - A block: a product with a weight that is split by rows, whose other factor comes, with no exchange on the way,
///   from weights that are split by columns. That is an MLP, gated or not, and attention by heads or by groups of them.
/// - A large table, by rows.
/// - The projection that gives a cross-entropy its logits, by classes.
SplitChoice chooseSplits(const Graph& forward, int64_t devices, const std::set<std::string>& keptWhole);

}  // namespace onnxfit
