// Knowledge distillation (Hinton et al., 2015): how far a model's output is from its teacher's.
#pragma once

#include "train/objective.h"

namespace onnxfit {

class Divergence {
 public:
  enum class Of {
    Classes,  ///< Kullback-Leibler, between both softmaxes at a temperature.
    Flags,    ///< The same for each element's sigmoid.
    Numbers,  ///< The squared difference.
  };

  Divergence(const ObjectiveContext& context, Of kind);

  /// The teacher's output as logits, log-odds or numbers, like `student`, whose examples are in front.
  Value targetFor(Value student, Value teacher) const;
  /// For each element. Classes lie on the last axis, which the result lacks.
  Value between(Value student, Value target) const;

 private:
  Of kind_;
  double temperature_;
  std::string path_;
  TensorFacts teacher_;
};

}  // namespace onnxfit
