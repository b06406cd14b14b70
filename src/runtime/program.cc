#include "runtime/program.h"

#include <algorithm>
#include <set>

#include "ir/verify.h"

namespace onnxfit {
namespace {

/// Collectives are not the back end's to run. They send plain stretches of memory.
LayoutRules withCollectives(LayoutRules rules) {
  const auto extended = [](const auto& rule) {
    return [rule](const Node& node, size_t slot) { return isCollective(node.op) ? Form::RowMajor : rule(node, slot); };
  };
  rules.operand = extended(rules.operand);
  rules.result = extended(rules.result);
  return rules;
}

KernelSpec specOf(const Node& node, const LaidOutGraph& laidOut, const MemoryPlan& memory) {
  KernelSpec spec{node};
  for (const Values& values : {node.operands, node.results()}) {
    for (Value value : values) spec.strides.push_back(laidOut.viewOf(value).strides);
  }
  for (Value result : node.results()) {
    std::vector<bool>& shared = spec.overwrites.emplace_back();
    for (Value operand : node.operands) shared.push_back(memory.bufferOf[operand.id()] == memory.bufferOf[result.id()]);
  }
  return spec;
}

}  // namespace

Program::Program(const Graph& source, Backend& backend)
    : laidOut(assignLayouts(source, withCollectives(backend.layoutRules()))) {
  verify(graph());
  const Schedule order = schedule(laidOut);
  memory = planMemory(laidOut, order, std::bind_front(&Backend::canOverwrite, &backend));
  std::set<const Node*> started;
  for (const Node* node : order) {
    if (isCollective(node->op)) {
      steps.push_back({started.insert(node).second ? Step::Kind::Start : Step::Kind::Finish, node});
    } else if (std::ranges::any_of(node->types, [](const TensorType& type) { return type.size() > 0; })) {
      steps.push_back({Step::Kind::Kernel, node, backend.compile(specOf(*node, laidOut, memory))});
      scratchBytes = std::max(scratchBytes, steps.back().kernel->scratchBytes());
    }
  }
}

std::vector<const Node*> Program::collectives() const {
  std::vector<const Node*> nodes;
  for (const Step& step : steps) {
    if (step.kind == Step::Kind::Start) nodes.push_back(step.node);
  }
  return nodes;
}

}  // namespace onnxfit
