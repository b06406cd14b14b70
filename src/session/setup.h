#pragma once

#include <array>

#include "onnx/metadata.h"
#include "session/adaptation.h"
#include "session/task.h"
#include "train/step.h"

namespace onnxfit {

/// Values for the options of these names.
struct MemoryChoice {
  int64_t accumulate;
  std::string recompute;
};

/// What a run takes from memory instead of from the files that its options name.
struct RunSources {
  onnx::Model model;
  ArrayFile data;
  std::optional<ArrayFile> heldOut;
  bool shapesVary = false;  ///< `data` is only the first batch.
};

/// Adds the head, and points the loss at it. Returns how, and the names of its weights.
std::pair<SavedHead, onnx::Names> attachHead(onnx::Model& model, TrainOptions& options, const ArrayFile& file,
                                             int64_t replicas, const Observer& observer);

/// All that `train` and `plan` work out once in a process, before there are replicas. It checks the options, the model
/// and the data. The replicas only read it.
class TrainingSetup {
 public:
  TrainingSetup(const TrainOptions& options, const Observer& observer, const RunSources* sources = nullptr);
  TrainingSetup(const TrainingSetup&) = delete;
  TrainingSetup& operator=(const TrainingSetup&) = delete;

  /// Once, before any compiler is made: divides the model, and lays out its weights. Under mpirun, it talks to the
  /// other ranks.
  void chooseLayouts();
  /// Whether micro-batches would give the same step as the whole batch.
  bool canMicroBatchFreely() const;
  void apply(const MemoryChoice& choice);

  /// With the loss that a head implies.
  const TrainOptions& options() const { return options_; }
  const Distribution& distribution() const { return distribution_; }
  const Optimizer& optimizer() const { return optimizer_; }
  const onnx::ImportSettings& importSettings() const { return settings_; }
  const Task& task() const { return *task_; }
  const std::optional<Adaptation>& adaptation() const { return adaptation_; }
  /// As it will be written, once any LoRA is merged.
  const onnx::Model& model() const { return model_; }
  /// What changes in its metadata.
  const onnx::Metadata& metadata() const { return metadata_; }
  const StoredTensors& tensors() const { return tensors_; }
  const std::vector<TrainedWeight>& weights() const { return weights_; }
  const Dataset& data() const { return *data_; }
  const std::optional<Dataset>& heldOut() const { return heldOut_; }

  Compiler compiler(int64_t rank, int threads) const;
  Batcher batcher(int64_t rank) const;

  struct MicroBatch {
    const Recipe& recipe;
    int64_t first;
    int64_t count;
  };
  /// The parts in which a step takes this many examples. A pipeline takes them all at once, and its batcher parts them.
  std::vector<MicroBatch> microBatches(int64_t examples) const;
  int64_t fullBatchSize() const { return std::min(options_.batch_size, data_->size()); }

 private:
  /// Adds the head, dropout and LoRA, and makes the task. Returns the tensors that train whatever the globs say.
  onnx::Names prepareModel(const ArrayFile& file, const Observer& observer);
  bool couplesExamples() const;
  bool overlapsMicroBatches() const;
  void choosePipelineDepth(const Observer& observer);
  void divide(const Batch& sample);
  void planRowLists();

  TrainOptions options_;
  Distribution distribution_;
  Optimizer optimizer_;
  onnx::ImportSettings settings_;
  onnx::Model model_;
  onnx::Model trainingModel_;
  onnx::Metadata metadata_;
  std::optional<Task> task_;
  std::optional<Adaptation> adaptation_;
  StoredTensors tensors_;
  std::vector<TrainedWeight> weights_;
  std::optional<Dataset> data_;
  std::optional<Dataset> heldOut_;
  Batcher batcher_;
  LayoutChoice layouts_;
  bool shapesVary_ = false;
  std::array<Recipe, 3> recipes_;  // By StepPhase.
};

}  // namespace onnxfit
