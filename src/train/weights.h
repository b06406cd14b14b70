#pragma once

#include "onnx/model.h"
#include "onnxfit/options.h"

namespace onnxfit {

/// A float tensor stored in the file, and what training does with it.
struct StoredTensor {
  enum class Role { Trained, Frozen, Statistic, Constant };

  std::string name;
  onnx::Names aliases;  ///< The path of its node, for an anonymous tensor, and the names of its copies.
  Tensor value;
  Role role;
  std::string reason;
  std::string tiedTo;  ///< The tensor that this is a second copy of. They train as one.
  bool isTransposedCopy = false;

  /// Whether it has a State of its own.
  bool isState() const { return role != Role::Constant && tiedTo.empty(); }
  bool matches(const std::string& glob) const;
};

using StoredTensors = std::vector<StoredTensor>;

/// Decides which tensors are weights, judging by the part of the graph that `outputs` need.
StoredTensors findWeights(const onnx::Model& model, const onnx::Names& outputs);

/// Applies `--train` and `--freeze`. The tensors of a new head train regardless.
void selectWeights(StoredTensors& tensors, const WeightOptions& options, const onnx::Names& head = {});

/// Rejects a glob that matches none of the tensors.
void requireMatch(const StoredTensors& tensors, const std::string& flag, const std::string& glob);

}  // namespace onnxfit
