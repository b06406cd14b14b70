// Choosing each weight's layout from what its consumers want.
#pragma once

#include <functional>
#include <set>

#include "layout/weight_layout.h"

namespace onnxfit {

/// A consumer that wants an operand in a certain packing.
struct Creator {
  enum class Kind {
    Lookup,  ///< A gather or a scatter. It goes first, unless a Product reads the same table: then it goes last.
    Convolution,
    /// A matmul reads any layout without a copy, only a little slower. So where two matmuls want the same elements in
    /// different orders, as the forward and the backward pass do, neither counts as a creator.
    Product,
  };

  Kind kind;
  Packing packing;
};

using CreatorRule = std::function<std::optional<Creator>(const Node&, size_t operand)>;

/// What every back end wants of a matmul's factors, and of a table whose rows are looked up.
std::optional<Creator> matrixOrTableCreator(const Node& node, size_t operand);

/// A layout for each of these States that the graph reads. The graph should have its backward pass.
///
/// The search goes forward from a State through the nodes that can be unwound, and maps each creator's packing back.
/// Ranked by priority, then elements covered, then place in the graph, each claims what is still unclaimed. After
/// them, a State follows another that it meets elementwise, which must therefore be settled first. In a cycle, the
/// State with the best creator of its own goes first. What nobody claims is row-major.
WeightLayouts chooseLayouts(const Graph& graph, const std::set<std::string>& states, const CreatorRule& creatorOf);

}  // namespace onnxfit
