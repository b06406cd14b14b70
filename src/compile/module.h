#pragma once

#include "model/adaptation.h"
#include "model/provenance.h"
#include "options/table.h"
#include "train/objective.h"

namespace onnxfit {

/// What a module is made for.
enum class Use { Predict, Evaluate, Train };

/// A model as the options make it, whatever the plan: with its head, dropout and LoRA, its loss, and its weights'
/// roles.
class Module {
 public:
  /// `sample` shows the inputs' shapes. A module for predicting needs none, and then goes without a new head.
  Module(onnx::Model source, const TrainOptions& options, Use use, const ArrayFile* sample, const Observer& observer);

  /// What two modules of one source have in common if one can stand in for the other.
  static Settings keyOf(const TrainOptions& options, Use use, const ArrayFile* sample);

  /// These options, with the loss that a head implies, and without shuffling if the examples are one sequence.
  TrainOptions withImplied(TrainOptions given) const;
  /// Of any of its tensors, for predicting on arrays like these. Imports of those tensors then go by it.
  const Signature& signatureOf(const onnx::Names& wanted, const ArrayFile& sample) const;
  /// Lowers some of the model's tensors for a batch. `forLoss` feeds it the way that the objective does.
  Imported import(const onnx::Names& wanted, onnx::Mode mode, const Batch& batch, bool forLoss) const;
  /// The same for the objective, with the loss's terms as the outputs. Accuracy is left out in training mode.
  Imported importLoss(onnx::Mode mode, const Batch& batch) const;
  onnx::ImportSettings settings(onnx::Mode mode) const;

  /// The inputs and targets from a file, checked in full against the model, so that no step can fail on them.
  Dataset check(const ArrayFile& file, const Observer& observer) const;
  /// Whether an example's loss depends on the rest of its batch in a way that micro-batches would change.
  bool couplesExamples(const Dataset& data) const;
  /// Null unless a State holds this tensor, or its original.
  const StoredTensor* findWeight(const std::string& name) const;
  /// Whether a tensor lies in one of the models' mapped files.
  bool isMapped(const Tensor& value) const;
  void releasePages() const;

  Use use;
  Settings key;
  onnx::Model model;        ///< As it will be written, once any LoRA is merged.
  onnx::Metadata metadata;  ///< What a head or an adapter changes in the model's.
  StoredTensors tensors;
  std::unique_ptr<Objective> objective;  ///< Null for Use::Predict.
  std::optional<Adaptation> adaptation;
  std::optional<Teacher> teacher;  ///< Its weights are among the `tensors`.
  bool hasHead = false;
  Carry carry = Carry::None;
  std::map<std::string, TensorType> carriedStates;  ///< By the name of their State.

 private:
  void makeLoss(const ArrayFile& sample, std::optional<Signature> ofHead, const Observer& observer);
  void checkPadding(NamedTensors& arrays, const ArrayFile& file) const;
  void addLoss(Imported& imported, onnx::Mode mode, const Batch& batch) const;

  TrainOptions options_;
  int64_t replicas_;
  bool isPaddingOurs_;
  InputRoles declaredRoles_;
  onnx::Model withDropout_;  // What is imported.

  /// What checking found for arrays of some types. It spares held-out data and a stream's batches the import.
  struct Checked {
    TensorType output;
    std::string targets;  ///< Their types.
    Graph graph;
  };
  mutable std::map<std::string, Checked> checked_;
  std::string firstTokenMask_;  // If the loss only sees the first token: the mask that must not hide it.
  mutable std::map<onnx::Names, std::pair<std::string, Signature>> signatures_;  // Each with the types that it is for.
  mutable std::optional<bool> updatesStatistics_;
};

}  // namespace onnxfit
