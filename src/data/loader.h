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

/// Examples that are made when they are asked for, as images and sound are decoded from their files.
struct Catalog {
  struct Request {
    Ints examples;
    std::optional<int64_t> epoch;  ///< Of a training step, for augmentation.
    bool needsInputs = true;       ///< Otherwise the model's inputs may be left out.
  };

  ArrayFile sample;  ///< A step's worth of examples, whose arrays are as large as any step's.
  int64_t size = 0;
  std::string fingerprint;
  std::string variation;  ///< Why an example's arrays are not the same whenever it is asked for. Empty if they are.
  std::function<ArrayFile(const Request&)> make;
  std::function<void(const Request&)> expect;  ///< Starts on what will be asked for next, without waiting for it.
};

/// Where examples come from.
using Source = std::variant<ArrayFile, Stream, Catalog>;
/// Gives the source of the data that an option names.
using Opener = std::function<Source(const std::string& path)>;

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
  /// All the examples, a stream's first batch, or a catalog's sample.
  std::shared_ptr<const Dataset> data() const { return data_; }
  /// Of all the examples, unless they are a stream's.
  int64_t size() const { return catalog_ ? catalog_->size : data_->size(); }
  /// Arrays that differ if the examples do.
  NamedTensors contents() const;
  bool isCatalog() const { return catalog_.has_value(); }
  /// Why nothing that is derived from an example can be kept for later epochs. Empty if it can.
  std::string variation() const;
  /// Adds an array with a row for each example, or removes it. If it `replacesInputs`, a catalog need not make those.
  void setDerived(const std::string& name, const std::optional<Tensor>& array, bool replacesInputs = false);

  /// Up to `count` examples from the first, as they are. A catalog then expects to be asked for those that follow.
  Selection slice(int64_t first, int64_t count) const;
  /// As one batch of a user's.
  Selection all() const { return {data_, range(0, data_->size()), 0, /*shapesVary=*/true}; }

  /// For training. Without a seed, the examples come in the file's order.
  void setOrder(int64_t batchSize, std::optional<uint64_t> seed);
  /// The steps in what is left of an epoch after this many examples. None for a stream of unknown length.
  std::optional<int64_t> stepsAfter(int64_t example) const;
  /// The examples of a step, past which it moves `position`. Unless `isLast`, a stream is read one batch ahead.
  Selection next(RunPosition& position, bool isLast);
  /// What `next` would give. None for a stream or a catalog, and at the start of an epoch.
  std::optional<Selection> upcoming(const RunPosition& position) const;

  /// One pass in the file's order, in batches of at most `count` examples.
  void forEachBatch(int64_t count, const std::function<void(const Selection&)>& use);
  /// One pass over the unchecked arrays.
  void forEachFile(const std::function<void(const ArrayFile&)>& use);

 private:
  /// Whether the stream's pass has another batch, which is then in `file_`.
  bool pull();
  std::shared_ptr<const Dataset> examplesOf(const ArrayFile& batch) const;
  Selection select(Ints examples, Ints following, std::optional<int64_t> epoch) const;

  std::optional<Catalog> catalog_;
  NamedTensors derived_;  // Of a catalog's examples.
  bool needsInputs_ = true;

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
