// Which rows of each value a graph's results depend on. The answer is in terms of a few sets of rows, whose members
// each batch's masks and labels then decide.
#pragma once

#include <algorithm>
#include <functional>
#include <set>

#include "rows/digits.h"

namespace onnxfit {

/// A reason for rows to count: a node reads them, or they are keys that a query sees.
struct Cause {
  Shape grid;
  Value flags;  ///< The rows that are read. Null for keys.

  Value mask;               ///< [sequences, heads, queries, keys], with an axis of size 1 wherever it repeats.
  int64_t queries = 0;      ///< In each sequence.
  std::set<int> querySets;  ///< They may include kAllRows.
};
inline constexpr int kAllRows = -1;

/// The rows that count for any of some causes.
struct RowSet {
  std::set<int> causes;
  Shape grid;
  bool hasKeys = false;
  bool isPacked = false;        ///< Some value is stored as these rows.
  double operationsPerRow = 0;  ///< Of those values.
};

struct Demand {
  RowAxes axes;
  int set;
  /// The value is on its way into a softmax, and hides the other rows itself. So they must not be replaced by zeros.
  bool holdsMask = false;
};
using Demands = std::vector<Demand>;

enum class Storage {
  Whole,
  Packed,   ///< Only the rows that count, one after the other, as if they were one sequence.
  Trimmed,  ///< Each sequence, without the positions that count in none.
};

struct NodeRows {
  Storage storage = Storage::Whole;
  Demands result;                 ///< An element counts only if it is in all of these, as attention's scores have two.
  std::vector<Demands> operands;  ///< What the node then needs of each.
};

struct DemandSpec {
  int64_t examples;
  /// Whether attention can work on packed rows. Otherwise it is trimmed.
  std::function<bool(const Node&)> canPack;
  /// These outputs need no rows beyond those that the others do. The rest of them is left unspecified.
  std::set<std::string> taps;
};

struct RowDemand {
  /// It gets nodes that compute the causes' values.
  RowDemand(Graph forward, const DemandSpec& spec);

  bool savesAnything() const { return std::ranges::any_of(sets, &RowSet::isPacked); }

  Graph graph;
  std::vector<NodeRows> nodes;  ///< By id, for those of the forward graph.
  std::vector<Cause> causes;
  std::vector<RowSet> sets;
  bool trims = false;
  bool isExampleMajor = true;  ///< No packed value has its positions ahead of its sequences.
  double packedShare = 0;      ///< Of the products' operations.
  std::string obstacle;        ///< What needs every row of the last product that is not packed, if there is one.
};

}  // namespace onnxfit
