// Data for the contrastive loss, and its batches that are too large for one run.
#pragma once

#include "data/arrays.h"
#include "session/padding.h"
#include "session/session.h"
#include "train/loss.h"

namespace onnxfit {

/// The array that holds the second member of each pair, for this input.
inline std::string pairedName(const std::string& input) { return input + "_pair"; }

/// The second members' arrays, by their input's name. `firsts` are the arrays of the first.
NamedTensors secondMembers(const NamedTensors& firsts, const std::vector<onnx::ValueRecord>& inputs,
                           const ArrayFile& file);

/// The padding that both members of each pair have.
Padding findPaddingOfPairs(const Dataset& data, const std::vector<onnx::ValueRecord>& inputs);

/// A recipe that runs the model on both members of each pair. Its one output is their embeddings.
Recipe embeddingRecipe(const LossSpec& loss, const std::string& tensor, const onnx::ImportSettings& settings);

/// The loss of a batch's embeddings. If a PairComparison has annotated it, that is its share in the whole batch's loss.
Objective lossOfPairs(const LossSpec& loss, Value embeddings, const Batch& batch);

/// The contrastive loss of a batch that comes in parts. All parts are embedded first, with nothing kept for a backward
/// pass, and then compared. Each part can then be run again and trained on, against the gradient of its embeddings.
class PairComparison {
 public:
  PairComparison(Session& session, Recipe embedding, double temperature);

  /// Takes the parts in order. `inputs` must have the key of the random numbers that training on it will have.
  void embed(const Batch& part, const NamedTensors& inputs);
  /// The outputs of the whole batch's loss.
  NamedTensors compare();
  /// After that, adds to a part what `lossOfPairs` needs. It starts at this pair of the whole batch.
  void annotate(Batch& part, int64_t first) const;

 private:
  Session& session_;
  Recipe embedding_;
  double temperature_;
  std::vector<Tensor> parts_;
  NamedTensors annotations_;
};

}  // namespace onnxfit
