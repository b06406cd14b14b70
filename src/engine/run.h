#pragma once

#include <exception>
#include <limits>

#include "checkpoint/folder.h"
#include "engine/step.h"

namespace onnxfit {

inline constexpr int64_t kUnknownSteps = std::numeric_limits<int64_t>::max();

/// What a run's evaluations have shown so far. It is the same in all processes.
struct BestMetric {
  struct Entry {
    int64_t step = 0;  ///< 0 if there has been none.
    Evaluation evaluation;
  };

  /// For a checkpoint, and back.
  Settings toSettings() const;
  static BestMetric fromSettings(const Settings& settings);

  Entry best;
  Entry latest;
  int64_t misses = 0;  ///< The evaluations since the best.
};

/// How a run's steps came to an end. The weights are finite in any case.
struct RunEnd {
  /// Whether a checkpoint has the weights that the engine holds.
  bool isSaved() const { return checkpoint && checkpoint->step == step; }

  TrainResult result;
  int64_t step = 0;  ///< Of the weights that the engine holds, which `--keep-best` may take from earlier.
  bool isComplete = false;
  std::optional<SavedStep> checkpoint;  ///< The newest.
  std::string autosaveFolder;           ///< If the run has used it.
  std::string failure;                  ///< Of a log, a report or a checkpoint. Rank 0 is sure to know of it.
  std::exception_ptr fault;             ///< What a step, an evaluation or the observer threw. Every process has it.
};

/// One `train` or `fit`: its data, and where it stands. The loop and its callbacks share this.
struct Run {
  /// Makes the module, and checks the options and the data against it. The engine does not change yet.
  Run(Engine& engine, Source data, std::optional<Source> heldOut);

  /// Sets `metadata`, for weights whose training so far has made these changes to the model's. Rejects data, held-out
  /// too, that numbers its classes or scales its inputs otherwise.
  void inheritMetadata(onnx::Metadata earlier);

  /// Decides the rest. Every process calls this.
  StepPlan plan() const;
  /// Of the run that starts at `position`, or kUnknownSteps. A resumed run may have another batch size, so the
  /// epochs' steps are counted from there.
  int64_t findLastStep() const;
  bool hasStoppedEarly() const { return options.early_stopping && metric.misses >= *options.early_stopping; }
  bool isDone() const { return position.step >= lastStep || hasStoppedEarly(); }
  bool hasBestWeights() const { return options.keep_best && metric.best.step > 0; }
  /// A failure to write ends the run after this step, but does not lose it.
  void tryToWrite(const std::function<void()>& write);

  Engine& engine;
  Loader data;
  std::optional<Loader> heldOut;
  std::shared_ptr<const Module> module;
  TrainOptions options;     ///< With the data's names, and the loss that a head implies.
  onnx::Metadata metadata;  ///< What training on this data changes of the model's.
  Provenance provenance;
  Provenance heldOutProvenance;
  std::string output;  ///< The main file that the run will write. Empty for a Model, which keeps its weights.

  RunPosition position;
  RunPosition origin;  ///< Where `--steps`, `--epochs` and the schedule count from.
  int64_t lastStep = 0;
  BestMetric metric;
  std::optional<Evaluation> start;  ///< Of the held-out data before step 1, for the report.
  bool isDiverged = false;  ///< For now. Such weights are neither saved as a checkpoint nor counted as the best.
  bool isSaveDue = false;   ///< After the present step.
  RunEnd end;
};

/// The data that `--eval-data` names, if any.
inline std::optional<Source> heldOutOf(const TrainOptions& options, const Opener& open = ArrayFile::read) {
  return options.eval_data.empty() ? std::nullopt : std::optional(open(options.eval_data));
}

/// Something that happens around the steps of a run.
class Callback {
 public:
  virtual ~Callback() = default;

  virtual void atStart() {}
  virtual void beforeStep(StepRequest& /*request*/) {}
  virtual void afterStep(StepReport& report) = 0;
  /// After the last step, whether the run is complete, was stopped or has failed.
  virtual void atEnd() {}
};

}  // namespace onnxfit
