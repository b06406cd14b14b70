#pragma once

#include <variant>

#include "data/arrays.h"
#include "data/batcher.h"
#include "data/order.h"

namespace onnxfit {

/// Batches that come one by one, and may differ in shape. Each is valid until the next is asked for.
struct Stream {
  using Pass = std::function<std::optional<ArrayFile>()>;

  std::string name;  ///< Stands in messages where a file's path would.
  std::function<Pass()> start;
  std::optional<int64_t> count;  ///< Of the batches in a pass, if that is known.
};

/// Where examples come from: arrays that hold them all, or a stream.
using Source = std::variant<ArrayFile, Stream>;

/// Selects the examples of each step or batch, for all of a process's ranks. It takes a stream's batches as they are.
class Loader {
 public:
  explicit Loader(Source source);

  bool isStream() const { return stream_.has_value(); }
  const std::string& name() const { return isStream() ? stream_->name : file_->path; }
  /// All the arrays, or a stream's next batch. Once they are checked, only `data` has all the arrays.
  const ArrayFile& peek();

  /// Sets how arrays become examples, and does that to what `peek` gives. Selecting needs this first.
  void checkWith(std::function<Dataset(const ArrayFile&)> check);
  /// All the examples, or those of a stream's first batch.
  std::shared_ptr<const Dataset> data() const { return data_; }
  void setDerived(const std::string& name, const std::optional<Tensor>& array) { data_->setDerived(name, array); }
  /// As one batch of a user's.
  Selection all() const { return {data_, range(0, data_->size()), 0, /*shapesVary=*/true}; }

  /// For training. Without a seed, the examples come in the file's order.
  void setOrder(int64_t batchSize, std::optional<uint64_t> seed);
  /// The steps in what is left of an epoch after this many examples. None for a stream of unknown length.
  std::optional<int64_t> stepsAfter(int64_t example) const;
  /// The examples of a step, past which it moves `position`. Unless `isLast`, a stream is read one batch ahead.
  Selection next(RunPosition& position, bool isLast);
  /// What `next` would give. None for a stream, and at the start of an epoch.
  std::optional<Selection> upcoming(const RunPosition& position) const;

  /// One pass in the file's order, in batches of at most `size` examples.
  void forEachBatch(int64_t size, const std::function<void(const Selection&)>& use);
  /// One pass over the unchecked arrays.
  void forEachFile(const std::function<void(const ArrayFile&)>& use);

 private:
  /// Whether the stream's pass has another batch, which is then in `file_`.
  bool pull();
  std::shared_ptr<const Dataset> examplesOf(const ArrayFile& batch) const;

  std::optional<Stream> stream_;
  Stream::Pass pass_;
  int64_t passes_ = 0;
  int64_t pulled_ = 0;  // In this pass.
  std::optional<ArrayFile> file_;

  std::function<Dataset(const ArrayFile&)> check_;
  std::shared_ptr<Dataset> data_;

  int64_t batchSize_ = 1;
  std::optional<uint64_t> seed_;
  std::optional<ExampleOrder> order_;  // Of the current epoch.
};

}  // namespace onnxfit
