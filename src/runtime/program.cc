#include "runtime/program.h"

#include <algorithm>
#include <set>

#include "ir/verify.h"
#include "plan/gather_updates.h"

namespace onnxfit {
namespace {

/// Adds the layout rules of collectives, which no kernel runs. They send contiguous stretches of memory.
LayoutRules withCollectives(LayoutRules rules) {
  const auto extended = [](const auto& rule) {
    return [rule](const Node& node, size_t slot) { return isCollective(node.op) ? Form::RowMajor : rule(node, slot); };
  };
  rules.operand = extended(rules.operand);
  rules.result = extended(rules.result);
  return rules;
}

}  // namespace

Program::Program(const Graph& source, Backend& backend, bool offloads)
    : laidOut(assignLayouts(source, withCollectives(backend.layoutRules()))) {
  verify(graph());
  const auto [order, heldUntil] =
      gatherUpdates(laidOut, schedule(laidOut), std::bind_front(&Backend::launchesTogether, &backend));
  memory = planMemory(laidOut, order, std::bind_front(&Backend::canOverwrite, &backend), heldUntil, offloads);
  std::set<const Node*> started;
  for (const Node* node : order) {
    stepAt.push_back(steps.size());
    if (isCollective(node->op)) {
      steps.push_back({started.insert(node).second ? Step::Kind::Start : Step::Kind::Finish, node});
    } else if (std::ranges::any_of(node->types, [](const TensorType& type) { return type.size() > 0; })) {
      steps.push_back({Step::Kind::Kernel, node, backend.compile(specOf(*node))});
      scratchBytes = std::max(scratchBytes, steps.back().kernel->scratchBytes());
    }
  }
}

KernelSpec Program::specOf(const Node& node) const {
  KernelSpec spec{node};
  for (const Values& values : {node.operands, node.results()}) {
    for (Value value : values) {
      spec.strides.push_back(laidOut.viewOf(value).strides);
      spec.offsets.push_back(laidOut.viewOf(value).offset * byteSize(value.dtype()));
    }
  }
  for (Value result : node.results()) {
    std::vector<bool>& shared = spec.overwrites.emplace_back();
    for (Value operand : node.operands) shared.push_back(memory.bufferOf[operand.id()] == memory.bufferOf[result.id()]);
  }
  return spec;
}

std::optional<Program::StateForm> Program::stateFormOf(const Step& step) const {
  const std::optional<Kernel::Preparation> preparation = step.kernel ? step.kernel->preparation() : std::nullopt;
  if (!preparation) return std::nullopt;
  const View& view = laidOut.viewOf(step.node->operands[preparation->operand]);
  if (view.storage.op() != Op::State) return std::nullopt;
  return StateForm{view.storage.node().attributes.text("name"), std::to_string(view.offset) + preparation->form,
                   preparation->bytes};
}

std::vector<const Node*> Program::collectives() const {
  std::vector<const Node*> nodes;
  for (const Step& step : steps) {
    if (step.kind == Step::Kind::Start) nodes.push_back(step.node);
  }
  return nodes;
}

}  // namespace onnxfit
