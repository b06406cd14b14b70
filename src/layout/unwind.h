#pragma once

#include "layout/packing.h"

namespace onnxfit {

/// Whether the node only moves its operands' elements, or treats each on its own, so that a layout can pass through.
/// A Broadcast repeats elements, and a Pad or a shard adds some, so neither can.
bool canUnwind(const Node& node);

/// The packing that an operand needs for the result to have this one. None if those elements make no box of it.
std::optional<Packing> unwind(const Node& node, size_t operand, const Packing& ofResult);

}  // namespace onnxfit
