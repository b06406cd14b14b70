// What a model means. It is worked out once, from one import, and everything else reads it.
#pragma once

#include "model/inputs.h"
#include "model/scores.h"

namespace onnxfit {

enum class Answer { Unknown, Yes, No };

/// An output, or a tensor on the way to one.
struct TensorFacts : Scores {
  TensorType type;  ///< In the batch that was studied.
  std::optional<int64_t> exampleAxis;
  std::optional<int64_t> tokenAxis;        ///< Its positions are those of an input.
  std::string mask;                        ///< The input that says which of those positions are real, if any.
  Answer isIndependent = Answer::Unknown;  ///< Whether each element depends on one example alone.
  Answer isCausal = Answer::Unknown;       ///< Whether no position depends on a later one.
};

struct Signature {
  /// Of some tensors of a model. `sample` shows which shapes the inputs have.
  static Signature of(const onnx::Model& model, const onnx::Names& tensors, const ArrayFile& sample,
                      int64_t replicas = 1);
  /// Without data, it tries shapes that suit the declared ones.
  static Signature of(const onnx::Model& model, const onnx::Names& tensors);

  ModelInputs inputs;
  std::map<std::string, TensorFacts> tensors;
  int64_t examples = 0;  ///< In the batch that was studied.
  /// The model has no axis of examples: the rows of its data are the steps of one sequence.
  bool rowsAreSequence = false;
  /// Why the model could not be imported. Only the inputs' declared facts are then known.
  std::string failure;
};

}  // namespace onnxfit
