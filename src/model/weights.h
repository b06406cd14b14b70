#pragma once

#include "model/grid.h"
#include "onnxfit/options.h"

namespace onnxfit {

/// A float tensor or a quantised weight stored in the file, and what training does with it.
struct StoredTensor {
  enum class Role { Trained, Frozen, Statistic, Constant };

  std::string name;
  onnx::Names aliases;  ///< The path of its node, for an anonymous tensor, and the names of its copies.
  Tensor value;
  Role role;
  std::string reason;
  std::string tiedTo;  ///< The tensor that this is a second copy of. They train as one.
  bool isTransposedCopy = false;
  bool isQuantised = false;            ///< A quantised weight, or its scales or zero points.
  std::optional<TensorType> unpacked;  ///< Of a four-bit tensor, whose `value` is its bytes.
  std::optional<Grid> grid;            ///< Of a quantised weight that can train.
  bool isStuck = false;                ///< A quantised weight that cannot.
  bool isOfTeacher = false;
  bool isPruned = false;  ///< Its zeros stay zero.
  Tensor padding;         ///< Of a recurrent layer's bias: true where a converter padded it. Else empty.

  /// Whether it has a State of its own.
  bool isState() const { return role != Role::Constant && tiedTo.empty(); }
  /// Whether its State has real values in place of its levels.
  bool hasShadow() const { return grid && role == Role::Trained; }
  /// Of a quantised weight's levels, and otherwise 0.
  int64_t bits() const;
  /// A value of its State as the file would hold it, and the other way round.
  Tensor asInFile(const Tensor& state) const;
  Tensor asState(const Tensor& stored) const;
  bool matches(const std::string& glob) const;
  bool matchesAny(const onnx::Names& globs) const;
};

using StoredTensors = std::vector<StoredTensor>;

/// Decides which tensors are weights, judging by the part of the graph that `outputs` need.
StoredTensors findWeights(const onnx::Model& model, const onnx::Names& outputs);

/// Applies `--train`, `--freeze` and `--train-zeros`. The tensors that were `added`, such as a new head's, train
/// regardless. With `freezesModel`, no others do unless `--train` matches them.
void selectWeights(StoredTensors& tensors, const WeightOptions& options, const onnx::Names& added = {},
                   bool freezesModel = false);

/// The weights that `outputs` need, as States that the executables of all batch shapes can share, and none trains.
StoredTensors frozenWeights(const onnx::Model& model, const onnx::Names& outputs);

/// The tensor whose State a tied copy shares, or else the tensor itself.
const StoredTensor& originalOf(const StoredTensor& tensor, const StoredTensors& tensors);
bool isTransposeOf(const Tensor& a, const Tensor& b);
/// The type of a stored tensor's State. A large matrix that is frozen stays as narrow as the file has it.
TensorType stateType(const StoredTensor& tensor);

/// The `--train` and `--freeze` flags to add to `options` for the weights that train to be those that `didTrain`, such
/// as a checkpoint's. Empty if they are already, or if no such flags can do it.
std::string flagsToTrain(const StoredTensors& tensors, const WeightOptions& options, bool freezesModel,
                         const std::function<bool(const std::string&)>& didTrain);

/// Rejects a glob that matches none of the tensors.
void requireMatch(const StoredTensors& tensors, const std::string& flag, const std::string& glob);

}  // namespace onnxfit
