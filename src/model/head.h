#pragma once

#include <array>

#include "checkpoint/adapter.h"
#include "onnx/name_index.h"

namespace onnxfit {

/// How one vector is made of a text's tokens. In the order of `--pool`'s choices.
enum class Pooling { Mean, First, Last };
/// Rejects the other kinds, which need tokens.
void requireMeanOfPixels(Pooling pooling);

struct HeadSpec {
  enum class Kind { Classifier, Regressor, Span };

  /// From the values of `--head` and `--pool`.
  static HeadSpec parse(const std::string& head, const std::string& pool);

  Kind kind;
  int64_t size;
  Pooling pool;
};

/// The name of a new head's output.
inline constexpr const char* kHeadOutput = "logits";
/// A span's head has these instead, as Transformers' models have.
inline constexpr std::array kSpanOutputs = {"start_logits", "end_logits"};

/// What a tensor is quantised or dequantised from.
onnx::Definition withoutRounding(onnx::Definition tensor);

/// Whether a tensor is in the file, but for casts, transposes and quantisation.
bool isStored(onnx::Definition tensor);
/// The linear layer that a tensor is the result of, but for a bias, reshaping and a final softmax or sigmoid.
const onnx::NodeRecord* findLastLayer(onnx::Definition tensor);

/// Adds a linear layer as ONNX nodes, so that what trains is exactly what is written. Its output comes first among the
/// model's. Features are pooled over tokens or pixels, unless the labels have a value for each. Returns the names of
/// the new weights. The head must have its site.
onnx::Names addHead(onnx::Model& model, const SavedHead& head, uint64_t seed);

/// Whether the head has a result for each of its features' positions.
bool keepsPositions(const SavedHead& head);

}  // namespace onnxfit
