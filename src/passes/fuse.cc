#include "passes/passes.h"

#include <algorithm>
#include <map>

#include "ir/builder.h"
#include "ir/rewrite.h"
#include "passes/fusion_groups.h"

namespace onnxfit {
namespace {

/// A group's nodes as a graph of their own.
class Body {
 public:
  Body(const FusionGroups& grouping, std::vector<const Node*> members) : grouping_(grouping) {
    // A leading matmul or convolution reads nothing from its group, so it can go first.
    std::ranges::sort(members, {}, [](const Node* node) { return leadsGroup(node->op) ? -1 : node->id; });
    for (const Node* member : members) add(*member);
  }

  void expose(Value old) { graph_->outputs.push_back({std::to_string(graph_->outputs.size()), inner_.at(old.id())}); }
  const Values& operands() const { return operands_; }
  std::shared_ptr<const Graph> graph() const { return graph_; }

 private:
  Value add(const Node& node) {
    Values operands;
    for (Value operand : node.operands) operands.push_back(leadsGroup(node.op) ? newInput(operand) : read(operand));
    return inner_[node.firstValueId] = graph_->addLike(node, operands).result();
  }

  Value read(Value old) {
    if (inner_.contains(old.id())) return inner_[old.id()];
    return grouping_.recomputed[old.node().id] ? add(old.node()) : inner_[old.id()] = newInput(old);
  }

  Value newInput(Value old) {
    operands_.push_back(old);
    return input(*graph_, std::to_string(operands_.size() - 1), old.type());
  }

  const FusionGroups& grouping_;
  std::shared_ptr<Graph> graph_ = std::make_shared<Graph>();
  std::map<int, Value> inner_;
  Values operands_;
};

class Emitter {
 public:
  Emitter(const Graph& graph, const FusionGroups& grouping)
      : graph_(graph), grouping_(grouping), users_(findUsers(graph)), copier_(graph, result_) {}

  Graph run() {
    for (const Node* node : graph_.nodes()) {
      const int group = grouping_.groupOf[node->id];
      if (group != FusionGroups::kNone) {
        if (grouping_.groups[group].position == node->id) emitGroup(group);
      } else if (!isLeaf(node->op) && !isView(node->op) && !grouping_.recomputed[node->id]) {
        emit(*node);
      }
    }
    for (Value root : graph_.roots()) require(root);
    copier_.copyRoots();
    return std::move(result_);
  }

 private:
  /// Leaves and views are emitted when first read, since their sources and readers may have moved.
  void require(Value old) {
    if (!copier_[old]) emit(old.node());
  }

  void emit(const Node& node) {
    for (Value operand : node.operands) require(operand);
    copier_.copy(node);
  }

  void emitGroup(int group) {
    const std::vector<const Node*>& members = grouping_.groups[group].members;
    const auto isRecomputed = [&](Value operand) { return grouping_.recomputed[operand.node().id]; };
    if (members.size() == 1 && std::ranges::none_of(members[0]->operands, isRecomputed)) return emit(*members[0]);

    Body body(grouping_, members);
    Values exposed;
    for (const Node* member : members) {
      const auto isOutside = [&](const Node* user) { return user == nullptr || grouping_.groupOf[user->id] != group; };
      if (std::ranges::any_of(users_[member->firstValueId], isOutside)) exposed.push_back(member->result());
    }
    std::ranges::sort(exposed, {}, &Value::id);
    for (Value value : exposed) body.expose(value);
    for (Value operand : body.operands()) require(operand);
    result_.setOrigin((*std::ranges::min_element(members, {}, &Node::id))->origin);
    const Node& fused = result_.add(Op::Fused, copier_[body.operands()], {{"body", body.graph()}});
    for (size_t i = 0; i < exposed.size(); ++i) copier_.bind(exposed[i], fused.result(i));
  }

  const Graph& graph_;
  const FusionGroups& grouping_;
  std::vector<std::vector<const Node*>> users_;
  Graph result_;
  GraphCopier copier_;
};

}  // namespace

Graph fuse(const Graph& graph, const NodeTest& canFuse) {
  const Graph live = withoutDeadNodes(graph);
  const FusionGroups grouping = findFusionGroups(live, canFuse);
  return Emitter(live, grouping).run();
}

}  // namespace onnxfit
