#include "model/inputs.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "data/streaming.h"
#include "ir/index_check.h"
#include "model/ragged_inputs.h"
#include "onnx/importer.h"
#include "onnx/name_index.h"
#include "onnx/strings.h"

namespace onnxfit {
namespace {

/// A scalar, which belongs to every example.
Tensor oneFlag(const Tensor& flags) {
  const Ints values = flags.integers();
  if (values.empty() || std::ranges::count(values, values[0]) != flags.size()) {
    reject("it must hold one value for all examples");
  }
  return Tensor::ofInts({flags.dtype(), {}}, {values[0]});
}

void requireSupported(const onnx::Model& model, const onnx::Names& tensors) {
  std::string list;
  for (const auto& [name, count] : onnx::unsupportedOperators(model, tensors)) {
    list += fmt::format("{}{} ({} node{})", list.empty() ? "" : ", ", name, count, count == 1 ? "" : "s");
  }
  if (list.empty()) return;
  reject(
      "{}: these operators are not supported: {}. Export the model without them, choose a tensor before them "
      "with --model-output, or define them in a --plugin.",
      model.path, list);
}

/// The Inputs whose elements reach `value` unchanged.
std::set<std::string> leavesBehind(Value value) {
  std::set<std::string> names;
  std::set<int> seen;
  for (Values pending = {value}; !pending.empty();) {
    const Node& node = pending.back().node();
    pending.pop_back();
    if (node.op == Op::Input) names.insert(node.attributes.text("name"));
    const bool onlyMoves =
        node.op == Op::Reshape || node.op == Op::Transpose || node.op == Op::Cast || node.op == Op::Concat;
    if (onlyMoves && seen.insert(node.id).second) std::ranges::copy(node.operands, back_inserter(pending));
  }
  return names;
}

const onnx::Dimension* declaredAxis(const onnx::ValueRecord& input, int64_t axis) {
  return axis < rankOf(input) ? &(*input.shape)[axis] : nullptr;
}

/// The axis of an input that goes with the primary input's axis of examples, which is declared as `batch`. `count` is
/// the number of examples, and `shape` that of the input's array, if there is one.
std::optional<int64_t> findExampleAxis(const onnx::ValueRecord& input, const onnx::Dimension& batch, int64_t count,
                                       const Shape* shape, bool mayShare) {
  if (!input.shape || (shape != nullptr && std::ssize(*shape) != rankOf(input))) return 0;
  const auto& declared = *input.shape;
  Ints axes = range(0, rankOf(input));
  for (const int64_t axis : axes) {
    if (!batch.name.empty() && batch.name != "?" && declared[axis].name == batch.name) return axis;
  }
  std::erase_if(axes, [&](int64_t axis) {
    const bool canHold = !declared[axis].size || declared[axis].size == batch.size;
    return !canHold || (shape != nullptr && ((*shape)[axis] != count || !fitsDeclaredShape(input, *shape, axis)));
  });
  if (!axes.empty()) return axes[0];
  if (shape == nullptr) return batch.size || mayShare ? std::nullopt : std::optional(0);
  const bool isAsDeclared = fitsDeclaredShape(input, *shape, -1) && (declared[0].size || (*shape)[0] > 1);
  return isAsDeclared && mayShare ? std::nullopt : std::optional(0);
}

/// The scores behind a decision. Empty if there are none.
std::string scoresBehind(const onnx::Model& model, const std::string& decision) {
  const onnx::NameIndex names(model.graph);
  for (onnx::Definition tensor = names.find(decision); tensor.node != nullptr && !tensor.node->inputs.empty();) {
    const onnx::NodeRecord& node = *tensor.node;
    if (node.type == "ArgMax" || node.type == "TopK" || node.type == "Greater" || node.type == "GreaterOrEqual")
      return node.inputs[0];
    if (node.type == "LinearClassifier" && node.outputs.size() > 1) return node.outputs[1];
    // A table of the classes' names may come first.
    tensor = tensor.operand(tensor.operand(0).stored != nullptr ? 1 : 0);
  }
  return "";
}

}  // namespace

ModelInputs::ModelInputs(const onnx::Model& model, const onnx::Names& tensors)
    : records(inputsBehind(model, tensors)), roles(findRoles(model)) {
  requireSupported(model, tensors);
  for (const onnx::ValueRecord& input : records) {
    if (!input.dtype) reject("{}: input \"{}\" is not a tensor of a supported element type", model.path, input.name);
    if (rankOf(input) > 0 && input.shape->front().size > kLargestFixedBatch) {
      reject("{}: input \"{}\" has a fixed batch size above {}. Export the model with a dynamic one.", model.path,
             input.name, kLargestFixedBatch);
    }
  }
  ragged = raggedInputs(model, tensors);
  findExampleAxes({});
}

void ModelInputs::findExampleAxes(const ArrayFile& file, int64_t primaryAxis, bool mayShare) {
  const auto shapeOf = [&](const std::string& name) {
    return file.arrays.contains(name) ? &file.arrays.at(name).shape() : nullptr;
  };
  for (const onnx::ValueRecord& input : records) {
    InputFacts& facts = roles.at(input.name);
    if (facts.role == InputRole::Setting && rankOf(input) != 0)
      facts = {InputRole::Values, "it has an axis of examples"};
  }
  const onnx::ValueRecord* primary = findPrimary(records, roles);
  if (primary == nullptr) return;
  const onnx::Dimension batch =
      declaredAxis(*primary, primaryAxis) != nullptr ? *declaredAxis(*primary, primaryAxis) : onnx::Dimension();
  const Shape* first = shapeOf(primary->name);
  const int64_t count = first != nullptr && primaryAxis < std::ssize(*first) ? (*first)[primaryAxis] : 0;
  fixedBatch = std::nullopt;
  for (const onnx::ValueRecord& input : records) {
    InputFacts& facts = roles.at(input.name);
    const bool isSettled = facts.role == InputRole::Cache || (!facts.exampleAxis && facts.role != InputRole::State);
    if (isSettled) continue;
    facts.exampleAxis = &input == primary ? primaryAxis
                        : !ragged.empty() ? 0
                                          : findExampleAxis(input, batch, count, shapeOf(input.name), mayShare);
    if (facts.lengthAxis && facts.exampleAxis) facts.lengthAxis = *facts.exampleAxis == 0 ? 1 : 0;
    if (!facts.exampleAxis && facts.role != InputRole::State)
      facts = {InputRole::Setting, "none of its axes goes with the examples", std::nullopt};
    const onnx::Dimension* axis = facts.exampleAxis ? declaredAxis(input, *facts.exampleAxis) : nullptr;
    if (!fixedBatch && axis != nullptr && axis->size > 0) fixedBatch = axis->size;
  }
}

bool ModelInputs::sharesArrays() const {
  return std::ranges::any_of(records, [&](const onnx::ValueRecord& input) {
    return roles.at(input.name).role == InputRole::Setting && rankOf(input) > 0;
  });
}

NamedTensors ModelInputs::arraysOf(const ArrayFile& file) const {
  NamedTensors arrays;
  for (const onnx::ValueRecord& input : records) {
    const InputFacts& facts = roles.at(input.name);
    if (!file.contains(input.name) && facts.isOptional) continue;
    constexpr const char* kPurpose = "the model's input of that name";
    const Tensor& array = input.isString ? file.getCodes(input.name, kPurpose) : file.get(input.name, kPurpose);
    within(describeArray(file.path, input.name), [&] {
      const bool isSwitch = facts.role == InputRole::CacheSwitch;
      if (!isSwitch && !fitsDeclaredShape(input, array.shape(), facts.exampleAxis.value_or(0))) {
        reject("its shape is {}, but the model takes {}. Reshape it, with examples along {}.", toString(array.shape()),
               input.describeShape(),
               facts.exampleAxis > 0 ? fmt::format("axis {}", *facts.exampleAxis) : "the first axis");
      }
      const Tensor converted = convertLosslessly(array, onnx::computeType(input.dtype.value()));
      arrays[input.name] = isSwitch ? oneFlag(converted) : converted;
    });
  }
  return arrays;
}

Dataset ModelInputs::datasetOf(const std::string& path, NamedTensors arrays, ExampleAxes more) const {
  for (const onnx::ValueRecord& input : records) {
    if (const std::optional<int64_t> axis = roles.at(input.name).exampleAxis; axis != 0) more[input.name] = axis;
  }
  return {path, std::move(arrays), ragged, std::move(more)};
}

std::string chooseOutput(const onnx::Model& model, const std::string& requested) {
  if (requested.empty()) {
    const onnx::ValueRecord& first = model.graph.outputs.at(0);
    const std::string scores = first.dtype && isFloat(*first.dtype) ? "" : scoresBehind(model, first.name);
    return scores.empty() ? first.name : scores;
  }
  if (!model.graph.definedNames().contains(requested)) {
    reject("{}: there is no tensor \"{}\". The model's outputs are {}.", model.path, requested,
           quotedList(model.graph.outputNames()));
  }
  return requested;
}

Ints findClassNumbers(const onnx::Model& model) {
  Ints numbers;
  for (const onnx::NodeRecord& node : model.graph.nodes) {
    for (const char* name : {"classlabels_int64s", "classlabels_ints"}) {
      if (const onnx::AttributeRecord* listed = node.attribute(name)) numbers = listed->ints;
    }
    const onnx::TensorRecord* table = node.type == "ArrayFeatureExtractor" && !node.inputs.empty()
                                          ? model.graph.storedTensor(node.inputs[0])
                                          : nullptr;
    if (table != nullptr && !isFloat(table->value.dtype())) numbers = table->value.integers();
  }
  return numbers == range(0, std::ssize(numbers)) ? Ints() : numbers;
}

onnx::Names findClassNames(const onnx::Model& model) {
  onnx::Names names;
  for (const onnx::NodeRecord& node : model.graph.nodes) {
    if (const onnx::AttributeRecord* listed = node.attribute("classlabels_strings")) names = listed->texts;
    // A linear classifier is expanded into a mapper of its decision.
    if (const onnx::AttributeRecord* listed = node.attribute("cats_strings");
        listed != nullptr && !node.inputs.empty()) {
      const onnx::NodeRecord* source = model.graph.producerOf(node.inputs[0]);
      if (source != nullptr && source->type == "ArgMax") names = listed->texts;
    }
    if (node.type != "ArrayFeatureExtractor" || node.inputs.empty()) continue;
    const onnx::TensorRecord* table = model.graph.storedTensor(node.inputs[0]);
    if (table != nullptr && !table->unsupported.empty()) names = onnx::stringsIn(*table);
  }
  return names;
}

bool fitsDeclaredShape(const onnx::ValueRecord& input, const Shape& shape, int64_t exampleAxis) {
  if (!input.shape) return true;
  return rankOf(input) == std::ssize(shape) && std::ranges::all_of(range(0, rankOf(input)), [&](int64_t axis) {
           return axis == exampleAxis || (*input.shape)[axis].size.value_or(shape[axis]) == shape[axis];
         });
}

void checkIndicesAhead(const Graph& graph, const std::string& path, const NamedTensors& arrays,
                       const std::function<std::string(const std::string&)>& arrayName) {
  for (const Node* node : graph.nodes()) {
    if (node->op != Op::CheckIndex) continue;
    const IndexCheck rule(*node);
    for (const std::string& name : leavesBehind(node->operands[0])) {
      const Tensor array = arrays.contains(name) ? arrays.at(name) : Tensor();
      if (const auto bad = findPosition(array, [&](int64_t i) { return !rule.accepts(array.integer(i)); })) {
        reject("{}, {}: {}", describeArray(path, arrayName(name)), describePosition(array, *bad),
               rule.complaint(array.integer(*bad)));
      }
    }
  }
}

}  // namespace onnxfit
