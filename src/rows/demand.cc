#include "rows/demand.h"

#include <map>

#include "base/error.h"
#include "ir/builder.h"
#include "rows/hiding.h"

namespace onnxfit {
namespace {

/// An unrolled loop reads its input a position at a time. So many causes are not worth following.
constexpr size_t kMostCauses = 64;

bool carriesRows(const RowAxes& operand, const RowAxes& result) { return operand.grid() == result.grid(); }

/// More than the examples, if each is a pair or a choice of texts.
int64_t countSequences(const Graph& graph, int64_t examples) {
  for (const Node* node : graph.nodes()) {
    if (node->op != Op::Attention && (node->op != Op::Softmax || node->types[0].rank() != 4)) continue;
    const int64_t count = node->types[0].shape[0];
    return count > 0 && count % examples == 0 ? count : examples;
  }
  // Without attention, the lookup of the tokens shows it.
  for (const Node* node : graph.nodes()) {
    if (node->op != Op::Gather || node->operands[0].rank() != 2 || node->operands[1].rank() != 2) continue;
    const int64_t count = node->operands[1].dim(0);
    if (count > 0 && count % examples == 0) return count;
  }
  return examples;
}

class Analysis {
 public:
  Analysis(RowDemand& result, const DemandSpec& spec)
      : result_(result),
        order_(result.graph.nodes()),
        dependence_(result.graph),
        sequences_(countSequences(result.graph, spec.examples)),
        hiding_(dependence_, sequences_),
        wanted_(result.graph.valueCount()),
        blame_(order_.size()) {
    const auto isAttention = [](const Node* node) { return node->op == Op::Attention; };
    packsAttention_ = std::ranges::any_of(order_, isAttention) && std::ranges::all_of(order_, [&](const Node* node) {
                        return !isAttention(node) || spec.canPack(*node);
                      });
    result.nodes.resize(order_.size());
    for (const std::vector<NamedValue>* roots : {&result.graph.outputs, &result.graph.updates}) {
      for (const auto& [name, value] : *roots) {
        if (!spec.taps.contains(name)) want(value, {}, fmt::format("the output \"{}\"", name));
      }
    }
  }

  void run() {
    for (auto node = order_.rbegin(); node != order_.rend(); ++node) visit(**node);
    for (const Node* node : order_) {
      const auto isStored = [&](size_t i) {
        return readsRows(*node, i) && rowsOf(node->operands[i].node()).storage != Storage::Whole;
      };
      if (node->op == Op::Attention || operationsOf(*node) > 0 ||
          std::ranges::any_of(range(0, std::ssize(node->operands)), isStored))
        choose(*node);
    }
    // What only feeds such nodes, as lookups and angles do, follows them.
    for (auto node = order_.rbegin(); node != order_.rend(); ++node) {
      for (size_t i = 0; i < (*node)->operands.size() && rowsOf(**node).storage != Storage::Whole; ++i) {
        if (readsRows(**node, i)) choose((*node)->operands[i].node());
      }
    }
    summarise();
  }

 private:
  NodeRows& rowsOf(const Node& node) const { return result_.nodes[node.id]; }
  bool readsRows(const Node& node, size_t operand) const { return !rowsOf(node).operands[operand].empty(); }

  /// Of the nodes for which packing is worth its copies: products, and lookups of whole texts.
  double operationsOf(const Node& node) const {
    constexpr int64_t kShortestText = 32;
    const auto size = static_cast<double>(node.types[0].size());
    if (node.op == Op::MatMul) return 2 * size * static_cast<double>(node.operands[0].dim(-1));
    const Demands& demands = rowsOf(node).result;
    const bool readsTable = node.op == Op::Gather && dependence_.isParameter(node.operands[0]);
    return readsTable && demands.size() == 1 && demands[0].axes.position.size >= kShortestText ? size : 0;
  }

  int setOf(const std::set<int>& causes) {
    const auto [entry, isNew] = setNumbers_.try_emplace(causes, static_cast<int>(result_.sets.size()));
    const auto isOfKeys = [&](int cause) { return !result_.causes[cause].flags; };
    if (isNew)
      result_.sets.push_back({causes, result_.causes[*causes.begin()].grid, std::ranges::any_of(causes, isOfKeys)});
    return entry->second;
  }

  int causeLike(const Cause& cause) {
    const auto key = std::tuple((cause.flags ? cause.flags : cause.mask).id(), cause.grid, cause.queries);
    const auto [entry, isNew] = causeNumbers_.try_emplace(key, static_cast<int>(result_.causes.size()));
    if (isNew) result_.causes.push_back(cause);
    return entry->second;
  }

  /// Adds one reader's needs. Only what every reader has a demand for can be left out.
  void want(Value value, const Demands& needs, const std::string& culprit) {
    std::optional<Demands>& wanted = wanted_[value.id()];
    if (needs.empty() && (!wanted || !wanted->empty())) blame_[value.node().id] = culprit;
    if (!wanted) {
      wanted = needs;
      return;
    }
    Demands common;
    for (const Demand& earlier : *wanted) {
      const auto own = std::ranges::find(needs, earlier.axes, &Demand::axes);
      if (own == needs.end()) continue;
      std::set<int> causes = result_.sets[earlier.set].causes;
      causes.insert(result_.sets[own->set].causes.begin(), result_.sets[own->set].causes.end());
      if (causes.size() <= kMostCauses)
        common.push_back({own->axes, setOf(causes), own->holdsMask || earlier.holdsMask});
    }
    if (common.empty() && blame_[value.node().id].empty()) blame_[value.node().id] = culprit;
    wanted = common;
  }

  /// Hands a demand for the node's result on to its operands, if the node works row by row.
  bool passOn(const Node& node, const Demand& demand) {
    const auto operands = followRows(node, demand.axes);
    const auto lacksOnlySequence = [&](const RowAxes& own) {
      return !carriesRows(own, demand.axes) && !own.position.isAbsent();
    };
    if (!operands || (node.op != Op::Broadcast && std::ranges::any_of(*operands, lacksOnlySequence))) return false;
    NodeRows& rows = rowsOf(node);
    rows.result.push_back(demand);
    for (size_t i = 0; i < operands->size(); ++i) {
      if (carriesRows((*operands)[i], demand.axes))
        rows.operands[i].push_back({(*operands)[i], demand.set, demand.holdsMask && node.op != Op::MatMul});
    }
    return true;
  }

  /// The digits of the sequences, and of the positions on an axis, in a stack of matrices.
  std::optional<RowAxes> inMatrices(Value x, int64_t axis) const {
    const int64_t matrices = x.rank() > 2 ? elementCount(x.shape(), 0, x.rank() - 2) : 0;
    if (matrices == 0 || x.size() == 0 || x.dim(0) % sequences_ != 0 || x.dim(axis) < 2) return std::nullopt;
    return RowAxes{Digit::of(x.size() / sequences_, sequences_), Digit::ofAxis(x.shape(), x.rank() + axis)};
  }

  /// The cause of the keys that the rows of these scores see, if the scores have a mask.
  std::optional<int> keysOf(Value scores) {
    const std::optional<RowAxes> keys = inMatrices(scores, -1);
    Value mask = keys ? hiding_.maskIn(scores) : Value();
    if (!keys || !mask || uniformValue(mask)) return std::nullopt;
    const int64_t matrices = elementCount(mask.shape(), 0, mask.rank() - 2);
    const int64_t sequences = mask.dim(0) == 1 ? 1 : sequences_;
    mask = reshape(mask, {sequences, matrices / sequences, mask.dim(-2), mask.dim(-1)});
    return causeLike({.grid = keys->grid(), .mask = mask, .queries = scores.dim(-2)});
  }

  /// Says that the node's rows are among the queries for a cause of keys.
  void addQueries(const Node& node, int keys) {
    const Demands& demands = rowsOf(node).result;
    const auto own = std::ranges::find(demands, inMatrices(node.result(), -2), &Demand::axes);
    result_.causes[keys].querySets.insert(own != demands.end() ? own->set : kAllRows);
  }

  void visitAttention(const Node& node, const Demands& demands) {
    NodeRows& rows = rowsOf(node);
    if (node.operands[0].dim(0) != sequences_) return;
    const auto need = [&](size_t operand, int64_t axis, int set) {
      if (const auto axes = inMatrices(node.operands[operand], axis))
        rows.operands[operand].push_back({*axes, set, operand > 2});
    };
    const auto needOfTerms = [&](int64_t axis, int set) {
      for (size_t i = 3; i < node.operands.size() && !packsAttention_ && !rows.result.empty(); ++i) need(i, axis, set);
    };
    const auto queries = std::ranges::find(demands, inMatrices(node.result(), -2), &Demand::axes);
    if (queries != demands.end()) {
      rows.result = {*queries};
      need(0, -2, queries->set);
      needOfTerms(-2, queries->set);
    }
    if (const std::optional<int> keys = keysOf(node.operands[3])) {
      addQueries(node, *keys);
      for (const size_t i : {1, 2}) need(i, -2, setOf({*keys}));
      needOfTerms(-1, setOf({*keys}));
    }
  }

  /// Attention that no composite stands for: a softmax of masked scores, and its product with the values.
  void visitPiecesOfAttention(const Node& node, const Demands& demands) {
    NodeRows& rows = rowsOf(node);
    const Node* softmax = node.op == Op::MatMul    ? softmaxBehind(node.operands[0])
                          : node.op == Op::Softmax ? &node
                                                   : nullptr;
    const std::optional<int> keys = softmax != nullptr ? keysOf(softmax->operands[0]) : std::nullopt;
    const std::optional<RowAxes> columns = keys ? inMatrices(node.operands[0], -1) : std::nullopt;
    if (!keys || !columns) return;
    if (softmax == &node) {
      addQueries(node, *keys);
      const auto own = std::ranges::find(demands, *columns, &Demand::axes);
      if (own == demands.end()) return;
      rows.result.push_back(*own);
      rows.operands[0].push_back({*columns, setOf({*keys}), /*holdsMask=*/true});
    } else if (const std::optional<RowAxes> values = inMatrices(node.operands[1], -2)) {
      rows.operands[0].push_back({*columns, setOf({*keys})});
      rows.operands[1].push_back({*values, setOf({*keys})});
    }
  }

  void visit(const Node& node) {
    NodeRows& rows = rowsOf(node);
    rows.operands.resize(node.operands.size());
    const auto isWanted = [&](Value result) { return wanted_[result.id()].has_value(); };
    const Values results = node.results();
    if (isLeaf(node.op) || std::ranges::none_of(results, isWanted)) return;
    // An index is checked wherever it stands.
    const bool needsAll = std::any_of(results.begin() + 1, results.end(), isWanted) || node.op == Op::CheckIndex;
    const Demands demands = needsAll ? Demands() : wanted_[node.firstValueId].value_or(Demands());
    if (node.op == Op::Attention && !needsAll) {
      visitAttention(node, demands);
    } else if (!needsAll) {
      for (const Demand& demand : demands) passOn(node, demand);
      visitPiecesOfAttention(node, demands);
    }
    if (const std::optional<RowsRead> read = rows.result.empty() ? hiding_.rowsReadBy(node) : std::nullopt) {
      const Demand demand{read->axes, setOf({causeLike({read->axes.grid(), read->flags})})};
      if (!read->isZeroElsewhere || !passOn(node, demand)) rows.operands[read->operand] = {demand};
    }
    const bool isToBlame = !demands.empty() || mixesPositions(node);
    for (size_t i = 0; i < node.operands.size(); ++i)
      want(node.operands[i], rows.operands[i], isToBlame ? node.origin : blame_[node.id]);
  }

  /// A guess, which only decides what a message names.
  static bool mixesPositions(const Node& node) {
    if (node.op == Op::ReduceSum) return node.attributes.ints("axes") != Ints{node.types[0].rank() - 1};
    return !isElementwise(node.op) && !isView(node.op) && node.op != Op::LayerNorm && node.types[0].rank() > 2;
  }

  bool canPack(const Node& node) const {
    const NodeRows& rows = rowsOf(node);
    if (rows.result.size() != 1 || rows.result[0].holdsMask) return false;
    if (node.op == Op::Attention) return packsAttention_ && readsRows(node, 1);
    const auto operands = followRows(node, rows.result[0].axes);
    if (!operands) return false;
    return isView(node.op) || std::ranges::all_of(range(0, std::ssize(*operands)), [&](int64_t i) {
             const bool isSameForAll = (*operands)[i] == RowAxes();
             return rows.operands[i].size() == (isSameForAll ? 0 : 1) &&
                    (isSameForAll || rows.operands[i][0].axes == (*operands)[i]);
           });
  }

  void choose(const Node& node) {
    NodeRows& rows = rowsOf(node);
    if (rows.result.empty() || rows.storage != Storage::Whole) return;
    if (canPack(node)) {
      rows.storage = Storage::Packed;
    } else if (!packsAttention_ && !dependence_.isKnownAhead(node.result())) {
      rows.storage = Storage::Trimmed;
    }
  }

  void summarise() {
    double all = 0;
    double packed = 0;
    for (const Node* node : order_) {
      const NodeRows& rows = rowsOf(*node);
      const double operations = operationsOf(*node);
      all += operations;
      result_.trims |= rows.storage == Storage::Trimmed;
      if (rows.storage == Storage::Packed) {
        RowSet& set = result_.sets[rows.result[0].set];
        set.operationsPerRow += operations / static_cast<double>(elementCount(set.grid));
        set.isPacked = true;
        const auto [sequence, position] = rows.result[0].axes;
        result_.isExampleMajor &= sequence.isAbsent() || sequence.stride > position.stride;
        if (node->op == Op::Attention) result_.sets[rows.operands[1][0].set].isPacked = true;
        packed += operations;
      } else if (operations > 0 && rows.result.empty() && node->types[0].rank() == 2 &&
                 node->types[0].shape[0] > sequences_ && dependence_.isActivation(node->operands[0])) {
        result_.obstacle = blame_[node->id];
      }
    }
    result_.packedShare = all > 0 ? packed / all : 0;
    // Without a product to spare, the copies would cost more than they save.
    for (RowSet& set : result_.sets) set.isPacked &= packed > 0;
  }

  RowDemand& result_;
  const std::vector<const Node*> order_;
  Dependence dependence_;
  int64_t sequences_;
  Hiding hiding_;
  bool packsAttention_;
  std::vector<std::optional<Demands>> wanted_;  // By value id. None until a reader has been visited.
  std::vector<std::string> blame_;              // By node id: what needs all its rows.
  std::map<std::set<int>, int> setNumbers_;
  std::map<std::tuple<int, Shape, int64_t>, int> causeNumbers_;
};

}  // namespace

RowDemand::RowDemand(Graph forward, const DemandSpec& spec) : graph(std::move(forward)) { Analysis(*this, spec).run(); }

}  // namespace onnxfit
