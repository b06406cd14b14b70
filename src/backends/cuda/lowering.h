// From nodes to routines. Each family of primitives has a file.
#pragma once

#include "backends/cuda/loop.h"
#include "backends/cuda/plans.h"
#include "ir/index_check.h"

namespace onnxfit::cuda {

/// What a kernel leaves in device memory when an index is out of range.
struct Fault {
  int64_t check = 0;  ///< The failed check's number, from 1.
  int64_t index = 0;
};

/// What all routines of a back end share.
struct Context {
  /// Keeps the first node of each `reason`.
  void noteSlowPath(const Node& node, std::string_view reason);

  LibraryPlans plans;
  int64_t mostAttentionBytes;
  std::vector<IndexCheck> checks;
  std::vector<std::string> slowPaths;
};

/// A node whose routine is being written. A tensor may be stored in bfloat16 where the node has float32.
struct Site {
  const Node& node;
  std::vector<Strided> in;
  std::vector<Strided> out;
  bool overwritesFirstOperand;
  Routine& routine;
  Context& context;

  /// The dtype that the node computes in.
  DType dtype() const { return node.operands[0].dtype(); }
};

bool canLower(const Node& node);
/// Rejects a node that has no kernel, by name.
Routine lower(const KernelSpec& spec, Context& context);

/// For a Fused node that is one primitive between conversions, that primitive. Otherwise the node itself.
const Node& coreOf(const Node& node);
/// The shape that the node loops over, if it is an elementwise primitive, a sum, or a group of those.
std::optional<Shape> loopShapeOf(const Node& node);

/// Statements that compute an elementwise graph from x0, x1, ... The result of the node with id 7 is v7. A Random
/// node needs `draw`, its number in [0, 1), to be defined.
std::string statementsOf(const Graph& body);

void lowerGroup(const Site& site);
void lowerMovement(const Site& site);
void lowerRandom(const Site& site);
void lowerIndexing(const Site& site);
void lowerAlongAxes(const Site& site);
void lowerRows(const Site& site);
void lowerMatMul(const Site& site);
void lowerConvolution(const Site& site);
void lowerPool(const Site& site);
void lowerAttention(const Site& site);

/// Whether cuDNN can do this Attention or AttentionGrad.
bool hasAttentionPlan(const Node& node, Context& context);

/// `argSort` and `cumSum` work along the middle axis of three. The sort is stable.
void argSort(Routine& routine, const Strided& order, const Strided& keys, bool descending);
void cumSum(Routine& routine, const Strided& sums, const Strided& terms);

}  // namespace onnxfit::cuda
