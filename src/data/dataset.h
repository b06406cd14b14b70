#pragma once

#include <span>

#include "data/ragged.h"

namespace onnxfit {

/// Arrays with examples along their first axis, or in ragged groups. A scalar belongs to every example.
class Dataset {
 public:
  /// Rejects arrays that differ in their number of examples, or have none.
  Dataset(std::string path, NamedTensors arrays, RaggedGroups ragged = {});

  const std::string& path() const { return path_; }
  const NamedTensors& arrays() const { return arrays_; }
  int64_t size() const { return size_; }

  /// The arrays of these examples. They are valid until the next call, which reuses their memory.
  NamedTensors batch(std::span<const int64_t> examples) { return batch(examples, examples); }
  /// The same, but of the arrays that have a row for each example, only the rows of `some`.
  NamedTensors batch(std::span<const int64_t> examples, std::span<const int64_t> some);
  bool hasRowPerExample(const std::string& name) const;
  /// Those rows of one such array, in memory of their own.
  Tensor rows(const std::string& name, std::span<const int64_t> examples) const;

  /// Whether some of the arrays come from a disk that batches have had to wait for.
  bool wantsPrefetch() const;
  /// Starts to fetch these examples from there.
  void prefetch(std::span<const int64_t> examples) const;

  /// The same arrays, for another thread to take batches from.
  Dataset share() const;

 private:
  void copyRows(const Tensor& array, std::span<const int64_t> examples, std::byte* to) const;

  std::string path_;
  NamedTensors arrays_;
  RaggedGroups ragged_;
  NamedTensors buffers_;
  int64_t size_ = 0;
};

/// The number of examples in the first array that is not a scalar.
int64_t countExamples(const NamedTensors& arrays, const RaggedGroups& ragged);

}  // namespace onnxfit
