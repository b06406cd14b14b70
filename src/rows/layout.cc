#include "rows/layout.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "base/error.h"

namespace onnxfit {
namespace {

/// Packing copies rows at its borders, and each list is another size that may vary. So either must save a tenth.
constexpr double kMostKept = 0.9;

/// A tally has these for each set, and then the count of the shared rows.
enum Figure : size_t { kCount, kEnd, kDistanceFromEnd, kFigures };

std::set<int> causesWithKeys(const RowDemand& demand) {
  std::set<int> causes;
  for (const RowSet& set : demand.sets) {
    if (set.hasKeys) causes.insert(set.causes.begin(), set.causes.end());
  }
  return causes;
}

/// The rows of a group that a list holds. With `prefixes`, that is only the first of equal ones.
Ints listed(const RowFlags& flags, const Ints& prefixes, int64_t first, int64_t end) {
  Ints rows;
  std::set<int64_t> seen;
  for (int64_t row = first; row < end; ++row) {
    if (flags[row] && (prefixes.empty() || seen.insert(prefixes[row]).second)) rows.push_back(row);
  }
  return rows;
}

int64_t mostListed(const RowFlags& flags, const Ints& prefixes, const Ints& groups) {
  const int64_t length = std::ssize(flags) / groups.back();
  int64_t most = 0;
  for (size_t group = 0; group + 1 < groups.size(); ++group)
    most = std::max(most, std::ssize(listed(flags, prefixes, groups[group] * length, groups[group + 1] * length)));
  return most;
}

/// 8, 16, 24, 32, 48, 64, 96, 128...
int64_t windowFor(int64_t length) {
  constexpr int64_t kFinestStep = 8;
  return roundUp(std::max<int64_t>(length, 1), std::max<int64_t>(std::bit_floor<uint64_t>(length) / 2, kFinestStep));
}

std::map<Shape, Chunk> chooseWindows(const RowDemand& demand, const Ints& tally) {
  std::map<Shape, std::pair<int64_t, int64_t>> extents;
  for (size_t set = 0; set < demand.sets.size(); ++set) {
    auto& [end, distanceFromEnd] = extents[demand.sets[set].grid];
    end = std::max(end, tally[set * kFigures + kEnd]);
    distanceFromEnd = std::max(distanceFromEnd, tally[set * kFigures + kDistanceFromEnd]);
  }
  std::map<Shape, Chunk> windows;
  for (const auto& [grid, extent] : extents) {
    const int64_t count = windowFor(std::min(extent.first, extent.second));
    if (count < grid[1]) windows[grid] = {extent.first <= count ? 0 : grid[1] - count, count};
  }
  return windows;
}

bool isNearlyAll(int64_t part, int64_t whole) {
  return static_cast<double>(part) >= kMostKept * static_cast<double>(whole);
}

}  // namespace

Ints tallyRows(const RowDemand& demand, const Census& census, const Ints& groups) {
  Ints tally;
  for (const RowSet& set : demand.sets) {
    const RowFlags rows = census.rowsOf(set.causes);
    const int64_t length = set.grid[1];
    std::array<int64_t, kFigures> figures = {set.isPacked ? mostListed(rows, {}, groups) : 0};
    for (int64_t row = 0; row < std::ssize(rows) && demand.trims; ++row) {
      if (!rows[row]) continue;
      figures[kEnd] = std::max(figures[kEnd], row % length + 1);
      figures[kDistanceFromEnd] = std::max(figures[kDistanceFromEnd], length - row % length);
    }
    tally.insert(tally.end(), figures.begin(), figures.end());
  }
  constexpr int64_t kUnshared = int64_t{1} << 48;
  tally.push_back(census.prefixes.empty() ? kUnshared
                                          : mostListed(census.rowsOf(causesWithKeys(demand)), census.prefixes, groups));
  return tally;
}

RowLayout::RowLayout(const RowDemand& demand, const Ints& tally, int64_t groupCount, int64_t batches)
    : groups(groupCount), lists(demand.sets.size()) {
  if (demand.trims) windows = chooseWindows(demand, tally);
  std::iota(lists.begin(), lists.end(), 0);
  std::vector<int> packed = lists;
  std::erase_if(packed, [&](int set) { return !demand.sets[set].isPacked; });
  std::ranges::stable_sort(packed, std::greater(), [&](int set) { return demand.sets[set].causes.size(); });

  std::map<int, int64_t> counts;  // By list.
  const auto countOf = [&](int set) { return tally[set * kFigures + kCount]; };
  const auto keys = std::ranges::find_if(packed, [&](int set) { return demand.sets[set].hasKeys; });
  if (keys != packed.end() && !isNearlyAll(tally.back(), countOf(*keys))) counts[*(sharedList = *keys)] = tally.back();
  for (const int set : packed) {
    const RowSet& own = demand.sets[set];
    const auto serves = [&](const auto& list) {
      if (list.first == sharedList) return own.hasKeys;
      return std::ranges::includes(demand.sets[list.first].causes, own.causes) &&
             isNearlyAll(countOf(set), list.second);
    };
    const auto list = std::ranges::find_if(counts, serves);
    list != counts.end() ? lists[set] = list->first : counts[set] = countOf(set);
  }

  std::map<int, double> weights;
  for (const int set : packed) weights[lists[set]] += demand.sets[set].operationsPerRow;
  // To round a count up adds at most one part in this many to the work, and on average a third of that.
  const double fineness = batches < 4 ? 3 : batches < 64 ? 8 : 16;
  double work = 0;
  for (const auto& [list, count] : counts) work += weights[list] * static_cast<double>(count);
  for (const auto& [list, count] : counts) {
    const Shape& grid = demand.sets[list].grid;
    const int64_t all = grid[0] * windowOf(grid).count;
    const double affordable =
        std::min(work / std::max(weights[list], 1.0) / fineness, 2.0 * static_cast<double>(count));
    const int64_t capacity = roundUp(std::max<int64_t>(count, 1), std::bit_floor(std::max<uint64_t>(affordable, 8)));
    if (!isNearlyAll(groups * capacity, all)) capacities[list] = capacity;
  }
  if (sharedList && !capacities.contains(*sharedList)) sharedList.reset();
  if (!packs()) *this = {};
}

std::string nameOf(RowIndex index, int list) {
  constexpr std::array kNames = {"rows", "sequences", "positions", "summands", "places", "owners"};
  return fmt::format("onnxfit::{}/{}", kNames.at(static_cast<size_t>(index)), list);
}

NamedTensors indexRows(const RowDemand& demand, const RowLayout& layout, const Census& census, const Ints& groups) {
  NamedTensors inputs;
  for (const auto& [list, capacity] : layout.capacities) {
    const Shape& grid = demand.sets[list].grid;
    const Chunk window = layout.windowOf(grid);
    const bool isShared = list == layout.sharedList;
    const RowFlags flags = census.rowsOf(isShared ? causesWithKeys(demand) : demand.sets[list].causes);
    const auto inWindow = [&](int64_t row) { return row / grid[1] * window.count + row % grid[1] - window.first; };
    std::map<RowIndex, Ints> indices;
    Ints& owners = indices[RowIndex::Owners] = Ints(grid[0] * window.count, -1);
    std::map<int64_t, int64_t> placeOfPrefix;
    for (int64_t group = 0; group < layout.groups; ++group) {
      const int64_t first = groups[group] * grid[1];
      const Ints rows = listed(flags, isShared ? census.prefixes : Ints(), first, groups[group + 1] * grid[1]);
      for (int64_t i = 0; i < capacity; ++i) {
        const bool isSpare = i >= std::ssize(rows);
        const int64_t row = !isSpare ? rows[i] : rows.empty() ? first + window.first : rows[0];
        indices[RowIndex::Rows].push_back(inWindow(row));
        indices[RowIndex::Sequences].push_back(row / grid[1]);
        indices[RowIndex::Positions].push_back(row % grid[1] - window.first);
        indices[RowIndex::Summands].push_back(isSpare ? -1 : row / grid[1]);
        if (!isSpare) owners[inWindow(row)] = group * capacity + i;
        if (!isSpare && isShared) placeOfPrefix[census.prefixes[row]] = group * capacity + i;
      }
    }
    Ints& places = indices[RowIndex::Places] = owners;
    for (int64_t row = 0; row < std::ssize(flags) && isShared; ++row) {
      if (flags[row]) places[inWindow(row)] = placeOfPrefix.at(census.prefixes[row]);
    }
    for (const auto& [index, values] : indices)
      inputs[nameOf(index, list)] = Tensor::ofInts({DType::I64, {std::ssize(values)}}, values);
  }
  return inputs;
}

}  // namespace onnxfit
