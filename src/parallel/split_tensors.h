#pragma once

#include <map>

#include "parallel/mesh.h"
#include "parallel/placement.h"

namespace onnxfit {

/// By State. One that is absent is whole on every device.
using WeightSplits = std::map<std::string, Split>;

/// How devices can compute a node from a split operand, if they can. Unlike a batch, a fused projection is also sliced
/// along the axis that is split.
std::optional<Strategy> strategyFromOperand(const Node& node, size_t position, const Split& split);

/// One device's share of a forward graph whose States are split like this. It is right for any splits, and quick for
/// those of `chooseSplits`.
///
/// Splits spread by the axis rules. Partial sums are all-reduced, and their gradient passes straight through. A whole
/// value that meets a split one passes unchanged, and its gradient is all-reduced. So autodiff needs to know nothing of
/// devices, and each device gets the same bits for whatever is whole.
Graph splitTensors(const Graph& forward, const WeightSplits& splits, const Mesh& mesh, int64_t device);

}  // namespace onnxfit
