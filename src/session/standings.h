// Judging a run by its held-out data: --early-stopping and --keep-best.
#pragma once

#include "checkpoint/checkpoint.h"
#include "session/setup.h"

namespace onnxfit {

/// What a run's evaluations have shown so far. It is the same on all replicas.
struct Standings {
  struct Entry {
    int64_t step = 0;  ///< 0 if there has been none.
    Evaluation evaluation;
  };

  /// For a checkpoint, and back.
  Settings toSettings() const;
  static Standings fromSettings(const Settings& settings);

  bool callsForStop(const TrainOptions& options) const {
    return options.early_stopping && misses >= *options.early_stopping;
  }

  Entry best;
  Entry latest;
  int64_t misses = 0;  ///< The evaluations since the best.
};

void checkEvaluationOptions(const TrainOptions& options, const LossSpec& loss);

/// The States in which `--keep-best` holds a copy of all that training changes. None without that option.
std::map<std::string, TensorType> bestWeightStates(const TrainingSetup& setup);
/// What they take on the compiler's replica.
int64_t bestWeightBytes(const TrainingSetup& setup, const Compiler& compiler);

/// Records an evaluation of the session's weights, and copies them if they are the best. One that is not `isScheduled`
/// only happens because the run ends here, so it leaves no trace in a run that resumes. Every replica calls this.
void recordEvaluation(Session& session, const TrainingSetup& setup, Standings& standings, Standings::Entry entry,
                      bool isScheduled);

/// After the last step: gives the session the best weights, if `--keep-best` asks for them. Returns the evaluation of
/// the weights that it then has, if there is one. Every replica calls this.
std::optional<Evaluation> settleWeights(Session& session, const TrainingSetup& setup, const Standings& standings,
                                        int64_t lastStep, const Observer& observer);

}  // namespace onnxfit
