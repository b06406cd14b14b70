// In a causal model without dropout, a row depends only on its sequence so far. So the sequences that start alike, as
// with a system prompt, can share those rows. They form a trie.
#pragma once

#include <span>

#include "rows/demand.h"

namespace onnxfit {

/// All that the packed rows of a graph with attention are made from, besides each other and the weights.
struct PrefixSources {
  /// None unless the graph has masked self-attention, and no other. Nodes are added to it.
  static std::optional<PrefixSources> find(RowDemand& demand);

  Shape grid;
  Values rows;                ///< Matrices that are known ahead, with a row for each position of each sequence.
  bool usesPosition = false;  ///< Rows also depend on where they stand.
  Values shown;               ///< Attention's terms of that name.
  std::string obstacle;       ///< A node that makes rows depend on anything else, if any.
};

/// For each row that counts, a number that it has in common with the equal rows of its group. Otherwise -1. Each query
/// must see just the keys up to its own position, and all alike. `groups` has the first sequence of each, and the end.
Ints numberPrefixes(const PrefixSources& sources, std::span<const Tensor> rows, const std::vector<bool>& counts,
                    const std::vector<bool>& isKey, const Ints& groups);

}  // namespace onnxfit
