#pragma once

#include "data/dataset.h"
#include "model/import.h"
#include "model/signature.h"
#include "model/teacher.h"
#include "train/metrics.h"

namespace onnxfit {

/// What an objective is made from. It must not keep these references.
struct ObjectiveContext {
  const onnx::Model& model;
  const EvalOptions& options;
  std::string argument;  ///< What follows the colon in `--loss`.
  bool hasNewHead;
  const ArrayFile& sample;
  std::function<Signature(const onnx::Names&)> signatureOf;
  const Observer& observer;
  const Teacher* teacher = nullptr;
};

/// A loss on a model: the tensors that it reads, the arrays that it needs, and its graph. Each is a file in losses/ and
/// a row of options/losses.h.
class Objective {
 public:
  /// Whether an example's loss depends on the other examples of its batch.
  enum class Coupling {
    None,
    Unknown,   ///< It may, so a micro-batch is a batch of its own.
    Features,  ///< Only through `features`. The engine then gives micro-batches the whole batch's gradient.
  };

  Objective(const ObjectiveContext& context, onnx::Names tensors);
  virtual ~Objective() = default;

  const onnx::Names& tensors() const { return tensors_; }
  const Signature& signature() const { return signature_; }
  const ModelInputs& inputs() const { return signature_.inputs; }
  /// Of the first tensor.
  const TensorFacts& facts() const { return signature_.tensors.at(tensors_[0]); }
  /// The array that says which of its positions are real. The data need not have it, unless the model does.
  std::string mask() const;
  /// The mask by which the lengths of some data's examples can be told, if it has one.
  MaskArray maskIn(const Dataset& data) const;

  /// The file that the loss was read from, if any.
  virtual std::string file() const { return ""; }
  virtual Coupling coupling() const { return Coupling::None; }
  virtual bool hasAccuracy() const { return false; }

  /// Adds further arrays to those of the model's inputs: the mask, if only the loss reads it, and any that `editInputs`
  /// merges into them.
  virtual void addInputs(NamedTensors& arrays, const ArrayFile& file) const;
  virtual void editInputs(InputValues& /*values*/) const {}
  /// Adds the arrays that only the loss reads, and checks them. `output` is the first tensor's type in a sample batch.
  virtual void addTargets(NamedTensors& /*arrays*/, const ArrayFile& /*file*/, const TensorType& /*output*/) const {}
  /// The axes of examples of the arrays that `addTargets` has added, where they are not the first.
  virtual ExampleAxes targetAxes(const NamedTensors& /*arrays*/) const { return {}; }
  /// The file's name for one of the arrays.
  virtual std::string nameInFile(const std::string& array, const ArrayFile& /*file*/) const { return array; }

  /// `values` are those of `tensors`, and then the teacher's output if there is one.
  virtual LossTerms loss(const Values& values, const Batch& batch, const onnx::ImportSettings& settings) const = 0;

  /// For Coupling::Features: a row for each example, and then each example's loss from those of a whole batch.
  virtual Value features(const Values& /*values*/, const Batch& /*batch*/) const { return {}; }
  struct Comparison {
    Value losses;
    LossTerms terms;
  };
  virtual Comparison compare(Value /*features*/) const { return {}; }

 protected:
  /// Rejects a tensor that no loss can read, and makes the loss the origin of the nodes to come.
  static void beginLoss(Value output);
  /// The first tensor, or one of its shape, with the examples in front.
  Value examplesFirst(Value output) const;
  /// A mask's Input as bools that are true at the last `count` positions that are real. Null if the batch has none.
  Value realPositions(Value mask, int64_t count) const;
  /// For the first tensor with its examples in front: false for the examples that only fill a batch, and on a second
  /// axis for the positions that are masked. Null if all count.
  Value realElements(Value output, const Batch& batch) const;

 private:
  onnx::Names tensors_;
  Signature signature_;
};

/// The objective that `--loss` names. Rejects the options that are only for other losses.
std::unique_ptr<Objective> makeObjective(ObjectiveContext context);

double temperatureOf(const EvalOptions& options);

/// The name of the labels' array in a file. Empty for a loss that takes none.
std::string chooseLabels(const EvalOptions& options, const ArrayFile& file);
/// Whether the loss needs scores for each position, though its labels are not for positions.
bool readsEveryPosition(const EvalOptions& options);

}  // namespace onnxfit
