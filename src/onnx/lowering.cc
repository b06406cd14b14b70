#include "onnx/lowering.h"

#include <algorithm>
#include <array>

#include "base/limits.h"
#include "base/random.h"
#include "onnx/functions.h"

namespace onnxfit::onnx {
namespace {

constexpr std::array<std::pair<std::string_view, int64_t>, 2> kNewestOpsets = {{{"", 29}, {"ai.onnx.ml", 5}}};

}  // namespace

int64_t wrapAxis(int64_t axis, int64_t rank) {
  if (axis < -rank || axis >= rank) reject("axis {} does not exist in a tensor of rank {}", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Ints wrapAxes(Ints axes, int64_t rank) {
  if (std::ssize(axes) > kMostAxes) reject("it lists {} axes, and the most is {}", axes.size(), kMostAxes);
  for (int64_t& axis : axes) axis = wrapAxis(axis, rank);
  return axes;
}

std::vector<std::optional<Item>> Lowering::operator()(const OnnxNode& node) const {
  std::vector<std::optional<Item>> results;
  if (general_ != nullptr) {
    std::ranges::move(general_(node), back_inserter(results));
    return results;
  }
  for (Value value : single_ != nullptr ? Values{single_(node)} : several_(node)) {
    results.emplace_back();
    if (value) results.back().emplace().tensor = value;
  }
  return results;
}

int64_t OnnxNode::opset() const {
  const auto found = scope_.opsets.find(record_.domain);
  if (found == scope_.opsets.end()) reject("the file imports no opset for domain \"{}\"", record_.domain);
  return found->second;
}

void OnnxNode::ignore(std::initializer_list<std::string_view> names) const {
  for (std::string_view name : names) {
    if (has(name)) attribute(name);
  }
}

void OnnxNode::ignoreInputs(std::initializer_list<size_t> positions) const {
  for (const size_t position : positions) item(position);
}

std::vector<std::string> OnnxNode::doubts() const {
  constexpr std::string_view kVerdict =
      "is not supported, and may change the result. Export the model without it, or for an older opset.";
  std::vector<std::string> doubts;
  for (size_t i = 0; i < record_.attributes.size(); ++i) {
    const std::string& name = record_.attributes[i].name;
    if (isAttributeRead_[i] || isAnnotation(name)) continue;
    if (record_.attribute(name) != &record_.attributes[i]) {
      reject("it has attribute \"{}\" twice. Check the file with onnx.checker.", name);
    }
    doubts.push_back(fmt::format("attribute \"{}\" {}", name, kVerdict));
  }
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (isInputRead_[i] || !hasInput(i)) continue;
    doubts.push_back(fmt::format("input {}, \"{}\", {}", i, record_.inputs[i], kVerdict));
  }
  // An opset can also change a default, as 29 did for HammingWindow, and nothing in the node shows that.
  for (const auto& [domain, newest] : kNewestOpsets) {
    if (record_.domain != domain || opset() <= newest) continue;
    doubts.push_back(fmt::format(
        "opset {} is newer than {}, the newest that is supported. Export the model for that one, or upgrade onnxfit.",
        opset(), newest));
  }
  return doubts;
}

Item OnnxNode::item(size_t position) const {
  if (position >= inputs_.size()) return {};
  isInputRead_[position] = true;
  return inputs_[position];
}

Value OnnxNode::input(size_t position) const {
  if (!hasInput(position)) reject("input {} is missing", position);
  return item(position).asTensor();
}

Value OnnxNode::lowerAs(std::string_view operatorName, const Values& inputs) const {
  Items items;
  for (Value input : inputs) items.push_back({input});
  OnnxNode other(importer_, scope_, record_, std::move(items));
  other.isAttributeRead_ = isAttributeRead_;
  const Value result = findOperator(operatorName)->lower(other).at(0).value().asTensor();
  isAttributeRead_ = other.isAttributeRead_;
  return result;
}

Value OnnxNode::inputOr(size_t position, double fallback) const {
  return hasInput(position) ? input(position) : full(graph(), {input(0).dtype(), {}}, fallback);
}

Values OnnxNode::inputs() const {
  Values values = {input(0)};
  while (values.size() < inputs_.size()) values.push_back(input(values.size()));
  return values;
}

Tensor OnnxNode::knownScalar(size_t position) const {
  if (input(position).size() != 1) reject("input {} must be a single number", position);
  return known(input(position));
}

const GraphRecord& OnnxNode::subgraph(std::string_view name) const {
  if (!attribute(name).graph) reject("attribute \"{}\" must be a graph", name);
  return *attribute(name).graph;
}

Items OnnxNode::lowerSubgraph(std::string_view name, const Items& arguments, int64_t turn) const {
  const GraphRecord& body = subgraph(name);
  const std::string path = fmt::format("{}{}/{}/{}/", scope_.path, uniqueName(record_), name, turn);
  Importer::Scope scope{body, scope_.opsets, &scope_, path, scope_.depth + 1, {}};
  Items results = importer_.lowerBody(scope, arguments, body.outputNames());
  graph().setOrigin(record_.describe());
  return results;
}

std::optional<Items> OnnxNode::trySubgraph(std::string_view name, const Items& arguments, int64_t turn) const {
  const std::map<std::string, Value> statistics = importer_.statistics_;
  std::optional<Items> results;
  try {
    results = lowerSubgraph(name, arguments, turn);
  } catch (const UserError&) {
    graph().setOrigin(record_.describe());
  }
  if (importer_.statistics_ == statistics) return results;
  importer_.statistics_ = statistics;
  return std::nullopt;
}

std::optional<ScanValues> OnnxNode::tryScan(const ScanValues& inputs, const ScanSpec& spec, const Turn& turn) const {
  if (spec.turns <= settings().mostUnrolledTurns) return std::nullopt;
  return traceScan(graph(), inputs, spec, [&](const ScanValues& given) {
    const int64_t draws = importer_.draws_;
    std::optional<ScanValues> next = turn(given);
    return importer_.draws_ == draws ? next : std::nullopt;
  });
}

Items OnnxNode::usedItems() const {
  Items items;
  for (const std::string& name : record_.usedNames()) items.push_back(importer_.lookUp(scope_, name));
  return items;
}

const AttributeRecord& OnnxNode::attribute(std::string_view name) const {
  const AttributeRecord* found = record_.attribute(name);
  if (found == nullptr) reject("attribute \"{}\" is missing", name);
  isAttributeRead_[found - record_.attributes.data()] = true;
  return *found;
}

double OnnxNode::real(std::string_view name, double fallback) const {
  if (!has(name)) return fallback;
  if (attribute(name).reals.size() != 1) reject("attribute \"{}\" must be one float", name);
  return attribute(name).reals[0];
}

std::string OnnxNode::text(std::string_view name, std::string_view fallback) const {
  if (!has(name)) return std::string(fallback);
  if (attribute(name).texts.size() != 1) reject("attribute \"{}\" must be one string", name);
  return attribute(name).texts[0];
}

Tensor OnnxNode::tensor(std::string_view name) const {
  const std::optional<TensorRecord>& stored = attribute(name).tensor;
  if (!stored) reject("attribute \"{}\" must be a tensor", name);
  if (!stored->unsupported.empty()) reject("{}", stored->unsupported);
  return stored->value.converted(computeType(stored->value.dtype()));
}

DType OnnxNode::dtype(std::string_view name) const {
  const std::optional<DType> dtype = dtypeOfCode(integer(name));
  if (!dtype) reject("element type {} is not supported", integer(name));
  return *dtype;
}

int64_t OnnxNode::axis(int64_t fallback) const { return wrapAxis(integer("axis", fallback), input(0).rank()); }

std::optional<Ints> OnnxNode::intsOrInput(std::string_view name, size_t position) const {
  if (has(name)) return attribute(name).ints;
  return hasInput(position) ? std::optional(knownInts(position)) : std::nullopt;
}

Value OnnxNode::random(const Shape& shape) const {
  ++importer_.draws_;
  uint64_t stream = 0;
  for (char c : scope_.path + record_.outputs.at(0)) stream = mixBits(stream + static_cast<unsigned char>(c));
  // A tensor that does not grow with the batch is drawn once for all of it.
  const int64_t examples = std::max<int64_t>(settings().examples, 1);
  const int64_t perExample = !shape.empty() && shape[0] % examples == 0 ? elementCount(shape) / examples : 0;
  const Value key = onnxfit::input(graph(), kRandomKeyInput, {DType::I64, {2}});
  return apply(Op::Random, {key}, {{"stream", static_cast<int64_t>(stream)}, {"per_example", perExample}},
               {{DType::F32, shape}});
}

void OnnxNode::updateStatistic(Value statistic, Value sample, double momentum) const {
  if (statistic.op() != Op::State) return;
  // A layer that is applied twice moves its statistics twice.
  Value& current = importer_.statistics_.try_emplace(statistic.node().attributes.text("name"), statistic).first->second;
  current = momentum * current + (1 - momentum) * reshape(cast(sample, statistic.dtype()), statistic.shape());
}

}  // namespace onnxfit::onnx
