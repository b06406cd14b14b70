// What the kernels that go by indices have in common.
#pragma once

#include <algorithm>
#include <span>

#include "runtime/backend.h"

namespace onnxfit::cpu {

/// The table as [outer, rows, inner], and the gathered tensor as [outer, count, inner].
struct Lookup {
  Lookup(Value table, Value indices, int64_t axis)
      : outer(elementCount(table.shape(), 0, axis)),
        rows(table.dim(axis)),
        inner(elementCount(table.shape(), axis + 1, table.rank())),
        count(indices.size()),
        rowBytes(inner * byteSize(table.dtype())) {}

  int64_t outer;
  int64_t rows;
  int64_t inner;
  int64_t count;
  int64_t rowBytes;
};

inline bool isInside(int64_t index, int64_t size) { return static_cast<uint64_t>(index) < static_cast<uint64_t>(size); }

/// How many rows ahead a kernel prefetches: enough to keep all of a core's line buffers busy.
inline constexpr int64_t kRowsAhead = 8;

/// Starts fetching a row. The processor's own prefetcher continues along a long row.
inline void prefetchRow(const std::byte* row, int64_t bytes) {
  constexpr int64_t kMostBytes = 8 * kAlignment;
  for (int64_t at = 0; at < std::min(bytes, kMostBytes); at += kAlignment) __builtin_prefetch(row + at, 0, 2);
  asm volatile("");  // Or GCC may drop the call, as one without effects.
}

/// A stable radix sort of indices, which leaves out those outside the table.
class IndexSorter {
 public:
  struct Entry {
    int64_t row;
    int64_t position;
  };

  IndexSorter(int64_t count, int64_t rows) : count_(count), rows_(rows) {}

  int64_t scratchBytes() const { return roundUp(2 * count_ * int64_t{sizeof(Entry)}, kAlignment); }
  /// The result lies in `scratch`.
  std::span<const Entry> sort(const int64_t* indices, std::byte* scratch) const;

 private:
  int64_t count_;
  int64_t rows_;
};

}  // namespace onnxfit::cpu
