#pragma once

#include <functional>

#include "onnx/name_index.h"

namespace onnxfit {

/// How one vector is made of a text's tokens. In the order of `--pool`'s choices.
enum class Pooling { Mean, First };

struct HeadSpec {
  enum class Kind { Classifier, Regressor };

  /// From the values of `--head` and `--pool`.
  static HeadSpec parse(const std::string& head, const std::string& pool);

  Kind kind;
  int64_t size;
  Pooling pool;
};

/// The name of a new head's output.
inline constexpr const char* kHeadOutput = "logits";

struct HeadContext {
  /// The type of any tensor of the model as it stands, for some batch.
  std::function<TensorType(const std::string&)> typeOf;
  std::function<void(const std::string&)> notice;
  Shape labelShape;  ///< For the same batch.
  uint64_t seed;
};

/// The linear layer that a tensor is the result of, but for a bias, reshaping and a final softmax or sigmoid.
const onnx::NodeRecord* findLastLayer(onnx::Definition tensor);

/// Adds a linear layer on `source` as ONNX nodes, so that what trains is exactly what is written. Its output comes
/// first among the model's. With `replaceLastLayer`, a linear layer that computes `source` makes way for it. Features
/// are pooled over tokens or pixels, unless the labels have a value for each. Returns the names of the new weights.
onnx::Names addHead(onnx::Model& model, const HeadSpec& spec, const std::string& source, bool replaceLastLayer,
                    const HeadContext& context);

}  // namespace onnxfit
