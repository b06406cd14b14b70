#pragma once

#include "data/arrays.h"
#include "data/dataset.h"
#include "onnxfit/onnxfit.h"
#include "session/loss_graph.h"
#include "session/pairs.h"

namespace onnxfit {

inline constexpr const char* kLabelsInput = "onnxfit::labels";

/// What the outputs of a loss add up to over some batches.
struct Totals {
  double lossSum = 0;
  double count = 0;
  std::optional<double> correct;
  double predictions = 0;
  std::optional<double> gradientNorm;
  bool isSkipped = false;

  /// A run that only accumulates has no outputs.
  void add(const NamedTensors& outputs);
  void add(const Totals& other);
  double loss() const { return count > 0 ? lossSum / count : 0; }
  /// Rejects data in which no label counts.
  Evaluation evaluation(const std::string& path, int64_t examples) const;
};

/// The graphs with which `Task::load` checks data, by their inputs' types. They spare a stream of batches the imports.
using ProbeCache = std::map<std::string, std::shared_ptr<const Graph>>;

/// A model with a loss on one of its tensors, and the way that data reaches both.
class Task {
 public:
  /// Chooses the tensor that the loss reads, and checks that it can be computed.
  Task(const onnx::Model& model, const EvalOptions& options, int64_t replicas, const Observer& observer);

  const std::string& lossTensor() const { return tensor_; }
  /// That one first, and any others that a loss graph reads.
  onnx::Names lossTensors() const { return lossGraph_ ? lossGraph_->modelOutputs() : onnx::Names{tensor_}; }
  const LossSpec& loss() const { return loss_; }
  /// The number of examples that the model insists on, if any.
  std::optional<int64_t> fixedBatch() const { return fixedBatch_; }

  /// The inputs and labels from a file, checked in full against the model.
  Dataset load(const ArrayFile& file, const StoredTensors& tensors, ProbeCache* cache = nullptr) const;

  /// A recipe for the loss's outputs. Accuracy is left out in training mode.
  Recipe recipe(std::string name, onnx::ImportSettings settings) const;

  /// For a contrastive loss whose batch comes in several parts. None for any other.
  std::optional<PairComparison> comparison(Session& session, onnx::ImportSettings settings, int64_t parts) const;

  /// For replica 0. `isCoupled` says that an example's loss depends on the others in its batch.
  Batcher batcher(bool isCoupled) const;

  /// The padding that the data seems to have. None with `--keep-padding`.
  Padding findPadding(const Dataset& data) const;
  /// That padding if the session's model proves to ignore it, and otherwise none.
  Padding confirmPadding(Session& session, Padding padding, const Dataset& data, onnx::ImportSettings settings) const;

  /// Each batch is taken in `parts`, as in training, so as to need no more memory.
  Evaluation evaluate(Session& session, const Batcher& batcher, const Dataset& examples, const Padding& padding,
                      int64_t parts = 1) const;
  Totals addUp(Session& session, const Batcher& batcher, const Dataset& examples, const Padding& padding,
               int64_t parts) const;

 private:
  /// Makes the loss read what goes into a final Softmax or Sigmoid.
  void findLogits();
  void checkPairsFit() const;
  /// Each adds to the inputs' arrays what the loss needs beside them.
  void addLabels(NamedTensors& arrays, const ArrayFile& file, const StoredTensors& tensors, ProbeCache* cache) const;
  void addSecondMembers(NamedTensors& arrays, const ArrayFile& file, const StoredTensors& tensors,
                        ProbeCache* cache) const;
  /// The model alone, for the first few examples.
  std::shared_ptr<const Graph> probeGraph(const std::string& path, const NamedTensors& inputs,
                                          const StoredTensors& tensors, ProbeCache* cache) const;
  Objective objective(const Values& values, const Batch& batch, const onnx::ImportSettings& settings) const;

  const onnx::Model& model_;
  Observer observer_;
  LossSpec loss_;
  std::optional<LossGraph> lossGraph_;
  std::string tensor_;
  bool isRearrangedActivation_ = false;  ///< `tensor_` is a Softmax or Sigmoid that was reshaped or transposed.
  std::string labels_;
  int64_t batchSize_;
  bool keepsPadding_;
  int64_t replicas_;
  std::vector<onnx::ValueRecord> inputs_;
  RaggedGroups ragged_;
  std::optional<int64_t> fixedBatch_;
};

/// The tensor that `--model-output` names, or else the first output.
std::string chooseOutput(const onnx::Model& model, const std::string& requested);

/// The name of the labels' array in a file.
std::string chooseLabels(const LossSpec& loss, const std::string& requested, const ArrayFile& file);

/// The first few examples of some arrays: enough to learn the shapes of a model's tensors.
Batch probeBatch(Dataset& data, std::optional<int64_t> fixedBatch);

void notify(const Observer& observer, const std::string& message);

}  // namespace onnxfit
