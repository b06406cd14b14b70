// Place nodes, with which a graph tells the partitioner how the ranks hold a value.
#pragma once

#include <algorithm>
#include <array>

#include "ir/builder.h"

namespace onnxfit {

enum class PlaceMode {
  Whole,       ///< Each replica has all of the value.
  Shard,       ///< Each member of a shard group has a chunk of it.
  PartialSum,  ///< The value is the sum of what the replicas have each computed on their own.
  Local,       ///< Of a scalar: each replica keeps its own partial sum, which costs no collective.
  Gate,        ///< Whole, and needed as soon as the first gradient is.
  Staged,      ///< The value passes {from} one stage of a pipeline {to} another.
};

/// As the IR's text spells them.
inline constexpr std::array kPlaceModeNames = {"whole", "shard", "partial_sum", "local", "gate", "staged"};

inline PlaceMode placeModeOf(const Node& place) {
  return PlaceMode(std::ranges::find(kPlaceModeNames, place.attributes.text("as")) - kPlaceModeNames.begin());
}

inline Value placed(Value x, PlaceMode mode, Attributes attributes = {}) {
  attributes.set("as", kPlaceModeNames.at(static_cast<size_t>(mode)));
  return apply(Op::Place, {x}, attributes);
}

inline Value staged(Value x, int64_t from, int64_t to) {
  return placed(x, PlaceMode::Staged, {{"from", from}, {"to", to}});
}

inline bool isStaged(const Node& node) { return node.op == Op::Place && placeModeOf(node) == PlaceMode::Staged; }

}  // namespace onnxfit
