#pragma once

#include <span>

#include "data/batch.h"

namespace onnxfit {

/// Arrays with examples along one axis, which is moved to the front, or in ragged groups. A scalar belongs to every
/// example.
class Dataset {
 public:
  /// Rejects arrays that differ in their number of examples, or have none.
  Dataset(std::string path, NamedTensors arrays, RaggedGroups ragged = {}, ExampleAxes axes = {});

  const std::string& path() const { return path_; }
  const NamedTensors& arrays() const { return arrays_; }
  const ExampleAxes& axes() const { return axes_; }
  int64_t size() const { return size_; }

  /// Memory for batches, by array. One that no earlier batch still uses is used again.
  using Buffers = std::map<std::string, std::shared_ptr<Tensor>>;
  /// The arrays of these examples. Of those with a row for each example, it has only the rows of `some`, and
  /// consecutive ones are not copied.
  NamedTensors batch(std::span<const int64_t> examples, std::span<const int64_t> some, Buffers& buffers) const;
  NamedTensors batch(std::span<const int64_t> examples) const;
  /// Whether an array is the same for all examples.
  bool isShared(const std::string& name) const;
  bool hasRowPerExample(const std::string& name) const;
  /// Those rows of one such array, in memory of their own.
  Tensor rows(const std::string& name, std::span<const int64_t> examples) const;

  /// Whether some of the arrays come from a disk that batches have had to wait for.
  bool wantsPrefetch() const;
  /// Starts to fetch these examples from there.
  void prefetch(std::span<const int64_t> examples) const;

  /// Adds an array with a row for each example, or removes it.
  void setDerived(const std::string& name, const std::optional<Tensor>& array);

 private:
  void copyRows(const Tensor& array, std::span<const int64_t> examples, std::byte* to) const;

  std::string path_;
  NamedTensors arrays_;
  RaggedGroups ragged_;
  ExampleAxes axes_;
  int64_t size_ = 0;
};

/// An array that says which of an example's positions are real.
struct MaskArray {
  std::string name;  ///< Empty if there is none.
  bool marksPadding = false;

  Ints countTokens(const Dataset& data, std::span<const int64_t> examples) const;
  /// Turns all of a row's positions but the first real one into padding.
  void keepOneToken(Tensor& mask, int64_t row) const;
};

/// The rows of tensors that agree on all other axes, one after the other.
Tensor joinRows(const std::vector<Tensor>& parts);

/// A copy with one axis in another place.
Tensor moveAxis(const Tensor& tensor, int64_t from, int64_t to);

}  // namespace onnxfit
