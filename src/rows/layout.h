// How many rows a batch's graph is compiled for, and which they are. Shapes are static, so counts are rounded up to a
// few sizes.
#pragma once

#include <map>

#include "ir/collective.h"
#include "rows/census.h"

namespace onnxfit {

/// What a layout depends on. That of several batches, which are to have one layout, is the greatest of each number.
Ints tallyRows(const RowDemand& demand, const Census& census, const Ints& groups);

/// With the forward graph, this decides the packed one.
struct RowLayout {
  RowLayout() = default;
  /// Each size must be compiled, so the more `batches` there are to share that cost, the finer the sizes are.
  RowLayout(const RowDemand& demand, const Ints& tally, int64_t groups, int64_t batches);
  bool operator==(const RowLayout&) const = default;

  bool packs() const { return !capacities.empty() || !windows.empty(); }
  /// The positions that are kept on a grid.
  Chunk windowOf(const Shape& grid) const { return windows.contains(grid) ? windows.at(grid) : Chunk{0, grid[1]}; }

  int64_t groups = 1;  ///< Each replica has rows of its own, and equally many.
  /// By set: the one whose list of rows it uses, which holds its own rows and few more.
  std::vector<int> lists;
  std::map<int, int64_t> capacities;  ///< Of each list's groups. A list that is not here would save too little.
  std::optional<int> sharedList;      ///< It holds equal rows once.
  std::map<Shape, Chunk> windows;
};

/// The int64 Inputs that describe a list. Positions count from the start of their window.
enum class RowIndex {
  Rows,       ///< For each packed row: the row of the grid. The spare ones repeat their group's first.
  Sequences,  ///< That row's sequence,
  Positions,  ///< and its position.
  Summands,   ///< Its sequence, but -1 for a spare row.
  Places,     ///< For each row of the grid: the packed row, or -1.
  Owners,     ///< The same, but -1 also where an earlier row has that place.
};
std::string nameOf(RowIndex index, int list);

/// All those Inputs.
NamedTensors indexRows(const RowDemand& demand, const RowLayout& layout, const Census& census, const Ints& groups);

}  // namespace onnxfit
