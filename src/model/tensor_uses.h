#pragma once

#include <unordered_map>

#include "onnx/lowering.h"

namespace onnxfit {

/// What a float tensor stored in the file is for.
enum class TensorKind { Parameter, Statistic, Constant };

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
  /// The verdict on a tensor, if these were its only direct uses.
  Verdict judge(const std::string& name, const Tensor& value, const std::vector<Use>& direct) const;

 private:
  void addNodes(const onnx::GraphRecord& graph, const onnx::Names& outputs);
  Verdict judgeUse(const std::string& name, const Tensor& value, const Use& use) const;
  bool isBias(const Use& use) const;
  bool isStandIn(const std::string& name, const Tensor& value, const Use& use) const;
  bool followsLayer(const std::string& name, int depth) const;
  bool normalisesInput(const Tensor& value, const Use& use) const;
  bool isRawInput(const std::string& name, int depth) const;
  bool dependsOnFloatInput(const std::string& name) const { return fromFloatInput_.contains(name); }
  bool reaches(const onnx::NodeRecord& node, const std::function<bool(const Use&)>& isGoal, int depth) const;
  const onnx::NodeRecord* producerOf(const std::string& name) const;

  std::set<std::string> inputs_;
  std::set<std::string> outputs_;
  std::set<std::string> fromInput_;
  std::set<std::string> fromFloatInput_;
  std::unordered_map<std::string, std::vector<Use>> uses_;
  std::unordered_map<std::string, const onnx::NodeRecord*> producers_;
  std::unordered_map<std::string, std::string> returnedAs_;  ///< From the result of a branch to that of its If.
};

/// Whether an exporter made the name up, as opposed to taking it from the model's source.
bool isAnonymous(const std::string& name);
/// The dotted name that the model's source would give this operand, such as "encoder.layer.0.query.weight".
std::string sourceName(const TensorUses::Use& use, const Tensor& value);
/// Whether the exporter's notes show that two uses are calls of one layer, which share its parameters.
bool isLayerAppliedAgain(const TensorUses::Use& first, const TensorUses::Use& second);

}  // namespace onnxfit
