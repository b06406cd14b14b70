// What the numbers in a tensor are, and the logits behind them if they are probabilities.
#pragma once

#include <optional>

#include "ir/graph.h"

namespace onnxfit {

enum class Meaning {
  Features,
  Logits,         ///< The result of a last layer, with no activation behind it.
  Distribution,   ///< Probabilities that add up to 1 along the class axis.
  Probabilities,  ///< Each of its own yes or no.
  LogProbabilities,
  Decision,  ///< Not floats at all.
};
std::string_view nameOf(Meaning meaning);
constexpr bool isProbability(Meaning meaning) {
  return meaning >= Meaning::Distribution && meaning <= Meaning::LogProbabilities;
}

struct Scores {
  Meaning meaning = Meaning::Features;
  std::optional<int64_t> classAxis;  ///< Or that of the channels, for features.
  std::string reason;
};

/// Goes by the graph's structure, and where that cannot tell, by what it makes of random values from its last layers.
/// It cannot tell logits from features. Nodes may be added to the graph.
Scores interpret(Value y);

/// Values in the shape of `y` whose softmax over the classes is what `y` says. They are the graph's own logits, if it
/// has any, and otherwise logarithms.
Value logitsOf(Value y, Meaning meaning);
/// Likewise, values whose sigmoid is each element's probability.
Value logOddsOf(Value y, Meaning meaning);

}  // namespace onnxfit
