#include "parallel/partition.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"
#include "ir/attention.h"
#include "ir/builder.h"
#include "ir/composites.h"
#include "ir/loop.h"
#include "ir/place.h"
#include "ir/rewrite.h"
#include "parallel/axis_rules.h"

namespace onnxfit {
namespace {

using Kind = Placement::Kind;

/// How far back a whole value's computation is repeated on a part, before the value is simply cut. Bounds the stack.
constexpr int kDeepestNarrowing = 100;

class Partitioner {
 public:
  Partitioner(const Graph& graph, const PartitionSpec& spec)
      : graph_(graph),
        spec_(spec),
        all_(Grouping::all(spec.shardGroup.replicas)),
        users_(findUsers(graph)),
        isForward_(findAncestors(graph, {graph.roots().at(0)})),
        forms_(graph.valueCount()),
        readyAt_(graph.nodes().size()) {}

  Graph run() {
    addAll();
    for (const NamedValue& output : graph_.outputs) {
      // Nothing needs an output before the end of the step.
      readyAt_[output.value.node().id] = static_cast<int>(graph_.nodes().size());
      local_.outputs.push_back(placeRoot(output, Placement::whole()));
    }
    for (const NamedValue& update : graph_.updates) {
      local_.updates.push_back(placeRoot(update, spec_.placeLeaf(Op::State, update.name, update.value.type())));
    }
    return withoutDeadNodes(std::move(local_));
  }

  /// For a loop's body. An output keeps the placement that it gets, unless that is whole and `outputs` asks for
  /// another.
  Graph runBody(Placements& outputs) {
    addAll();
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Placement own = forms_[graph_.outputs[i].value.id()][0].placement;
      if (own != Placement::whole()) outputs[i] = own;
      local_.outputs.push_back(placeRoot(graph_.outputs[i], outputs[i]));
    }
    return withoutDeadNodes(std::move(local_));
  }

 private:
  /// A value as this replica holds it.
  struct Form {
    Placement placement;
    Value local;
  };

  /// The place in the graph's order from which on a value could be computed. The optimizer's nodes stand last, but
  /// follow their gradients.
  int readyAt(Value value) const { return readyAt_[value.node().id]; }

  bool showsShardedState(Value value) const {
    value = storageOf(value);
    return value.op() == Op::State && forms_[value.id()][0].placement.kind == Kind::Shard;
  }

  /// The placement that the value's readers see. A partial sum with several readers is reduced once for them all.
  Placement placementOf(Value value) const {
    if (showsShardedState(value)) return Placement::whole();
    const Placement& placement = forms_[value.id()][0].placement;
    return placement.kind == Kind::Summed && users_[value.id()].size() > 1 ? Placement::whole() : placement;
  }

  void record(Value value, const Placement& placement, Value local) {
    if (local.type() != placement.localType(value.type(), spec_.replica)) {
      fail("partitioning gave {} of \"{}\" the wrong type", nameOf(value.op()), value.node().origin);
    }
    forms_[value.id()].push_back({placement, local});
  }

  void addAll() {
    for (const Node* node : graph_.nodes()) {
      current_ = node;
      for (Value operand : node->operands) readyAt_[node->id] = std::max(readyAt_[node->id], readyAt(operand));
      add(*node);
    }
  }

  void add(const Node& node) {
    local_.setOrigin(node.origin);
    if (node.op == Op::Input || node.op == Op::State) return addLeaf(node);
    if (node.op == Op::Place && !isStaged(node)) return addPlace(node);
    if (isView(node.op) && showsShardedState(node.result())) return;
    if (node.attributes.has("local")) return addLocal(node);
    if (node.op == Op::Scan && addLoop(node)) return;
    if (sumsShard(node)) {
      const Placement shard = placementOf(node.operands[0]);
      const Value partialSum = reshape(total(fetch(node.operands[0], shard)), node.types[0].shape);
      return record(node.result(), Placement::summed(shard.group), partialSum);
    }
    const Strategy strategy = choose(node);
    if (std::ranges::any_of(strategy.operands, &Placement::isSplit) || isCollective(node.op))
      readyAt_[node.id] = node.id;
    const Node& local = follow(node, strategy);
    for (Value result : node.results()) record(result, strategy.results[result.index()], local.result(result.index()));
  }

  NamedValue placeRoot(const NamedValue& root, const Placement& placement) {
    local_.setOrigin(root.value.node().origin);
    return {root.name, fetch(root.value, placement)};
  }

  void addLeaf(const Node& leaf) {
    const Placement placement = spec_.placeLeaf(leaf.op, leaf.attributes.text("name"), leaf.types[0]);
    const TensorType type = placement.localType(leaf.types[0], spec_.replica);
    record(leaf.result(), placement, local_.add(leaf.op, {}, leaf.attributes, {type}).result());
  }

  void addPlace(const Node& node) {
    const PlaceMode mode = placeModeOf(node);
    const Value operand = node.operands[0];
    if (mode == PlaceMode::Gate) gate_ = operand;
    if (mode == PlaceMode::Local)
      return record(node.result(), Placement::whole(), total(forms_[operand.id()][0].local));
    const Placement placement = mode == PlaceMode::Shard ? Placement::shard(spec_.shardGroup) : Placement::whole();
    if (mode == PlaceMode::PartialSum) readyAt_[node.id] = operand.node().id;
    record(node.result(), mode == PlaceMode::PartialSum ? Placement::summed(all_) : placement,
           fetch(operand, placement));
  }

  /// A lookup or packed attention whose indices stay within each replica's own part of the data. Both are split along
  /// their first axis, though not into the same units.
  void addLocal(const Node& node) {
    const Ints& units = node.attributes.ints("local");
    const size_t firstIndex = isAttention(node.op) ? countAttentionTensors(node.op) : 1;
    const auto splitOf = [&](Value x, bool isData) {
      return Split::balanced(units[isData ? 0 : 1], all_.size).stretchedTo(x.dim(0)).value();
    };
    Values operands;
    for (Value x : node.operands)
      operands.push_back(fetch(x, Placement::split(splitOf(x, operands.size() < firstIndex))));
    local_.setOrigin(node.origin);
    for (size_t i = 0; i < (isAttention(node.op) ? 2 : 1); ++i) {
      const Value data = node.operands[i];
      const int64_t first = splitOf(data, true).stretchesOf(spec_.replica)[0].first;
      Value& indices = operands[firstIndex + i];
      indices = indices - static_cast<double>(first * (isAttention(node.op) ? data.dim(2) : 1));
    }
    readyAt_[node.id] = node.id;
    const Node& local = local_.add(node.op, operands, node.attributes);
    for (Value result : node.results())
      record(result, Placement::split(splitOf(result, node.op != Op::Gather)), local.result(result.index()));
  }

  bool addLoop(const Node& node) {
    Placements given;
    for (const Value x : node.operands) given.push_back(placementOf(x).isSplit() ? placementOf(x) : Placement::whole());
    if (std::ranges::none_of(given, &Placement::isSplit)) return false;
    std::optional<LoopShare> share = shareOfLoop(node, given, spec_.replica, all_.size);
    if (!share) return false;
    Values operands;
    for (const Value x : node.operands) operands.push_back(fetch(x, share->strategy.operands[operands.size()]));
    Attributes attributes = node.attributes;
    attributes.set("body", std::make_shared<const Graph>(std::move(share->body)));
    readyAt_[node.id] = node.id;
    local_.setOrigin(node.origin);
    for (const Value result : local_.add(Op::Scan, operands, attributes).results())
      record(node.result(result.index()), share->strategy.results[result.index()], result);
    return true;
  }

  /// Whether the node sums all of a sharded tensor. The sum of a tensor of one element appears as a Reshape.
  bool sumsShard(const Node& node) const {
    return (node.op == Op::ReduceSum || node.op == Op::Reshape) && node.types[0].size() == 1 &&
           placementOf(node.operands[0]).kind == Kind::Shard;
  }

  Strategy choose(const Node& node) const {
    Placements given;
    for (Value operand : node.operands) given.push_back(placementOf(operand));
    // A transfer along another axis of the mesh treats a part or a partial sum like any tensor: placements stay.
    if (isStaged(node) || (isCollective(node.op) && spec_.mesh.splitsModel())) return {given, given};
    // The largest operand costs the most to move.
    Ints bySize = range(0, std::ssize(given));
    std::ranges::stable_sort(bySize, {}, [&](int64_t position) { return -node.operands[position].size(); });
    for (int64_t position : bySize) {
      if (given[position].kind == Kind::Shard && isElementwise(node.op)) return Strategy::alike(node, given[position]);
      if (given[position].kind != Kind::Split) continue;
      if (auto strategy = splitStrategy(node, Side::Operand, position, given[position].parts)) return *strategy;
    }
    Strategy strategy = Strategy::alike(node, Placement::whole());
    for (const Ints& linear : given.empty() ? std::vector<Ints>() : linearOperands(node)) {
      const auto summed = std::ranges::find(linear, Kind::Summed, [&](int64_t i) { return given[i].kind; });
      if (summed == linear.end()) continue;
      for (int64_t position : linear) strategy.operands[position] = given[*summed];
      strategy.results = {given[*summed]};
      break;
    }
    return strategy;
  }

  const Node& follow(const Node& node, const Strategy& strategy) {
    Values operands;
    for (size_t i = 0; i < node.operands.size(); ++i) operands.push_back(fetch(node.operands[i], strategy.operands[i]));
    local_.setOrigin(node.origin);
    return local_.add(node.op, operands, isCollective(node.op) ? dueAt(node.id, node.attributes) : node.attributes,
                      strategy.localTypes(node, spec_.replica));
  }

  Value fetch(Value value, const Placement& wanted) {
    const std::vector<Form>& forms = forms_[value.id()];
    if (const auto found = std::ranges::find(forms, wanted, &Form::placement); found != forms.end()) {
      return found->local;
    }
    if (showsShardedState(value)) return fromWhole(gatheredState(value), wanted);
    const Value local = convert(value, Form(forms[0]), wanted);
    record(value, wanted, local);
    return local;
  }

  Value convert(Value value, const Form& form, const Placement& wanted) {
    if (wanted.kind == Kind::Whole) return toWhole(value, form);
    if (wanted.kind == Kind::Shard && placementOf(value) == Placement::summed(all_))
      return scatter(value, form, wanted);
    if (wanted.kind == Kind::Split && form.placement.kind == Kind::Whole) {
      if (const Value part = computePart(value, wanted.parts)) return part;
    }
    return fromWhole(fetch(value, Placement::whole()), wanted);
  }

  /// Between groups, shards travel padded, so that the collective has one size on all replicas.
  Value scatter(Value value, const Form& form, const Placement& wanted) {
    const TensorType own = wanted.localType(value.type(), spec_.replica);
    if (wanted.group == all_) return communicate({Op::ReduceScatter, all_}, form.local, own, readyAt(value));
    const TensorType padded = wanted.localType(value.type(), 0);
    const Value shard = communicate({Op::ReduceScatter, wanted.group}, form.local, padded, readyAt(value));
    const Value sum = communicate({Op::AllReduce, wanted.group.complement()}, shard, padded, readyAt(value));
    return sliceAxis(sum, 0, 0, own.size());
  }

  Value toWhole(Value value, const Form& form) {
    const auto call = [&](const Collective& collective, Value operand) {
      return communicate(collective, operand, value.type(), readyAt(value));
    };
    if (form.placement.kind == Kind::Summed) {
      return communicate({Op::AllReduce, form.placement.group}, form.local, value.type(), readyAt(value),
                         /*gatesUpdates=*/value == gate_);
    }
    if (form.placement.kind == Kind::Shard) return call({Op::AllGather, form.placement.group}, form.local);
    const Split& split = form.placement.parts;
    if (split.isEven()) return split.joinParts(call({Op::AllGather, all_}, form.local), value.shape());
    return call({Op::AllReduce, all_, value.dtype() == DType::Bool ? Reduction::Or : Reduction::Add},
                split.padPart(form.local, value.shape(), spec_.replica));
  }

  Value fromWhole(Value whole, const Placement& wanted) {
    if (wanted.kind == Kind::Whole) return whole;
    if (wanted.kind == Kind::Split) return wanted.parts.takePart(whole, spec_.replica);
    const int64_t member = wanted.group.memberOf(spec_.replica);
    if (wanted.kind == Kind::Summed) {
      // Member 0 contributes the value, but all read it, so that their collectives have the same dependencies.
      return uniformValue(whole) == 0 ? whole : select(full(local_, {DType::Bool, {}}, member == 0), whole, 0.0);
    }
    const auto [first, count] = chunkOf(whole.size(), wanted.group.size, member);
    if (whole.op() == Op::Broadcast && whole.operand(0).size() == 1) {
      return broadcast(reshape(whole.operand(0), {}), {count});
    }
    return sliceAxis(reshape(whole, {whole.size()}), 0, first, count);
  }

  /// Computes just this replica's part of a value that depends on no split one, such as a mask. Null if it cannot.
  Value computePart(Value value, const Split& split) {
    const Node& node = value.node();
    if (node.op == Op::Random && node.operands.size() == 1) return randomPart(node, split);
    const std::optional<Strategy> strategy = splitStrategy(node, Side::Result, value.index(), split);
    if (!strategy || narrowing_ == kDeepestNarrowing) return {};
    ++narrowing_;
    const Value part = follow(node, *strategy).result(value.index());
    --narrowing_;
    return part;
  }

  Value randomPart(const Node& node, const Split& split) {
    const TensorType& type = node.types[0];
    if (split.axis != 0 || split.outer != 1 || node.attributes.integer("per_example") * split.units() != type.size()) {
      return {};
    }
    const Value key = fetch(node.operands[0], Placement::whole()) + constant(local_, {0, split.bounds[spec_.replica]});
    return apply(Op::Random, {key}, node.attributes, {{type.dtype, split.partShape(type.shape, spec_.replica)}});
  }

  /// A sharded State, or a view of one, as the current node should read it.
  Value gatheredState(Value value) {
    if (isView(value.op())) return local_.addLike(value.node(), {gatheredState(value.operand(0))}).result();
    Value& whole = gathered_[{value.id(), isForward_[current_->id]}];
    const auto& [placement, shard] = forms_[value.id()][0];
    if (!whole) whole = communicate({Op::AllGather, placement.group}, shard, value.type(), current_->id);
    return whole;
  }

  /// Sets {due}. Its counter also keeps two collectives apart on a replica where they have the same operand.
  Attributes dueAt(int position, Attributes attributes) {
    attributes.set("due", Ints{position, collectives_++});
    return attributes;
  }

  Value communicate(Collective collective, Value operand, const TensorType& result, int due,
                    bool gatesUpdates = false) {
    collective.grouping = spec_.mesh.amongRanks(collective.grouping);
    Attributes attributes = dueAt(due, collective.attributes());
    if (gatesUpdates) attributes.set("gate", int64_t{1});
    return apply(collective.op, {operand}, attributes, {result});
  }

  const Graph& graph_;
  const PartitionSpec& spec_;
  Grouping all_;
  std::vector<std::vector<const Node*>> users_;
  std::vector<bool> isForward_;
  std::vector<std::vector<Form>> forms_;  // By value id. The first is the one that its node gave.
  std::vector<int> readyAt_;
  std::map<std::pair<int, bool>, Value> gathered_;
  Graph local_;
  Value gate_;
  const Node* current_ = nullptr;
  int narrowing_ = 0;
  int64_t collectives_ = 0;
};

}  // namespace

std::optional<LoopShare> shareOfLoop(const Node& node, Placements operands, int64_t device, int64_t devices) {
  const Scan scan(node);
  const auto shifted = [](Placement placement, int64_t axes) {
    placement.parts.axis += placement.isSplit() ? axes : 0;
    return placement;
  };
  for (size_t i = 0; i < operands.size(); ++i) {
    if (scan.isScanned(i) && operands[i].parts.axis == 0) operands[i] = Placement::whole();
  }
  const auto placeInput = [&](Op /*leaf*/, const std::string& name, const TensorType& /*type*/) {
    const size_t position = std::stoul(name);
    return shifted(operands[position], scan.isScanned(position) ? -1 : 0);
  };
  const PartitionSpec spec = {device, Grouping::all(devices), placeInput, {.replicas = devices}};
  // A carried value that starts whole, as zeros do, takes the placement that the first turn leaves it in.
  for (bool hasChanged = true; hasChanged;) {
    Placements results(operands.begin(), operands.begin() + static_cast<int64_t>(scan.carried));
    results.resize(node.types.size());
    Graph body = Partitioner(scan.body, spec).runBody(results);
    hasChanged = false;
    for (size_t i = 0; i < scan.carried; ++i) {
      if (results[i] == operands[i]) continue;
      if (std::exchange(operands[i], results[i]) != Placement::whole()) return std::nullopt;
      hasChanged = true;
    }
    if (hasChanged || std::ranges::any_of(body.nodes(), isCollective, &Node::op)) continue;
    for (size_t i = scan.carried; i < results.size(); ++i) results[i] = shifted(results[i], 1);
    return LoopShare{{operands, results}, std::move(body)};
  }
  return std::nullopt;
}

Graph partition(const Graph& graph, const PartitionSpec& spec) {
  // Decompose batch norm, so that the partitioner sees its sums over the examples.
  const Graph open = rewrite(
      graph, [](const Node& node) { return node.op == Op::BatchNorm ? decompose(node, node.operands) : Values(); });
  return Partitioner(open, spec).run();
}

}  // namespace onnxfit
