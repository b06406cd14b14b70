#include "onnx/predication.h"

#include <algorithm>

namespace onnxfit::onnx {
namespace {

Values tensorsOf(const Items& items) {
  Values values;
  for (const Item& item : items) {
    if (item.tensor) values.push_back(item.tensor);
    if (item.sequence) std::ranges::copy(*item.sequence, back_inserter(values));
  }
  return values;
}

/// Items of the same kinds and lengths as `items`, that hold `values`.
Items withTensors(Items items, const Values& values) {
  size_t next = 0;
  for (Item& item : items) {
    if (item.tensor) item.tensor = values[next++];
    if (!item.sequence) continue;
    for (Value& element : *item.sequence) element = values[next++];
  }
  return items;
}

bool haveSameTypes(const Item& a, const Item& b) {
  return a.sequence.has_value() == b.sequence.has_value() &&
         std::ranges::equal(tensorsOf({a}), tensorsOf({b}), {}, &Value::type, &Value::type);
}

/// New values for old ones, by the old one's id.
using StandIns = std::unordered_map<int, Value>;

/// The nodes between `ends` and the values that have stand-ins, by id, which is an order that can run.
std::map<int, const Node*> nodesBetween(const StandIns& standIns, Values ends) {
  std::map<int, const Node*> nodes;
  while (!ends.empty()) {
    const Value value = ends.back();
    ends.pop_back();
    if (standIns.contains(value.id()) || !nodes.emplace(value.node().id, &value.node()).second) continue;
    std::ranges::copy(value.node().operands, back_inserter(ends));
  }
  return nodes;
}

}  // namespace

Items guarded(const OnnxNode& node, Value condition, const Items& sources, Items results) {
  StandIns standIns;
  for (Value source : tensorsOf(sources)) {
    const bool hasGradient = isFloat(source.dtype()) && !node.isConstant(source);
    standIns[source.id()] = hasGradient ? select(condition, source, 0.0) : source;
  }
  const auto replacedAll = [&](Values values) {
    for (Value& value : values) value = standIns.at(value.id());
    return values;
  };
  const Values ends = tensorsOf(results);
  for (const auto& [id, old] : nodesBetween(standIns, ends)) {
    Values operands = replacedAll(old->operands);
    if (old->op == Op::CheckIndex) {
      operands[0] = select(condition, operands[0], static_cast<double>(old->attributes.integer("low")));
    }
    const Node& copy = operands == old->operands ? *old : node.graph().addLike(*old, operands);
    for (Value result : old->results()) standIns.try_emplace(result.id(), copy.result(result.index()));
  }
  node.graph().setOrigin(node.record().describe());
  return withTensors(std::move(results), replacedAll(ends));
}

std::optional<Items> selectItems(Value condition, const Items& ifTrue, const Items& ifFalse) {
  if (!std::ranges::equal(ifTrue, ifFalse, haveSameTypes)) return std::nullopt;
  Values chosen = tensorsOf(ifTrue);
  const Values others = tensorsOf(ifFalse);
  for (size_t i = 0; i < chosen.size(); ++i) {
    if (chosen[i] != others[i]) chosen[i] = select(condition, chosen[i], others[i]);
  }
  return withTensors(ifTrue, chosen);
}

}  // namespace onnxfit::onnx
