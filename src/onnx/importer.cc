#include "onnx/importer.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "ir/builder.h"
#include "ir/loop.h"
#include "onnx/bag_pooling.h"
#include "onnx/functions.h"
#include "onnx/levels.h"
#include "onnx/lowering.h"
#include "onnx/strings.h"
#include "onnx/validation.h"

namespace onnxfit::onnx {
namespace {

constexpr int64_t kOldestOpset = 7;

Value widened(Value value) { return cast(value, computeType(value.dtype())); }

/// Before opset 7 these nodes broadcast by other rules, or were in training mode unless told otherwise.
bool isLegacyForm(const NodeRecord& node) {
  return node.attribute("broadcast") != nullptr || node.type == "BatchNormalization" || node.type == "Dropout" ||
         node.type == "PRelu";
}

/// `work` counts the nodes lowered. It never falls, so an If cannot get round the limit by trying its other branch.
void checkWork(int64_t work, const Graph& graph) {
  if (std::max<int64_t>(work, std::ssize(graph.nodes())) <= kMostNodes) return;
  reject("unrolled and inlined, the model has more than {} nodes. Use shorter sequences, or export less of it.",
         kMostNodes);
}

/// The tables that an operator has just made, from node `first` on, count as nodes too.
int64_t weightOfTables(const NodeRecord& record, const Graph& graph, size_t first) {
  const auto isGraph = [](const AttributeRecord& attribute) { return attribute.graph != nullptr; };
  if (record.type == "Constant" || std::ranges::any_of(record.attributes, isGraph)) return 0;
  int64_t elements = 0;
  for (size_t id = first; id < graph.nodes().size(); ++id) {
    if (graph.nodes()[id]->op == Op::Constant) elements += graph.nodes()[id]->types[0].size();
  }
  return elements / ceilDiv(kMostFoldedElements, kMostNodes);
}

bool isVast(Value x, int64_t examples) { return x.size() / std::max<int64_t>(examples, 1) > kLargestConstant; }

std::vector<std::optional<Item>> lowerByPlugin(const OnnxNode& node, const onnxfit_operator& definition) {
  Attributes settings;
  for (const AttributeRecord& each : node.record().attributes) {
    if (isAnnotation(each.name)) continue;
    if (each.graph || each.tensor || each.kind == AttributeRecord::kTexts)
      reject("attribute \"{}\": a plugin takes only numbers, lists of numbers and single texts", each.name);
    std::vector<double> numbers = each.reals;
    numbers.insert(numbers.end(), each.ints.begin(), each.ints.end());
    settings.set(each.name, each.texts.empty()
                                ? Attribute(Tensor::ofReals({DType::F64, {std::ssize(numbers)}}, numbers))
                                : each.texts[0]);
  }
  std::vector<std::optional<Item>> results;
  for (const Value result : applyPlugin(definition, node.inputs(), node.outputCount(), settings))
    results.emplace_back(Item{result});
  return results;
}

void countUnsupported(const Model& model, const GraphRecord& graph, const Names& outputs,
                      std::set<const FunctionRecord*>& seen, std::map<std::string, int>& counts) {
  const std::vector<bool> needed = graph.nodesNeededFor(outputs);
  for (size_t i = 0; i < needed.size(); ++i) {
    if (!needed[i]) continue;
    const NodeRecord& node = graph.nodes[i];
    const FunctionRecord* function = model.functionCalledBy(node);
    const std::string type = node.qualifiedType();
    if (function == nullptr && findOperator(type) == nullptr && !model.plugins.contains(type)) ++counts[type];
    if (function != nullptr && seen.insert(function).second) {
      countUnsupported(model, function->body, function->body.outputNames(), seen, counts);
    }
    for (const AttributeRecord& attribute : node.attributes) {
      if (attribute.graph) countUnsupported(model, *attribute.graph, attribute.graph->outputNames(), seen, counts);
    }
  }
}

}  // namespace

Value Item::asTensor() const {
  if (!tensor) reject("expected a tensor, but found {}", sequence ? "a sequence" : "an empty optional");
  return tensor;
}

const Values& Item::asSequence() const {
  if (!sequence) reject("expected a sequence, but found {}", tensor ? "a tensor" : "nothing");
  return *sequence;
}

DType computeType(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16 ? DType::F32 : dtype; }

std::map<std::string, int> unsupportedOperators(const Model& model, const Names& outputs) {
  std::map<std::string, int> counts;
  std::set<const FunctionRecord*> seen;
  countUnsupported(model, model.graph, outputs, seen, counts);
  return counts;
}

Importer::Importer(const Model& model, Graph& graph, ImportSettings settings)
    : model_(model),
      graph_(graph),
      settings_(std::move(settings)),
      main_{model.graph, model.opsets, nullptr, "", 0, {}},
      evaluator_([this](const Node& leaf) {
        // The loop is then unrolled instead.
        if (isPlaceholder(leaf)) reject("a shape or a setting changes from turn to turn");
        return settings_.leafValue(leaf);
      }) {}

void Importer::bind(const std::string& name, Value value, const Item::Twin& twin) {
  const auto holdsThem = [&](const ValueRecord& input) { return input.isString && input.name == name; };
  const bool areCodes = value.dtype() == DType::U64 && std::ranges::any_of(model_.graph.inputs, holdsThem);
  main_.values[name] =
      Item{.tensor = widened(value), .strings = areCodes ? Item::Strings::AsCodes : Item::Strings::No, .twin = twin};
}

std::map<std::string, Value> Importer::tensors() const {
  std::map<std::string, Value> named;
  for (const auto& [name, item] : main_.values) {
    if (item && item->tensor) named[name] = item->tensor;
  }
  return named;
}

Values Importer::lower(const Names& names) {
  Values values;
  for (const Item& item : lowerIn(main_, names)) {
    if (item.twin.shadow)
      reject("\"{}\" holds levels of a weight that trains, so only its floats can be read", names[values.size()]);
    values.push_back(within(fmt::format("output \"{}\"", names[values.size()]), [&] { return item.asTensor(); }));
  }
  return values;
}

Items Importer::lowerIn(Scope& scope, const Names& names) {
  const std::vector<bool> needed = scope.record.nodesNeededFor(names);
  const auto isKnown = [&](const std::string& name) { return name.empty() || scope.values.contains(name); };
  for (size_t i = 0; i < needed.size(); ++i) {
    const NodeRecord& node = scope.record.nodes[i];
    if (needed[i] && !std::ranges::all_of(node.outputs, isKnown)) {
      within(node.describe(), [&] { lowerNode(scope, node); });
    }
  }
  Items items;
  for (const std::string& name : names) items.push_back(name.empty() ? Item() : lookUp(scope, name));
  return items;
}

void Importer::lowerNode(Scope& scope, const NodeRecord& record) {
  Items inputs;
  for (const std::string& name : record.inputs) inputs.push_back(name.empty() ? Item() : lookUp(scope, name));
  const Item::Strings strings = passStringsOn(record, inputs);
  std::vector<std::optional<Item>> results;
  if (const FunctionRecord* function = model_.functionCalledBy(record)) {
    std::ranges::move(call(scope, record, *function, std::move(inputs)), back_inserter(results));
  } else if (record.qualifiedType() == "Identity" && inputs.size() == 1 && !inputs[0].tensor) {
    results = {inputs[0]};
  } else if (const std::optional<BagLoop> bags = findBagLoop(scope.record, record)) {
    graph_.setOrigin(record.describe());
    const auto tensorNamed = [&](const std::string& name) { return lookUp(scope, name).asTensor(); };
    const int64_t count = evaluator_(reshape(tensorNamed(bags->count), {})).integer(0);
    std::ranges::move(lowerBagLoop(*bags, count, tensorNamed), back_inserter(results));
  } else {
    const auto lowerFor = [&](Items given) { return lowerOperator(OnnxNode(*this, scope, record, std::move(given))); };
    results = lowerFor(inputs);
    passTwinsOn(record, inputs, results, lowerFor);
  }
  checkWork(work_, graph_);
  // An output that we do not compute is a fault only if something reads it.
  results.resize(record.outputs.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i] && results[i]->tensor) {
      if (strings != Item::Strings::No) results[i]->strings = strings;
      const Value tensor = results[i]->tensor = widened(results[i]->tensor);
      if (isVast(tensor, settings_.examples) && isConstant(tensor)) {
        reject("it makes a constant {}, of more than {} elements for each example. Export it with smaller sizes.",
               toString(tensor.type()), kLargestConstant);
      }
    }
    scope.values[record.outputs[i]] = std::move(results[i]);
  }
}

std::vector<std::optional<Item>> Importer::lowerOperator(const OnnxNode& node) {
  const NodeRecord& record = node.record();
  const Operator* definition = findOperator(record.qualifiedType());
  if (const auto plugin = model_.plugins.find(record.qualifiedType()); plugin != model_.plugins.end()) {
    if (definition != nullptr) reject("a plugin defines this operator, but it is built in. Give yours another domain.");
    graph_.setOrigin(record.describe());
    return lowerByPlugin(node, *plugin->second);
  }
  if (definition == nullptr) reject("this operator is not supported");
  if (record.domain.empty() && node.opset() < kOldestOpset && isLegacyForm(record)) {
    reject("opset {} is too old. Upgrade the file with onnx.version_converter.", node.opset());
  }
  graph_.setOrigin(record.describe());
  const size_t first = graph_.nodes().size();
  std::vector<std::optional<Item>> results = definition->lower(node);
  work_ += weightOfTables(record, graph_, first);
  node.ignore({"consumed_inputs"});  // Before opset 6, a hint that a node may work in place.
  for (const std::string& doubt : node.doubts()) {
    if (!settings_.onDoubt) reject("{}", doubt);
    settings_.onDoubt(record, doubt);
  }
  return results;
}

Items Importer::lowerBody(Scope& scope, const Items& arguments, const Names& results) {
  work_ += 1 + weightOf(scope.record);
  checkWork(work_, graph_);
  const std::vector<ValueRecord>& inputs = scope.record.inputs;
  if (arguments.size() > inputs.size() || arguments.size() < scope.record.requiredInputs().size()) {
    reject("its body takes {} inputs, but is given {}", inputs.size(), arguments.size());
  }
  for (size_t i = 0; i < arguments.size(); ++i) scope.values[inputs[i].name] = arguments[i];
  return lowerIn(scope, results);
}

Items Importer::call(const Scope& caller, const NodeRecord& record, const FunctionRecord& function, Items arguments) {
  const GraphRecord body = bodyOfCall(function, record);
  if (record.outputs.size() > body.outputs.size()) reject("the function has only {} outputs", body.outputs.size());
  Names results;
  for (size_t i = 0; i < record.outputs.size(); ++i) {
    results.push_back(record.outputs[i].empty() ? "" : body.outputs[i].name);
  }
  if (arguments.size() < body.inputs.size()) arguments.resize(body.inputs.size());
  Opsets opsets = function.opsets;
  opsets.insert(model_.opsets.begin(), model_.opsets.end());
  Scope scope{body, opsets, nullptr, caller.path + uniqueName(record) + "/", caller.depth + 1, {}};
  return lowerBody(scope, arguments, results);
}

Item Importer::lookUp(Scope& scope, const std::string& name) {
  if (const auto found = scope.values.find(name); found != scope.values.end()) {
    const std::optional<Item>& item = found->second;
    if (!item) reject("\"{}\" is an output that its operator does not support here", name);
    return *item;
  }
  const auto stored = std::ranges::find(scope.record.initializers, name, &TensorRecord::name);
  if (stored != scope.record.initializers.end()) {
    if (const std::optional<Item> strings = storedStrings(graph_, *stored)) return *strings;
    if (!stored->unsupported.empty()) reject("{}", stored->unsupported);
    Item item = {constant(graph_, stored->value.converted(computeType(stored->value.dtype())))};
    scope.values[name] = item;
    return item;
  }
  if (scope.parent == nullptr) reject("nothing before it defines \"{}\". Check the file with onnx.checker.", name);
  return lookUp(*scope.parent, name);
}

bool Importer::isConstant(Value value) {
  while (std::ssize(isConstant_) <= value.node().id) {
    const Node& node = *graph_.nodes()[isConstant_.size()];
    const auto isFixed = [&](Value operand) -> bool { return isConstant_[operand.node().id]; };
    // What a collective gives also depends on the other replicas, and on which one this is.
    const bool varies = node.op == Op::Input || node.op == Op::State || isCollective(node.op);
    isConstant_.push_back(!varies && std::ranges::all_of(node.operands, isFixed));
  }
  return isConstant_[value.node().id];
}

}  // namespace onnxfit::onnx
