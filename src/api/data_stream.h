#pragma once

#include "data/arrays.h"
#include "onnxfit/model.h"

namespace onnxfit {

/// Any `Data`, as passes over parts. A file or arrays are a single part.
class DataStream {
 public:
  /// `name` stands in messages for data that has no path.
  DataStream(const Data& data, std::string name);

  bool hasBatches() const { return batches_ != nullptr; }
  /// The parts in a pass, if that is known.
  std::optional<int64_t> count() const { return hasBatches() ? batches_->count : 1; }

  /// The next part, from a new pass if need be. Rejects a pass that has none.
  const ArrayFile& peek();
  /// The same, and moves on. A batch is valid until the next call of any of these three.
  ArrayFile take();
  /// Whether the part that was taken last ends its pass.
  bool hasEnded();

  /// Calls `use` for each part that is left of this pass.
  void forEach(const std::function<void(const ArrayFile&)>& use);

 private:
  void pull();

  std::string name_;
  const Batches* batches_;
  Batches::Pass pass_;
  std::optional<ArrayFile> next_;
  int64_t passes_ = 0;
  int64_t pulled_ = 0;  // In this pass.
};

}  // namespace onnxfit
