#pragma once

#include <map>

#include "layout/packing.h"

namespace onnxfit {

/// How a State lies in memory: boxes that cover it once, one after the other, each with a packing of its own.
/// The State itself is then a row-major tensor of `storedShape`, and what the model reads is a view of that.
struct WeightLayout {
  struct Part {
    Packing packing;
    std::string creator;            ///< The consumer that asked for it, if any.
    std::vector<std::string> path;  ///< The operations from the State to that consumer.
  };

  Shape shape;
  std::vector<Part> parts;

  bool isRowMajor() const { return parts.empty() || (parts.size() == 1 && parts[0].packing.isRowMajor()); }
  bool storesAlike(const WeightLayout& other) const;
  Shape storedShape() const;

  Value pack(Value logical) const;
  Tensor pack(const Tensor& logical) const;
  /// A box of the logical tensor. It is a view if the box lies within one part.
  Value unpack(Value stored, const Box& box) const;
  Tensor unpack(const Tensor& stored) const;
};

/// By State. One that is absent is row-major.
using WeightLayouts = std::map<std::string, WeightLayout>;

/// Each State's parts, one to a line.
std::string toString(const WeightLayouts& layouts);

/// The same computation on States that are stored in these layouts. Elementwise work on a weight, such as a mask, is
/// done in its layout too. Autodiff comes after this, so gradients, moments and shards have their weight's layout.
Graph storeInLayouts(const Graph& graph, const WeightLayouts& layouts);

}  // namespace onnxfit
