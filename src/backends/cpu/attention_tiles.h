// Attention in tiles, as in FlashAttention: a block of keys stays in the cache while all queries pass by in strips.
// Scores exist only for one tile, the backward pass computes them again, and keys that a strip cannot see are skipped.
#pragma once

#include <array>
#include <memory>

#include "backends/cpu/attention_terms.h"

namespace onnxfit::cpu {

/// AttentionGrad's operands before its terms, and its results. Attention has the first six.
enum Role : size_t { kQ, kK, kV, kY, kRowMax, kRowSum, kDy, kDq, kDk, kDv, kRoles };

constexpr bool hasRowForEachKey(size_t role) { return role == kK || role == kV || role == kDk || role == kDv; }

/// Where each role's tensor is among a node's operands and results.
std::vector<size_t> slotsByRole(const Node& attention);

/// One query head of one example.
struct Head {
  struct Rows {
    float* start;
    int64_t rowStride;
    int64_t columnStride;
    int64_t nextHead;  ///< How far on the same rows of the next head lie, to be fetched ahead.
  };

  int64_t example;
  int64_t index;
  int64_t queries;
  const int64_t* queryPositions;  ///< Among the terms' rows. Null if they count from 0.
  KeyRange keys;                  ///< Among the terms' columns. The tensors start with the first of these.
  std::array<Rows, kRoles> tensors;
};

class AttentionTiles {
 public:
  /// For the forward or the backward pass, as the node is.
  static std::unique_ptr<AttentionTiles> make(const KernelSpec& spec, int threads);
  virtual ~AttentionTiles() = default;

  /// The first part of the kernel's scratch memory.
  virtual int64_t scratchBytes() const = 0;
  virtual const TermRows& terms() const = 0;
  /// The terms must have been surveyed, and each query must see one of the head's keys.
  virtual void compute(const Head& head, const KernelArguments& arguments, int thread) const = 0;
};

}  // namespace onnxfit::cpu
