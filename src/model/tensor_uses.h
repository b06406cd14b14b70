#pragma once

#include <unordered_map>

#include "model/exporter_notes.h"
#include "onnx/lowering.h"

namespace onnxfit {

/// What a float tensor stored in the file is for.
enum class TensorKind {
  Parameter,
  Statistic,
  Fixed,  ///< It stands where a parameter could, but was never learned: a buffer, a basis, the scaling of an output.
  Constant,
};

struct Verdict {
  TensorKind kind;
  std::string reason;
};

/// Judges stored tensors by their values and by the nodes that read them.
class TensorUses {
 public:
  struct Use {
    const onnx::NodeRecord* node;
    size_t position;
  };

  /// Only nodes that `outputs` depend on count as readers.
  TensorUses(const onnx::Model& model, const onnx::Names& outputs);

  const std::vector<Use>& directUses(const std::string& name) const;
  /// The uses that remain after looking through nodes that only move or convert the tensor.
  std::vector<Use> finalUses(const std::vector<Use>& direct) const;
  /// Null if no node that the outputs need defines it.
  const onnx::NodeRecord* producerOf(const std::string& name) const;
  /// An initializer or a Constant's value, or null.
  const onnx::TensorRecord* storedTensor(const std::string& name) const;
  /// Whether a layer has its parameter there, at once or after nodes that only move or convert it.
  bool isTakenAsWeight(const Use& use) const;
  /// The verdict on a tensor, if these were its only direct uses.
  Verdict judge(const std::string& name, const Tensor& value, const std::vector<Use>& direct) const;

 private:
  void addNodes(const onnx::GraphRecord& graph, const onnx::Names& outputs);
  Verdict judgeUse(const std::string& name, const Tensor& value, const Use& use) const;
  /// Tells parameters from constants, by the tensor's shape and values and by the role of the input.
  Verdict judgeByForm(const std::string& name, const Tensor& value, const Use& use) const;
  /// Why something of a parameter's form is TensorKind::Fixed. Empty if it is not.
  std::string reasonToFix(const std::string& name, const Tensor& value, const Use& use, SourceKind source) const;
  bool isBias(const Tensor& value, const Use& use) const;
  bool scalesOutput(const std::string& name, const Tensor& value, const Use& use) const;
  bool endsModel(const onnx::NodeRecord& node, int depth) const;
  bool weighsProbabilities(const Use& use) const;
  bool isStandIn(const std::string& name, const Tensor& value, const Use& use) const;
  bool followsLayer(const std::string& name, int depth) const;
  bool normalisesInput(const Tensor& value, const Use& use) const;
  bool isRawInput(const std::string& name, int depth) const;
  bool dependsOnFloatInput(const std::string& name) const { return fromFloatInput_.contains(name); }
  bool reaches(const onnx::NodeRecord& node, const std::function<bool(const Use&)>& isGoal, int depth) const;
  const std::string* adjustedOperand(const onnx::NodeRecord* node) const;
  bool isLayer(const onnx::NodeRecord* node) const;
  size_t dataInputsOf(const onnx::NodeRecord& node) const;

  SourceKinds sourceKinds_;
  std::set<std::string> inputs_;
  std::set<std::string> outputs_;
  onnx::Names modelOutputs_;
  std::set<std::string> fromInput_;
  std::set<std::string> fromFloatInput_;
  std::unordered_map<std::string, const onnx::TensorRecord*> stored_;
  std::unordered_map<std::string, std::vector<Use>> uses_;
  std::unordered_map<std::string, const onnx::NodeRecord*> producers_;
  std::unordered_map<std::string, std::string> returnedAs_;  ///< From the result of a branch to that of its If.
};

/// The dotted name that the model's source would give this operand, such as "encoder.layer.0.query.weight".
std::string sourceName(const TensorUses::Use& use, const Tensor& value);
/// Whether the exporter's notes show that two uses are calls of one layer, which share its parameters.
bool isLayerAppliedAgain(const TensorUses::Use& first, const TensorUses::Use& second);

}  // namespace onnxfit
