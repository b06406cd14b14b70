#pragma once

#include "compile/frozen_part.h"
#include "compile/module.h"
#include "compile/state_table.h"
#include "data/batcher.h"

namespace onnxfit {

/// Values for the options of these names.
struct MemoryChoice {
  int64_t accumulate;
  std::string recompute;
  bool pagesWeights;
  std::string offload;

  static MemoryChoice of(const TrainOptions& options) {
    return {options.accumulate, options.recompute, options.page_weights, options.offload};
  }
  bool operator==(const MemoryChoice&) const = default;
};

/// Every decision about how a module is computed. With a GraphSpec and a batch's shapes, it is the key of an
/// executable.
struct StepPlan {
  /// One that does not train: nothing is split, and the weights lie as in the file.
  StepPlan(std::shared_ptr<const Module> module, const TrainOptions& options);

  const Mesh& mesh() const { return states.distribution().mesh; }
  int64_t trainedParameters() const;
  /// The examples in a full step on this data.
  int64_t stepSize(const Dataset& data) const { return std::min(options.batch_size, data.size()); }
  /// Whether micro-batches would give the same step as the whole batch.
  bool canMicroBatchFreely(const Dataset& data) const;
  /// A sparse update moves the rows that are looked up, even if only the padding looks them up.
  bool skipsRows(onnx::Mode mode) const {
    return !options.keep_padding && !(mode == onnx::Mode::Training && options.sparse_updates);
  }
  /// Whether a rank reads a frozen weight where the model's file is mapped, instead of keeping a copy.
  bool readsInPlace(const StoredTensor& tensor, int64_t rank) const;
  /// Whether a State that is large enough lies in a file of `--offload`.
  bool offloads(const std::string& state) const;
  /// Whether the forms in which products read a State are kept from step to step.
  bool keepsPacked(const std::string& state) const;
  /// Whether the two plans' executables are the same.
  bool compilesAlike(const StepPlan& other) const;

  /// The same plan, with other ways to save memory.
  StepPlan with(const MemoryChoice& choice, const Dataset& data) const;

  std::shared_ptr<const Module> module;
  TrainOptions options;  ///< With what the module implies and the plan has chosen.
  Optimizer optimizer;
  StateTable states;
  BatchRules batching;
  std::vector<TrainedWeight> weights;
  FrozenPart frozenPart;
  bool packsFrozenWeights = false;
  bool shapesVary = false;  ///< The data that it was made for is only the first batch.
  double forwardBytes = 0;  ///< Of all values of a micro-batch's forward pass. 0 if the layouts were inherited.
};

/// Has the replicas share each batch by its tokens, if that pays and cannot change the result. Returns whether it does.
bool balanceReplicas(StepPlan& plan, const Dataset& data);

/// Chooses the micro-batches, the split of the model and the layouts, judging by the first examples. The last two are
/// inherited from an `earlier` plan of the same module, so that its States can stay. Every process calls this.
StepPlan planTraining(const std::shared_ptr<const Module>& module, const TrainOptions& options, const Dataset& data,
                      bool shapesVary, const StepPlan* earlier, const Observer& observer);

}  // namespace onnxfit
