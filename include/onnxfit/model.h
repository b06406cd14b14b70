// A model in memory, for programs that train it on arrays of their own. docs/cpp.md is the guide.
#pragma once

#include <variant>

#include "onnxfit/array.h"
#include "onnxfit/onnxfit.h"

namespace onnxfit {

/// Batches that come one by one, and may differ in shape.
struct Batches {
  /// Gives a batch at each call, and then nothing. A batch's memory must last until the next call.
  using Pass = std::function<std::optional<Arrays>()>;

  std::function<Pass()> start;   ///< Called for each pass over the data.
  std::optional<int64_t> count;  ///< Of a pass, if that is known.
};

/// The path of a data file, the arrays that such a file would hold, or batches of them.
using Data = std::variant<std::string, Arrays, Batches>;

/// An ONNX model with its weights and its optimizer's state, on the ranks of one process. Calls from several
/// threads take turns.
/// An exception from the observer or from `Batches` ends the call, and leaves the model as of its last step.
class Model {
 public:
  /// Of the options, `model`, `data` and `out` are not used. The file is never modified.
  explicit Model(const std::string& path, const TrainOptions& options = {}, const Observer& observer = {});
  /// From the bytes of a file that has no external data. They are copied.
  explicit Model(std::span<const std::byte> file, const TrainOptions& options = {}, const Observer& observer = {});
  Model(Model&& other) noexcept;
  Model& operator=(Model&& other) noexcept;
  ~Model();

  /// The arrays that data must have, apart from the labels, in the model's order.
  std::vector<std::string> inputs() const;
  TrainOptions options() const;
  /// Keeps the weights. The optimizer starts afresh if it is another one, or has other weights to train.
  void setOptions(const TrainOptions& options);

  /// Trains as `train` does. A later call goes on from there, for its own steps or epochs and with a new schedule.
  TrainResult fit(const Data& data, const std::optional<Data>& eval_data = {});
  Evaluation evaluate(const Data& data);
  /// Any named tensors, or else the outputs, computed `batch_size` examples at a time.
  Arrays predict(const Data& data, const std::vector<std::string>& tensors = {});
  void save(const std::string& path);
  /// The bytes that `save` would write, if the model needs no external data.
  std::vector<std::byte> saveToMemory();

  /// One optimizer step on all of `batch`. `lr` takes the place of the schedule's rate.
  StepReport step(const Arrays& batch, std::optional<double> lr = {});
  /// Of the next step's loss on `batch`, with respect to any named weights and inputs, or else to all that trains.
  Arrays gradients(const Arrays& batch, const std::vector<std::string>& tensors = {});
  /// Copies of the named weights and statistics, or else of all.
  Arrays weights(const std::vector<std::string>& tensors = {});
  /// Sets all of these, or none.
  void setWeights(const Arrays& weights);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace onnxfit
