// The passes that simplify, recognise and fuse, in the order in which compile/passes.cc runs them. Each has a file of
// its own. A fusion replaces nodes only if the back end has a kernel for the result.
#pragma once

#include <functional>

#include "ir/factors.h"
#include "ir/graph.h"

namespace onnxfit {

/// A question to the back end.
using NodeTest = std::function<bool(const Node&)>;

/// Replaces each Scan of at most `mostTurns` with a copy of its body for each turn, which can fuse with its neighbours.
Graph unrollLoops(Graph graph, int64_t mostTurns);

/// Drops the stacked results of each Scan that nothing reads, such as those saved for a gradient that was not taken.
Graph pruneLoops(Graph graph);

/// Folds constants, drops arithmetic that changes nothing, and computes on broadcast operands before they are
/// stretched. States and Inputs are never folded.
Graph simplify(const Graph& graph);

/// Takes a table's rows before they are widened, dequantised or rounded, instead of after. So only they are, and the
/// gradient stays a list of rows.
Graph lookUpFirst(const Graph& graph);

/// Gives a zero gradient to each weight that reaches the loss (the first output) in `original` but not in `simplified`,
/// as behind an empty product. Such a weight would otherwise have no gradient, and would stop decaying.
Graph keepWeights(const Graph& original, Graph simplified);

/// Finds layer norm, GELU and attention where an exporter has spelt them out, and puts composites in their place.
/// Runs on a simplified graph before autodiff, since their backward graphs are much harder to match.
Graph recognise(const Graph& graph);

/// Gives the attribute {rounded} to the convolutions and attention nodes that `wantsRounded` accepts. It allows the
/// back end to round their factors and results to bfloat16, and the precision pass counts such a convolution as a large
/// product. This comes before decomposition, because a back end may have an attention kernel in bfloat16 alone.
/// Attention whose bias is sure to hide all later keys also gets {causal}.
Graph markRounded(const Graph& graph, const NodeTest& wantsRounded);

inline bool isRounded(const Node& node) { return node.attributes.has("rounded"); }

/// Replaces each composite for which `hasKernel` is false with its decomposition.
Graph decomposeUnless(const Graph& graph, const NodeTest& hasKernel);

/// Lets attention compute its own masks instead of reading stored ones. The elementwise nodes and random numbers behind
/// the masks become its {body}, and keys and values lose the repetition that grouped queries gave them. This pass runs
/// after autodiff and partitioning, which therefore see plain operands.
Graph fuseIntoAttention(const Graph& graph, const NodeTest& canFuse);

/// Rows that are looked up only to be summed or concatenated are not stored, and neither are the repeated rows that
/// are the gradient of such a sum. Makes BagSum and GatherConcat.
Graph fuseLookups(const Graph& graph, const NodeTest& hasKernel);

/// A few rows that are scattered into zeros for one fused group are spread out by that group instead, so that a table's
/// update needs no dense gradient. Makes ScatterFused, and so comes after `fuse`.
Graph fuseScatters(const Graph& graph, const NodeTest& hasKernel);

/// Matmuls and norms work on matrices, which the model reshapes to [batch, tokens, features] and back. This moves the
/// elementwise work between them onto the matrices, so that the reshapes cancel and cannot block fusion.
Graph sinkReshapes(const Graph& graph);

/// Gives {factors} to each product, convolution and attention node that is large enough to gain by it.
/// A loop packs its weights once, so in its body even one row gains.
Graph markFactors(const Graph& graph, Factors factors, bool isLoopBody);

/// Groups elementwise nodes of one shape into Fused nodes, each of which makes one pass over memory. A group may also
/// either start with one convolution or matmul of two matrices, whose operands are then its first two, or end in sums
/// over one set of axes. `canFuse` says which nodes of those kinds the back end accepts in a group.
Graph fuse(const Graph& graph, const NodeTest& canFuse);

/// Lets a product read a narrow right factor as it is stored, with the Dequantise or Cast in one Fused node around it.
/// That node's first operands are the scales and zero points, if any, and the product's own follow.
Graph fuseWidening(const Graph& graph, const NodeTest& hasKernel);

/// Gives each large product of two float32 matrices bfloat16 operands, and stores the activations between such products
/// in bfloat16 too. All arithmetic but the products' multiplications stays float32, as do the leaves and the roots.
///
/// It runs after fusion, when every value is one that gets stored. A conversion goes into the kernel that writes or
/// reads the value, as a Cast in the body of a Fused node, if `hasKernel` accepts that node. A product's operand that
/// no kernel can round, such as a weight, gets one Cast of its own for all its uses.
Graph lowerToBFloat16(const Graph& graph, const NodeTest& hasKernel);

/// For a back end without epilogues: makes c + a b one Fused node, on a, b and c.
Graph fuseAccumulation(const Graph& graph);
bool isAccumulation(const Node& node);

}  // namespace onnxfit
