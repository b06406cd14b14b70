#pragma once

#include "support.h"

namespace onnxfit::test {

/// Stands for the number of examples. It is a prime, so every axis that grows with the batch is a multiple of it.
inline constexpr int64_t kBatch = 10007;

/// A forward graph with one output, and all that it takes to train it.
struct GrownModel {
  std::shared_ptr<const Graph> graph;
  NamedTensors weights;
  NamedTensors data;  ///< The Inputs and the "labels", for all examples.
  std::string loss;
  bool mixesExamples = false;
};

/// Puts the layers of real models, in the forms that exporters give them, between the moves of a GraphGrower. Their
/// sizes are odd, and often one or even zero.
GrownModel growModel(Random& random, int64_t examples);

/// An encoder or a decoder, on data with padding, labels for some tokens and shared prefixes. In some, the padding
/// matters.
GrownModel growTextModel(Random& random, int64_t examples);

inline bool oneIn(Random& random, int64_t count) { return between(random, 1, count) == 1; }

template <class T>
T oneOf(Random& random, std::initializer_list<T> choices) {
  return choices.begin()[between(random, 0, std::ssize(choices) - 1)];
}

}  // namespace onnxfit::test
