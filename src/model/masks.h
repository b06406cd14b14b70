#pragma once

#include "data/batch.h"
#include "model/roles.h"

namespace onnxfit {

/// Finds the masks among a graph's Inputs by what the graph does with them: a mask hides positions from a softmax, or
/// multiplies them by zero. Returns, for each, the first node at which it does.
std::map<std::string, const Node*> findMasks(const Graph& graph, const Batch& batch, InputRoles& roles);

/// A mask of this type under which all positions are real.
Tensor withoutPadding(const TensorType& type, const InputFacts& mask);

/// Rotates each example's padding from its start to its end, in all the arrays that have the mask's positions. A graph
/// that only counts its mask cannot hide any other.
void moveLeftPaddingRight(NamedTensors& arrays, const std::string& mask);

/// The first example that starts with padding, if any.
std::optional<int64_t> findLeftPadding(const Tensor& mask, bool marksPadding = false);

}  // namespace onnxfit
