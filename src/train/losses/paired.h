// What the losses have in common whose examples have several members, such as a question and its answer. The data has
// an array for each input and member: `input_ids`, `input_ids_pair`, and so on.
#pragma once

#include "model/head.h"
#include "train/objective.h"

namespace onnxfit {

class PairedObjective : public Objective {
 public:
  /// With `takesNegatives`, the data may have further members, in `NAME_negative`, `NAME_negative2` and so on.
  PairedObjective(const ObjectiveContext& context, bool takesNegatives);

  void addInputs(NamedTensors& arrays, const ArrayFile& file) const override;
  /// Makes an example's members neighbouring rows, so that the model runs once and replicas keep them together.
  void editInputs(InputValues& values) const override;

 protected:
  static std::string nameOfMember(const std::string& array, int64_t member);
  /// The model's inputs that differ from one member to the next, of those in `arrays`, and the mask.
  onnx::Names inputsOfMembers(const NamedTensors& arrays) const;
  /// Adds the array of a later member, which must have the first member's shape, in that one's dtype.
  void addMember(NamedTensors& arrays, const std::string& name, const ArrayFile& file,
                 const std::string& nameInFile) const;

  /// An array of all members, in the rows that the model's output has. Null if the batch has none.
  static Value inputOfAll(Graph& graph, const Batch& batch, const std::string& array);
  /// In the same rows. Null without a mask.
  Value realPositionsOf(Value output, const Batch& batch) const;

 private:
  std::string loss_;
  bool takesNegatives_;
};

/// Compares the directions of the members' embeddings.
class EmbeddingObjective : public PairedObjective {
 public:
  EmbeddingObjective(const ObjectiveContext& context, bool takesNegatives);

 protected:
  /// Vectors of length 1, in the shape [examples, members, features].
  Value embed(Value output, const Batch& batch) const;

 private:
  Pooling pooling_;
};

}  // namespace onnxfit
