#pragma once

#include "comm/launch.h"
#include "data/loader.h"
#include "engine/rank.h"

namespace onnxfit {

/// A model with its weights and its optimizer's state, on the ranks of this process. It moves from one plan to the next
/// and keeps what it has learned. The calling thread alone drives it. Under a launcher, every process makes the same
/// calls.
class Engine {
 public:
  /// Checks the options, and reads their model unless it is given.
  Engine(const TrainOptions& options, const Observer& observer, std::optional<onnx::Model> source = {});

  const onnx::Model& source() const { return source_; }
  /// Hears nothing on a launcher's other ranks, but can still stop them.
  const Observer& observer() const { return observer_; }
  const TrainOptions& options() const { return options_; }
  /// They hold from the next plan on.
  void setOptions(const TrainOptions& options);

  /// Gives the source the nodes that these examples' preparation asks for. The plan is then no longer current.
  void encodeFor(const ArrayFile& sample);
  /// The plan's module if the options allow, or else a new one. Rejects one that would lose what has been learned.
  std::shared_ptr<const Module> moduleFor(Use use, const ArrayFile* sample);
  /// The plan from which the next one should inherit its layouts, if any.
  const StepPlan* planToInherit() const { return position_.step > 0 ? plan_.get() : nullptr; }
  /// Keeps every executable and State that suits the new plan where it is, and moves the other learned States.
  /// The optimizer starts afresh if it is another one, or has other weights to train.
  void adopt(StepPlan plan);
  bool hasPlan() const { return plan_ != nullptr; }
  /// Whether the plan is one of the present options.
  bool isCurrent() const { return isCurrent_; }
  const StepPlan& plan() const { return *plan_; }
  const Module& module() const { return *plan_->module; }

  /// Runs `work` on each of this process's ranks at once. The first of them runs on the calling thread.
  void onEachRank(const std::function<void(Rank&)>& work);
  /// The same, and returns the first rank's result.
  template <class Work>
  auto fromFirstRank(const Work& work) {
    decltype(work(firstRank())) result{};
    onEachRank([&](Rank& rank) {
      auto own = work(rank);
      if (&rank == &firstRank()) result = std::move(own);
    });
    return result;
  }
  Rank& firstRank() const { return *ranks_[0]; }
  int threadsPerRank() const { return team_->threadsPerRank(); }
  /// Spares the calls in `body` from starting the ranks' threads anew. It must not adopt a plan.
  void keepRunning(const std::function<void()>& body) { team_->keepRunning(body); }

  /// A weight, a statistic or a tied copy of one. Under a launcher, only rank 0 gets the value.
  Tensor read(const StoredTensor& tensor);
  void write(const StoredTensor& tensor, const Tensor& value);
  /// How often that has been called for a tensor that does not train.
  int64_t frozenWrites() const { return frozenWrites_; }
  /// Drops the executables and all other States, to make room for writing the model. No step may follow.
  void keepOnlyWeights();
  /// Whether its value may differ from the module's.
  bool hasChanged(const StoredTensor& tensor) const {
    return changed_.contains(originalOf(tensor, module().tensors).name);
  }
  /// To be called before anything else changes the weights that train, or the statistics.
  void noteTraining();

  /// Of the optimizer, over all fits and single steps. Each call has data of its own, so it starts an epoch.
  const RunPosition& position() const { return position_; }
  void advanceTo(const RunPosition& at) { position_ = {at.step, at.epoch + (at.example > 0 ? 1 : 0), 0, at.skipped}; }

  /// What differs from the source's metadata in a tuned file of this module.
  onnx::Metadata metadataOf(const Module& module) const;
  void setMetadata(onnx::Metadata changes) { metadata_ = {plan_->options.head, std::move(changes)}; }

 private:
  std::vector<const StoredTensor*> changedTensors() const;
  bool canKeepRanks(const StepPlan& next) const;
  void replaceRanks(const StepPlan& next);

  Observer observer_;
  TrainOptions options_;
  onnx::Model source_;
  std::shared_ptr<const StepPlan> plan_;
  bool isCurrent_ = false;
  bool isSourceAhead_ = false;  // Of the plan's module.
  std::unique_ptr<Team> team_;
  std::vector<std::unique_ptr<Rank>> ranks_;
  std::set<std::string> changed_;
  bool hasNotedTraining_ = false;  // Under this plan.
  int64_t frozenWrites_ = 0;
  RunPosition position_;
  std::optional<std::pair<std::string, onnx::Metadata>> metadata_;  // With the `--head` that it belongs to.
};

}  // namespace onnxfit
