#include "onnx/bag_loop.h"

#include <algorithm>
#include <array>
#include <limits>

#include "onnx/lowering.h"
#include "onnx/pattern.h"

namespace onnxfit::onnx {
namespace {

using Pooling = BagLoop::Pooling;
using Patterns = std::vector<Pattern>;

const auto op = Pattern::op;
const auto number = Pattern::number;
const auto capture = Pattern::capture;

Pattern plus(const Pattern& x, int64_t amount) { return op("Add", {x, number(amount)}); }

Pattern pooled(Pooling pooling, const Pattern& rows, bool keepsAxes = true) {
  const char* type = pooling == Pooling::Sum ? "ReduceSum" : pooling == Pooling::Mean ? "ReduceMean" : "ReduceMax";
  Pattern reduction = op(type, {rows, number(0)});
  reduction.keepsAxes = keepsAxes;
  return reduction;
}

/// What a Loop's inputs and the outputs of its body look like.
struct LoopForm {
  Names bodyInputs;  ///< The capture that stands for each input of the body.
  Patterns bodyOutputs;
  std::vector<std::optional<Pattern>> inputs;
  std::optional<size_t> sequenceOutput;
};

/// The older exporter looks the rows up inside the loop, and stacks the bags as a scan output.
LoopForm scanningForm(Pooling pooling, bool isWeighted) {
  const Pattern offsets = capture("offsets");
  const Pattern ends =
      op("Slice", {offsets, number(1), number(std::numeric_limits<int64_t>::max()), number(0), number(1)});
  const auto bound = [](const Pattern& bounds) {
    return op("Unsqueeze", {op("Gather", {bounds, capture("turn")}), number(0)});
  };
  const auto inBag = [&](const char* list) {
    return op("Slice", {capture(list), bound(offsets), bound(ends), number(0)});
  };
  Pattern rows = op("Gather", {capture("rows"), inBag("indices")});
  if (isWeighted) rows = op("Mul", {rows, op("Unsqueeze", {inBag("weights"), number(1)})});
  return {{"turn", "running"}, {number(1), pooled(pooling, rows, false)}, {capture("count"), number(1)}};
}

/// The newer exporter slices rows that it has looked up already. Empty bags and the last bag have their own branches.
Pattern appendedBag(Pooling pooling) {
  const Pattern position = op("Reshape", {capture("turn"), number(-1)});
  const Pattern start = op("Slice", {capture("offsets"), position, plus(position, 1)});
  const Pattern end = op("Slice", {capture("offsets"), plus(position, 1), plus(position, 2)});
  const auto rowsUpTo = [&](const Pattern& last) { return op("Slice", {capture("rows"), start, last}); };
  const Pattern isLast = op("Equal", {capture("turn"), op("Sub", {capture("count"), number(1)})});

  Pattern bag = pooled(pooling, rowsUpTo(end));
  if (pooling == Pooling::Mean) {
    const Pattern sum = pooled(Pooling::Sum, rowsUpTo(end));
    const Pattern rest = op("Sub", {op("Shape", {capture("flat")}), start});
    bag = op("If",
             {isLast, op("If", {op("Greater", {rest, number(0)}), op("Div", {sum, op("Cast", {rest})}), sum}), bag});
  } else if (pooling == Pooling::Max) {
    bag = pooled(pooling, op("If", {isLast, rowsUpTo(capture("length")), rowsUpTo(end)}));
  }
  return op("If", {op("Equal", {start, end}), number(0), bag});
}

/// The order of the two carried values changes from one export to the next.
LoopForm withCarriedSwapped(LoopForm form) {
  std::swap(form.bodyInputs[2], form.bodyInputs[3]);
  std::swap(form.bodyOutputs[1], form.bodyOutputs[2]);
  std::swap(form.inputs[2], form.inputs[3]);
  form.sequenceOutput = 0;
  return form;
}

LoopForm appendingForm(const Pattern& bag) {
  const Pattern next = plus(capture("turn"), 1);
  return {{"iteration", "running", "turn", "bags"},
          {op("Less", {next, capture("count")}), next, op("SequenceInsert", {capture("bags"), bag})},
          {std::nullopt, op("Less", {number(0), capture("count")}), number(0), op("SequenceEmpty", {})},
          1};
}

/// With a padding index, the newer exporter pools the rows at the positions that an inner loop has kept.
Pattern filteredBag(Pooling pooling) {
  const Pattern isEmpty = op("Equal", {op("Size", {capture("kept")}), number(0)});
  return op("If", {isEmpty, number(0), pooled(pooling, op("Gather", {capture("rows"), capture("kept")}))});
}

/// The inner loop of a `filteredBag`. Its list of positions takes the place of the sequence.
LoopForm filteringForm() {
  const Pattern start = op("Gather", {capture("offsets"), capture("turn")});
  const Pattern end = op("Gather", {capture("offsets"), plus(capture("turn"), 1)});
  const Pattern next = plus(capture("position"), 1);
  const Pattern id = op("Gather", {capture("ids"), capture("position")});
  const Pattern row = op("If", {op("Less", {id, number(0)}), op("Add", {id, capture("table size")}), id});
  const Pattern longer = op("Concat", {capture("list"), op("Reshape", {capture("position"), number(-1)})});
  const Pattern list = op("If", {op("Not", {op("Equal", {row, capture("padding")})}), longer, capture("list")});
  return {{"inner iteration", "inner running", "position", "list"},
          {op("Less", {next, end}), next, list},
          {std::nullopt, op("Less", {start, end}), start, capture("empty list")},
          1};
}

/// `bag` gives what the newer exporter appends.
std::vector<std::pair<Pooling, LoopForm>> formsOf(Pattern (*bag)(Pooling)) {
  std::vector<std::pair<Pooling, LoopForm>> forms;
  for (const Pooling pooling : {Pooling::Sum, Pooling::Mean, Pooling::Max}) {
    const LoopForm appending = appendingForm(bag(pooling));
    for (const LoopForm& form :
         {scanningForm(pooling, false), scanningForm(pooling, true), appending, withCarriedSwapped(appending)}) {
      forms.emplace_back(pooling, form);
    }
  }
  return forms;
}

const GraphRecord* bodyOf(const NodeRecord& node) {
  const AttributeRecord* body = node.attribute("body");
  return body != nullptr && node.qualifiedType() == "Loop" ? body->graph.get() : nullptr;
}

/// `loop` is a node of the last of `scopes`.
std::optional<Captures> matchLoop(const LoopForm& form, const Scopes& scopes, const NodeRecord& loop,
                                  Captures captures = {}) {
  const GraphRecord& body = *bodyOf(loop);
  if (body.inputs.size() != form.bodyInputs.size() || body.outputs.size() != form.bodyOutputs.size() ||
      loop.inputs.size() != form.inputs.size() || loop.outputs.size() + 1 != body.outputs.size()) {
    return std::nullopt;
  }
  Scopes inside = scopes;
  inside.push_back(&body);
  for (size_t i = 0; i < body.inputs.size(); ++i) captures[form.bodyInputs[i]] = body.inputs[i].name;
  for (size_t i = 0; i < body.outputs.size(); ++i) {
    if (!matches(form.bodyOutputs[i], body.outputs[i].name, inside, captures)) return std::nullopt;
  }
  for (size_t i = 0; i < loop.inputs.size(); ++i) {
    const std::optional<Pattern>& input = form.inputs[i];
    if (loop.inputs[i].empty() == input.has_value()) return std::nullopt;
    if (input && !matches(*input, loop.inputs[i], scopes, captures)) return std::nullopt;
  }
  return captures;
}

/// `form` pools a `filteredBag`, whose positions must come from `inner`.
std::optional<Captures> matchNestedLoops(const LoopForm& form, const GraphRecord& graph, const NodeRecord& loop,
                                         const NodeRecord& inner) {
  if (inner.outputs.size() != 2) return std::nullopt;
  static const std::array kFilters = {filteringForm(), withCarriedSwapped(filteringForm())};
  for (const LoopForm& filter : kFilters) {
    auto match = matchLoop(form, {&graph}, loop, {{"kept", inner.outputs[filter.sequenceOutput.value_or(0)]}});
    if (match) match = matchLoop(filter, {&graph, bodyOf(loop)}, inner, *match);
    const TensorRecord* list = match ? graph.storedTensor(match->at("empty list")) : nullptr;
    if (list != nullptr && list->value.size() == 0) return match;
  }
  return std::nullopt;
}

bool isOnlyConcatenated(const GraphRecord& graph, const std::string& sequence) {
  const auto needsElements = [&](const NodeRecord& node) {
    const bool concatenates =
        node.type == "ConcatFromSequence" && node.integer("axis", 0) == 0 && node.integer("new_axis", 0) == 0;
    return !concatenates && std::ranges::count(node.usedNames(), sequence) > 0;
  };
  return std::ranges::none_of(graph.nodes, needsElements) && std::ranges::count(graph.outputNames(), sequence) == 0;
}

}  // namespace

std::optional<BagLoop> findBagLoop(const GraphRecord& graph, const NodeRecord& loop) {
  const GraphRecord* body = bodyOf(loop);
  const auto isUnderstood = [](const AttributeRecord& item) { return item.name == "body" || isAnnotation(item.name); };
  if (body == nullptr || !std::ranges::all_of(loop.attributes, isUnderstood)) return std::nullopt;
  const auto inner = std::ranges::find_if(body->nodes, bodyOf);
  const bool isPadded = inner != body->nodes.end();
  static const std::array kForms = {formsOf(appendedBag), formsOf(filteredBag)};
  for (const auto& [pooling, form] : kForms[isPadded ? 1 : 0]) {
    std::optional<Captures> match =
        isPadded ? matchNestedLoops(form, graph, loop, *inner) : matchLoop(form, {&graph}, loop);
    if (!match) continue;
    Captures& names = *match;
    if (form.sequenceOutput && !isOnlyConcatenated(graph, loop.outputs[*form.sequenceOutput])) return std::nullopt;
    BagLoop bags{pooling,          names["count"],   names["offsets"],   names["rows"],
                 names["indices"], names["weights"], form.sequenceOutput};
    if (isPadded) bags.padding = {names["ids"], names["table size"], names["padding"]};
    return bags;
  }
  return std::nullopt;
}

}  // namespace onnxfit::onnx
