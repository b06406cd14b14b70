#include "ir/loop.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/limits.h"
#include "ir/builder.h"
#include "ir/rewrite.h"

namespace onnxfit {
namespace {

constexpr std::string_view kPlaceholderPrefix = "onnxfit::turn/";

TensorType ofOneTurn(Value stacked) { return {stacked.dtype(), sublist(stacked.shape(), 1, stacked.rank())}; }

/// How often the innermost body of a graph runs.
int64_t turnsWithin(const Graph& graph) {
  int64_t most = 1;
  for (const Node* node : graph.nodes()) {
    if (node->op == Op::Scan) most = std::max(most, Scan(*node).turns * turnsWithin(Scan(*node).body));
  }
  return most;
}

/// Cuts the nodes that one call of a Turn has added out of their graph.
class ScanTracer {
 public:
  ScanTracer(Graph& graph, const ScanSpec& spec) : graph_(graph), spec_(spec), first_(graph.nodes().size()) {}

  Value placeholder(const TensorType& type) {
    const Value value = input(graph_, fmt::format("{}{}", kPlaceholderPrefix, graph_.nodes().size()), type);
    varies_[&value.node()] = true;
    return value;
  }

  Value sliceOf(Value scanned) {
    const Value slice = placeholder(ofOneTurn(scanned));
    stacked_[slice.id()] = scanned;
    isHoisted_[slice.id()] = true;
    return slice;
  }

  /// `given` are the carried placeholders, and `next` what the turn made of them.
  std::optional<ScanValues> finish(const Values& initial, const Values& given, const ScanValues& next) {
    const std::vector<const Node*> traced(graph_.nodes().begin() + static_cast<int64_t>(first_), graph_.nodes().end());
    for (const Node* node : traced) {
      varies_[node] |= std::ranges::any_of(node->operands, [&](Value x) { return varies(x); });
      if (varies_[node] && isCollective(node->op)) return std::nullopt;
    }
    Values outputs = next.carried;
    const auto stack = [&](Value x) {
      const auto place = std::find(outputs.begin() + std::ssize(given), outputs.end(), x) - outputs.begin();
      if (place == std::ssize(outputs)) outputs.push_back(x);
      return place;
    };
    for (const Value x : next.scanned) {
      if (varies(x) && !isHoisted(x)) stack(x);
    }
    const std::vector<const Node*> members = findMembers(traced, outputs);
    if (spec_.savesForGradient) {
      std::ranges::for_each(given, stack);
      for (const Node* node : members) {
        if (isSavedByLoops(node->op)) stack(node->result());
      }
    }
    const Node* scan = outputs.empty() ? nullptr : addScan(initial, given, members, outputs);
    if (scan == nullptr && !outputs.empty()) return std::nullopt;
    ScanValues results;
    for (size_t i = 0; i < given.size(); ++i) results.carried.push_back(scan->result(i));
    for (const Value x : next.scanned)
      results.scanned.push_back(varies(x) && !isHoisted(x) ? scan->result(stack(x)) : acrossTurns(x));
    return results;
  }

 private:
  bool varies(Value x) const {
    const auto found = varies_.find(&x.node());
    return found != varies_.end() && found->second;
  }

  /// Whether the body gets the value as a slice of one that is computed for all turns.
  bool isHoisted(Value x) {
    if (isHoisted_.contains(x.id())) return isHoisted_[x.id()];
    const bool isWorthIt = (x.op() == Op::Gather && !varies(x.operand(0))) || x.op() == Op::MatMul;
    return isHoisted_[x.id()] = isWorthIt && acrossTurns(x);
  }

  /// A value at every turn, computed at once. Null if that cannot be done.
  Value acrossTurns(Value x) {
    const Shape shape = joined({spec_.turns}, x.shape());
    if (!varies(x)) return broadcast(x, shape);
    if (stacked_.contains(x.id())) return stacked_[x.id()];
    const Node& node = x.node();
    const bool isLookup = node.op == Op::Gather && !varies(node.operands[0]);
    const bool isLayer = node.op == Op::MatMul && x.rank() == 2 && !varies(node.operands[1]);
    const bool keepsElements =
        isElementwise(node.op) || node.op == Op::CheckIndex || node.op == Op::Reshape || node.op == Op::Broadcast;
    Value& result = stacked_[x.id()];
    if (!isLookup && !isLayer && !keepsElements) return result;
    Values in;
    for (const Value operand : node.operands) {
      if (!in.emplace_back(keepsElements || varies(operand) ? acrossTurns(operand) : operand)) return result;
    }
    graph_.setOrigin(node.origin);
    if (keepsElements) return result = apply(node.op, in, node.attributes, {{x.dtype(), shape}});
    if (isLayer) return result = matmul(in[0], in[1]);
    const int64_t axis = node.attributes.integer("axis");
    return result = moveAxis(gather(in[0], in[1], axis), axis, 0);
  }

  /// The nodes that stay in the body, in order.
  std::vector<const Node*> findMembers(const std::vector<const Node*>& traced, const Values& outputs) {
    std::map<const Node*, bool> isNeeded;
    const auto need = [&](Value x) { isNeeded[&x.node()] |= varies(x) && !isLeaf(x.op()) && !isHoisted(x); };
    std::ranges::for_each(outputs, need);
    std::vector<const Node*> members;
    for (auto node = traced.rbegin(); node != traced.rend(); ++node) {
      if (!isNeeded[*node]) continue;
      members.push_back(*node);
      std::ranges::for_each((*node)->operands, need);
    }
    std::ranges::reverse(members);
    return members;
  }

  const Node* addScan(const Values& initial, const Values& given, const std::vector<const Node*>& members,
                      const Values& outputs) {
    const auto body = std::make_shared<Graph>();
    std::map<int, Value> inner;
    Values operands;
    const auto pass = [&](Value x, Value operand) {
      inner[x.id()] = input(*body, std::to_string(operands.size()), x.type());
      operands.push_back(operand);
    };
    for (size_t i = 0; i < given.size(); ++i) pass(given[i], initial[i]);
    Values read = outputs;
    for (const Node* node : members) read.insert(read.end(), node->operands.begin(), node->operands.end());
    for (const Value x : read) {
      if (varies(x) && isHoisted(x) && !inner.contains(x.id())) pass(x, acrossTurns(x));
    }
    const size_t scanned = operands.size() - given.size();
    for (const Value x : read) {
      if (varies(x) || inner.contains(x.id())) continue;
      if (!uniformValue(x)) {
        pass(x, x);
        continue;
      }
      const Tensor& number = storageOf(x).node().attributes.tensor("value");
      inner[x.id()] = broadcast(constant(*body, number.strided({}, {})), x.shape());
    }
    for (const Node* node : members) {
      Values in;
      for (const Value x : node->operands) in.push_back(inner.at(x.id()));
      for (const Value result : body->addLike(*node, in).results()) inner[node->firstValueId + result.index()] = result;
    }
    for (const Value x : outputs) body->outputs.push_back({std::to_string(body->outputs.size()), inner.at(x.id())});
    if (const int64_t within = turnsWithin(*body); within > 1 && spec_.turns > kMostNestedTurns / within)
      return nullptr;
    if (!members.empty()) graph_.setOrigin(members[0]->origin);
    return &graph_.add(Op::Scan, operands,
                       {{"body", std::shared_ptr<const Graph>(body)},
                        {"carried", std::ssize(given)},
                        {"scanned", static_cast<int64_t>(scanned)},
                        {"turns", spec_.turns},
                        {"reversed", int64_t{spec_.isReversed}}});
  }

  Graph& graph_;
  const ScanSpec& spec_;
  size_t first_;
  std::map<const Node*, bool> varies_;
  std::map<int, Value> stacked_;  // By value id, as is the next.
  std::map<int, bool> isHoisted_;
};

// A slice's gradient is as large as what it was cut from. Cutting in halves makes all gradients n log n, not n^2.
void appendSlices(Value x, int64_t axis, Values& slices) {
  const int64_t size = x.dim(axis);
  if (size == 1) slices.push_back(squeeze(x, axis));
  if (size <= 1) return;
  appendSlices(sliceAxis(x, axis, 0, size / 2), axis, slices);
  appendSlices(sliceAxis(x, axis, size / 2, size - size / 2), axis, slices);
}

}  // namespace

Scan::Scan(const Node& node)
    : body(node.attributes.graph("body")),
      carried(node.attributes.integer("carried")),
      scanned(node.attributes.integer("scanned")),
      turns(node.attributes.integer("turns")),
      isReversed(node.attributes.integer("reversed") != 0) {}

LoopParts::LoopParts(const Node& scan) : isSplit(scan.operands.size() + scan.types.size()) {
  while (scan.attributes.has(nameOfPart(bodies.size())))
    bodies.push_back(&scan.attributes.graph(nameOfPart(bodies.size())));
  if (bodies.empty()) bodies.push_back(&Scan(scan).body);
  if (bodies.size() == 1) return;
  bounds = scan.attributes.ints("bounds");
  isSplit = scan.attributes.ints("split");
}

bool isPlaceholder(const Node& leaf) {
  return leaf.op == Op::Input && leaf.attributes.text("name").starts_with(kPlaceholderPrefix);
}

std::optional<ScanValues> traceScan(Graph& graph, const ScanValues& inputs, const ScanSpec& spec, const Turn& turn) {
  // Some exporters carry the weights through a loop. A second trace takes what never changes as an invariant.
  std::vector<bool> changes(inputs.carried.size(), true);
  for (;;) {
    ScanTracer tracer(graph, spec);
    ScanValues given = {inputs.carried, {}};
    for (size_t i = 0; i < changes.size(); ++i) {
      if (changes[i]) given.carried[i] = tracer.placeholder(inputs.carried[i].type());
    }
    for (const Value x : inputs.scanned) given.scanned.push_back(tracer.sliceOf(x));
    const std::optional<ScanValues> next = turn(given);
    if (!next || !std::ranges::equal(next->carried, given.carried, {}, &Value::type, &Value::type)) return std::nullopt;
    Values initial;
    Values placeholders;
    ScanValues changed = {{}, next->scanned};
    const auto before = std::ranges::count(changes, true);
    for (size_t i = 0; i < changes.size(); ++i) {
      changes[i] = changes[i] && next->carried[i] != given.carried[i];
      if (!changes[i]) continue;
      initial.push_back(inputs.carried[i]);
      placeholders.push_back(given.carried[i]);
      changed.carried.push_back(next->carried[i]);
    }
    if (std::ssize(initial) < before) continue;
    std::optional<ScanValues> results = tracer.finish(initial, placeholders, changed);
    for (size_t i = 0; results && i < changes.size(); ++i) {
      if (!changes[i]) results->carried.insert(results->carried.begin() + static_cast<int64_t>(i), inputs.carried[i]);
    }
    return results;
  }
}

ScanValues unrollScan(const ScanValues& inputs, const ScanSpec& spec,
                      const std::function<ScanValues(const ScanValues&)>& turn) {
  std::vector<Values> slices;
  for (const Value x : inputs.scanned) slices.push_back(slicesAlong(x, 0));
  std::vector<Values> outputs;
  ScanValues state = inputs;
  for (int64_t done = 0; done < spec.turns; ++done) {
    const int64_t time = spec.isReversed ? spec.turns - 1 - done : done;
    state.scanned.clear();
    for (const Values& each : slices) state.scanned.push_back(each[time]);
    state = turn(state);
    outputs.resize(state.scanned.size(), Values(spec.turns));
    for (size_t i = 0; i < outputs.size(); ++i) outputs[i][time] = unsqueeze(state.scanned[i], 0);
  }
  for (size_t i = 0; i < outputs.size(); ++i) state.scanned[i] = concat(outputs[i], 0);
  return state;
}

Values decomposeScan(const Node& node, const Values& operands) {
  const Scan scan(node);
  const auto carried = static_cast<int64_t>(scan.carried);
  const auto invariants = operands.begin() + carried + static_cast<int64_t>(scan.scanned);
  Graph& graph = operands.at(0).graph();
  const auto turn = [&](const ScanValues& given) {
    Values arguments = given.carried;
    arguments.insert(arguments.end(), given.scanned.begin(), given.scanned.end());
    arguments.insert(arguments.end(), invariants, operands.end());
    GraphCopier copier(scan.body, graph);
    for (const Node* inner : scan.body.nodes()) {
      if (inner->op == Op::Input) {
        copier.bind(inner->result(), arguments[Scan::positionOf(*inner)]);
      } else {
        copier.copy(*inner);
      }
    }
    const Values outputs = copier[scan.body.roots()];
    return ScanValues{{outputs.begin(), outputs.begin() + carried}, {outputs.begin() + carried, outputs.end()}};
  };
  auto [results, stacked] =
      unrollScan({{operands.begin(), operands.begin() + carried}, {operands.begin() + carried, invariants}},
                 {scan.turns, scan.isReversed}, turn);
  results.insert(results.end(), stacked.begin(), stacked.end());
  return results;
}

Values slicesAlong(Value x, int64_t axis) {
  Values slices;
  appendSlices(x, axis, slices);
  return slices;
}

}  // namespace onnxfit
