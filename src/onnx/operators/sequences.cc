// Sequences and optionals. They exist only while compiling, so lengths and positions must be known then.
#include <algorithm>

#include "onnx/operators/families.h"
#include "onnx/unrolling.h"

namespace onnxfit::onnx {
namespace {

Items sequenceOf(Values elements) {
  checkTurns(std::ssize(elements));
  for (Value element : elements) {
    if (element.dtype() != elements[0].dtype()) {
      reject("a sequence cannot hold both {} and {}", nameOf(elements[0].dtype()), nameOf(element.dtype()));
    }
  }
  return {{.sequence = std::move(elements)}};
}

Values elementsOf(const OnnxNode& node) { return node.item(0).asSequence(); }

/// A position in [-size, last], made non-negative. It is `last` if the input is absent.
int64_t positionIn(const OnnxNode& node, size_t input, int64_t size, int64_t last) {
  const int64_t position = node.hasInput(input) ? node.knownScalar(input).integer(0) : last;
  if (position < -size || position > last) reject("position {} is outside a sequence of length {}", position, size);
  return position < 0 ? position + size : position;
}

Items sequenceEmpty(const OnnxNode& node) {
  node.ignore({"dtype"});  // A sequence takes its dtype from its elements.
  return sequenceOf({});
}

Items sequenceConstruct(const OnnxNode& node) { return sequenceOf(node.inputs()); }

Value sequenceLength(const OnnxNode& node) {
  return full(node.graph(), {DType::I64, {}}, static_cast<double>(elementsOf(node).size()));
}

Value sequenceAt(const OnnxNode& node) {
  const Values elements = elementsOf(node);
  const Value position = node.input(1);
  const auto size = std::ssize(elements);
  const bool alike = std::ranges::all_of(elements, [&](Value x) { return x.type() == elements[0].type(); });
  // A position that comes from the data would otherwise cost a compile for each of its values.
  if (size > 0 && alike && position.size() == 1 && !node.isConstant(position)) {
    return gather(stack(elements, 0), wrapIndices(reshape(position, {}), size), 0);
  }
  return elements[positionIn(node, 1, size, size - 1)];
}

Items sequenceInsert(const OnnxNode& node) {
  Values elements = elementsOf(node);
  elements.insert(elements.begin() + positionIn(node, 2, std::ssize(elements), std::ssize(elements)), node.input(1));
  return sequenceOf(std::move(elements));
}

Items sequenceErase(const OnnxNode& node) {
  Values elements = elementsOf(node);
  elements.erase(elements.begin() + positionIn(node, 1, std::ssize(elements), std::ssize(elements) - 1));
  return sequenceOf(std::move(elements));
}

Items sequenceMap(const OnnxNode& node) {
  const size_t length = elementsOf(node).size();
  Items inputs;
  for (size_t i = 0; i < node.inputCount(); ++i) inputs.push_back(node.item(i));
  std::vector<Values> outputs(node.subgraph("body").outputs.size());
  for (size_t turn = 0; turn < length; ++turn) {
    Items arguments;
    for (const Item& item : inputs) {
      if (item.sequence && item.sequence->size() != length) reject("its sequences differ in length");
      arguments.push_back(item.sequence ? Item{(*item.sequence)[turn]} : item);
    }
    const Items results = node.lowerSubgraph("body", arguments, static_cast<int64_t>(turn));
    for (size_t i = 0; i < outputs.size(); ++i) outputs[i].push_back(results[i].asTensor());
  }
  Items sequences;
  for (Values& elements : outputs) sequences.push_back({.sequence = std::move(elements)});
  return sequences;
}

Items splitToSequence(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t axis = node.axis(0);
  const int64_t length = x.dim(axis);
  if (!node.hasInput(1)) {
    Values slices = unstack(x, axis);
    if (node.flag("keepdims", true)) {
      for (Value& element : slices) element = unsqueeze(element, axis);
    }
    return sequenceOf(std::move(slices));
  }
  node.ignore({"keepdims"});  // With sizes, the axis always stays.
  Ints sizes = node.knownInts(1);
  if (node.input(1).rank() == 0) {
    const int64_t chunk = sizes[0];
    if (chunk < 1) reject("cannot split into parts of size {}", chunk);
    checkTurns(length / chunk);
    sizes.assign(length / chunk, chunk);
    if (length % chunk != 0) sizes.push_back(length % chunk);
  }
  checkTurns(std::ssize(sizes));
  Values parts;
  int64_t start = 0;
  for (int64_t size : sizes) {
    if (size < 0 || size > length - start) break;
    parts.push_back(sliceAxis(x, axis, start, size));
    start += size;
  }
  if (start != length || parts.size() != sizes.size()) {
    reject("cannot split an axis of size {} into {}", length, toString(sizes));
  }
  return sequenceOf(std::move(parts));
}

Value concatFromSequence(const OnnxNode& node) {
  const Values elements = elementsOf(node);
  if (elements.empty()) reject("the sequence is empty");
  const int64_t axis = node.integer("axis");
  return node.flag("new_axis") ? stack(elements, axis) : concat(elements, wrapAxis(axis, elements[0].rank()));
}

Items optionalOperator(const OnnxNode& node) {
  node.ignore({"type"});  // An empty optional needs no type.
  return {node.item(0)};
}

Value optionalHasElement(const OnnxNode& node) {
  return full(node.graph(), {DType::Bool, {}}, node.item(0).isNothing() ? 0 : 1);
}

Items optionalGetElement(const OnnxNode& node) {
  if (!node.hasInput(0)) reject("the optional is empty");
  return {node.item(0)};
}

}  // namespace

Operators sequenceOperators() {
  return {
      {"ConcatFromSequence", concatFromSequence, "p"},
      {"Optional", optionalOperator, "p"},
      {"OptionalGetElement", optionalGetElement, "p"},
      {"OptionalHasElement", optionalHasElement, "-"},
      {"SequenceAt", sequenceAt, "p-"},
      {"SequenceConstruct", sequenceConstruct, "p"},
      {"SequenceEmpty", sequenceEmpty, "-"},
      {"SequenceErase", sequenceErase, "p-"},
      {"SequenceInsert", sequenceInsert, "pp-"},
      {"SequenceLength", sequenceLength, "-"},
      {"SequenceMap", sequenceMap, "d"},
      {"SplitToSequence", splitToSequence, "p-"},
  };
}

}  // namespace onnxfit::onnx
