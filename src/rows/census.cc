#include "rows/census.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "ir/builder.h"
#include "ir/rewrite.h"
#include "rows/hiding.h"

namespace onnxfit {
namespace {

constexpr const char* kIrregularOutput = "irregular";

std::string nameOf(std::string_view kind, size_t number) { return fmt::format("onnxfit::{}/{}", kind, number); }

RowFlags flagsOf(const Tensor& bools) {
  RowFlags flags(bools.size());
  for (size_t i = 0; i < flags.size(); ++i) flags[i] = bools.data()[i] != std::byte{0};
  return flags;
}

void unite(RowFlags& flags, const RowFlags& more) {
  for (size_t i = 0; i < flags.size(); ++i) flags[i] = flags[i] || more[i];
}

Value ones(Value condition) { return cast(condition, DType::F32); }

/// `queries` is [sequences, 1, queries, 1], and is 1 for those that count. The result is [sequences, keys].
Value keysSeen(const Cause& cause, Value queries) {
  if (cause.mask.dim(2) == 1) queries = sum(queries, {2});
  // In a row that is masked entirely, every key still has weight.
  const Value isBlind = equal(sum(ones(lessEqual(kLeastShown, cause.mask)), {3}), 0.0);
  const Value times =
      sum(select(lessEqual(cause.mask, kMostHidden), 0.0, queries), {1, 2}) + sum(queries * ones(isBlind), {1, 2});
  return reshape(broadcast(less(0.0, times), {cause.grid[0], 1, 1, cause.grid[1]}), cause.grid);
}

/// How often a query sees anything else than the keys up to its own position, with nothing added to their scores.
Value countIrregular(const Cause& cause, const Values& shown, Value queries, Value keys) {
  const Shape square = {1, 1, cause.grid[1], cause.grid[1]};
  Graph& graph = keys.graph();
  const Value isDue =
      reshape(keys, {cause.grid[0], 1, 1, cause.grid[1]}) & lessEqual(iota(graph, square, 3), iota(graph, square, 2));
  Value isPlain = equal(cause.mask, 0.0);
  for (const Value term : shown) isPlain = isPlain & (term.op() == Op::Broadcast ? term.operand(0) : term);
  const Value isRegular = (isDue & isPlain) | (logicalNot(isDue) & lessEqual(cause.mask, kMostHidden));
  const Value seesNothing = equal(sum(ones(isDue), {3}), 0.0);
  return total(select(isRegular, 0.0, queries)) + total(select(seesNothing, queries, 0.0));
}

}  // namespace

RowFlags Census::rowsOf(const std::set<int>& causes) const {
  RowFlags rows = byCause[*causes.begin()];
  for (const int cause : causes) unite(rows, byCause[cause]);
  return rows;
}

CensusTaker::CensusTaker(RowDemand& demand, std::function<Routine(const Graph&)> compile)
    : demand_(demand), compile_(std::move(compile)), sources_(PrefixSources::find(demand)) {
  if (sources_ && !sources_->obstacle.empty()) prefixObstacle_ = std::exchange(sources_, std::nullopt).value().obstacle;
  std::vector<NamedValue> reads;
  std::vector<NamedValue> keys;
  Value irregular;
  for (size_t i = 0; i < demand.causes.size(); ++i) {
    const Cause& cause = demand.causes[i];
    if (cause.flags) {
      reads.push_back({nameOf("rows", i), cause.flags});
      continue;
    }
    const Value queries = input(demand.graph, nameOf("queries", i), {DType::F32, {cause.grid[0], 1, cause.queries, 1}});
    const Value seen = keys.emplace_back(NamedValue{nameOf("rows", i), keysSeen(cause, queries)}).value;
    if (!sources_) continue;
    const Value count = countIrregular(cause, sources_->shown, queries, seen);
    irregular = irregular ? irregular + count : count;
  }
  if (sources_) {
    keys.push_back({kIrregularOutput, irregular});
    for (size_t i = 0; i < sources_->rows.size(); ++i) reads.push_back({nameOf("source", i), sources_->rows[i]});
  }
  reads_.graph = graphOf(reads);
  keys_.graph = graphOf(keys);
}

Graph CensusTaker::graphOf(const std::vector<NamedValue>& outputs) {
  Values values;
  for (const NamedValue& output : outputs) values.push_back(output.value);
  const std::vector<bool> isNeeded = findAncestors(demand_.graph, values);
  Graph graph;
  GraphCopier copier(demand_.graph, graph);
  for (const Node* node : demand_.graph.nodes()) {
    if (!isNeeded[node->id]) continue;
    // The step checks its indices itself.
    node->op == Op::CheckIndex ? copier.bind(node->result(), copier[node->operands[0]])
                               : static_cast<void>(copier.copy(*node));
    if (node->op == Op::Input && node->id < std::ssize(demand_.nodes)) inputs_.insert(node->attributes.text("name"));
  }
  for (const auto& [name, value] : outputs) graph.outputs.push_back({name, copier[value]});
  return graph;
}

NamedTensors CensusTaker::run(Part& part, const NamedTensors& arrays) {
  if (part.graph.outputs.empty()) return {};
  if (!part.routine) part.routine = compile_(part.graph);
  return part.routine(arrays);
}

RowFlags CensusTaker::queriesOf(const Cause& cause, const Census& census) const {
  RowFlags queries(cause.grid[0] * cause.queries, cause.querySets.contains(kAllRows));
  // Any row that counts may be the one that computes for its equals.
  for (size_t i = 0; i < census.byCause.size() && sources_; ++i) unite(queries, census.byCause[i]);
  for (const int set : cause.querySets) {
    if (set != kAllRows) unite(queries, census.rowsOf(demand_.sets[set].causes));
  }
  return queries;
}

NamedTensors CensusTaker::addKeys(Census& census, NamedTensors& arrays) {
  // Only a sliding window takes more than two rounds.
  constexpr int kMostRounds = 16;
  std::vector<RowFlags> asked(demand_.causes.size());
  NamedTensors outputs;
  for (int round = 0; round < kMostRounds; ++round) {
    bool hasSettled = true;
    for (size_t i = 0; i < asked.size(); ++i) {
      const Cause& cause = demand_.causes[i];
      const RowFlags queries = cause.flags ? RowFlags() : queriesOf(cause, census);
      if (queries == asked[i]) continue;
      hasSettled = false;
      asked[i] = queries;
      arrays[nameOf("queries", i)] =
          Tensor::ofReals({DType::F32, {cause.grid[0], 1, cause.queries, 1}}, {queries.begin(), queries.end()});
    }
    if (hasSettled) return outputs;
    outputs = run(keys_, arrays);
    for (size_t i = 0; i < asked.size(); ++i) {
      if (!demand_.causes[i].flags) unite(census.byCause[i], flagsOf(outputs.at(nameOf("rows", i))));
    }
  }
  for (RowFlags& rows : census.byCause) rows.assign(rows.size(), true);
  return {};
}

Census CensusTaker::take(NamedTensors arrays, const Ints& groups) {
  const NamedTensors reads = run(reads_, arrays);
  Census census;
  bool readsAll = true;
  for (size_t i = 0; i < demand_.causes.size(); ++i) {
    const Cause& cause = demand_.causes[i];
    RowFlags& rows = census.byCause.emplace_back(cause.flags ? flagsOf(reads.at(nameOf("rows", i)))
                                                             : RowFlags(elementCount(cause.grid)));
    if (!cause.flags) continue;
    // Each replica needs a row to fill its list up with.
    for (size_t group = 0; group + 1 < groups.size(); ++group) {
      const auto first = rows.begin() + groups[group] * cause.grid[1];
      const auto end = rows.begin() + groups[group + 1] * cause.grid[1];
      if (std::find(first, end, true) == end) *first = true;
    }
    readsAll &= std::ranges::count(rows, false) <= cause.grid[0];
  }
  // Long sequences without padding are spared the work on their masks, which is quadratic.
  constexpr int64_t kLongSequence = 2048;
  const auto isLong = [](const Cause& cause) { return cause.grid[1] >= kLongSequence; };
  if (readsAll && std::ranges::all_of(demand_.causes, isLong)) {
    for (RowFlags& rows : census.byCause) rows.assign(rows.size(), true);
    return census;
  }

  const NamedTensors keys = addKeys(census, arrays);
  if (!sources_ || keys.empty() || keys.at(kIrregularOutput).real(0) != 0) return census;
  std::set<RowFlags> keysByMask;
  RowFlags counts = census.byCause[0];
  for (size_t i = 0; i < demand_.causes.size(); ++i) {
    unite(counts, census.byCause[i]);
    if (!demand_.causes[i].flags) keysByMask.insert(census.byCause[i]);
  }
  std::vector<Tensor> rows;
  for (size_t i = 0; i < sources_->rows.size(); ++i) rows.push_back(reads.at(nameOf("source", i)));
  if (keysByMask.size() == 1) census.prefixes = numberPrefixes(*sources_, rows, counts, *keysByMask.begin(), groups);
  return census;
}

}  // namespace onnxfit
