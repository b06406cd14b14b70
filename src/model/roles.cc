#include "model/roles.h"

#include <algorithm>
#include <array>

namespace onnxfit {
namespace {

using onnx::NodeRecord;
using onnx::ValueRecord;

bool mentions(const ValueRecord& input, std::string_view word) {
  const auto matches = [](unsigned char a, unsigned char b) { return std::tolower(a) == b; };
  return std::search(input.name.begin(), input.name.end(), word.begin(), word.end(), matches) != input.name.end();
}

bool holdsFloats(const ValueRecord& input) { return input.dtype && isFloat(*input.dtype); }

/// The nodes that read each name, in the main graph and in all subgraphs.
class Readers {
 public:
  struct Use {
    const NodeRecord* node;
    size_t position;
    bool isInBranch;
  };

  explicit Readers(const onnx::GraphRecord& graph) { add(graph, false); }

  /// Looks through the nodes that only pass a tensor on.
  std::vector<Use> of(const std::string& name, int depth = 0) const {
    constexpr int kDeepest = 8;
    std::vector<Use> found;
    for (auto [use, end] = uses_.equal_range(name); use != end; ++use) {
      const NodeRecord& node = *use->second.node;
      const bool passesOn =
          (node.type == "Identity" || node.type == "Cast") && !node.outputs.empty() && depth < kDeepest;
      if (node.type == "Shape") continue;
      std::ranges::copy(passesOn ? of(node.outputs[0], depth + 1) : std::vector{use->second}, back_inserter(found));
    }
    return found;
  }
  bool isReturned(const std::string& name) const {
    const auto [first, end] = uses_.equal_range(name);
    return returned_.contains(name) || std::any_of(first, end, [&](const auto& use) {
             const NodeRecord& node = *use.second.node;
             return (node.type == "Identity" || node.type == "Cast") && !node.outputs.empty() &&
                    returned_.contains(node.outputs[0]);
           });
  }

 private:
  void add(const onnx::GraphRecord& graph, bool isBranch) {
    for (const ValueRecord& output : graph.outputs) returned_.insert(output.name);
    for (const NodeRecord& node : graph.nodes) {
      for (size_t i = 0; i < node.inputs.size(); ++i) uses_.insert({node.inputs[i], {&node, i, isBranch}});
      for (const onnx::AttributeRecord& attribute : node.attributes) {
        if (attribute.graph) add(*attribute.graph, true);
      }
    }
  }

  std::multimap<std::string, Use> uses_;
  std::set<std::string> returned_;
};

/// The axis of the past positions, if this is one of a fused attention operator's inputs for them.
std::optional<int64_t> pastAxisOf(const Readers::Use& use) {
  const std::string type = use.node->qualifiedType();
  if (type == "com.microsoft.Attention") return use.position == 4 ? std::optional(3) : std::nullopt;
  const size_t key = type == "Attention"                           ? 4
                     : type == "com.microsoft.GroupQueryAttention" ? 3
                     : type == "com.microsoft.MultiHeadAttention"  ? 6
                                                                   : 0;
  return key > 0 && (use.position == key || use.position == key + 1) ? std::optional(2) : std::nullopt;
}

std::optional<InputFacts> asCache(const ValueRecord& input, const Readers& readers) {
  const Ints dynamic = dynamicAxes(input);
  if (!holdsFloats(input) || rankOf(input) < 3 || dynamic.empty() || dynamic.back() == 0) return std::nullopt;
  const bool isNamedSo = mentions(input, "past") || mentions(input, "cache");
  const auto cache = [&](int64_t axis, std::string reason) {
    const std::optional<int64_t> examples = dynamic[0] < axis ? dynamic[0] : 0;
    return InputFacts{.role = InputRole::Cache,
                      .reason = std::move(reason),
                      .exampleAxis = examples,
                      .lengthAxis = axis,
                      .isOptional = true};
  };
  const std::vector<Readers::Use> uses = readers.of(input.name);
  for (const Readers::Use& use : uses) {
    if (const auto axis = pastAxisOf(use); axis && contains(dynamic, *axis))
      return cache(*axis, use.node->describe() + " takes it as its past");
    if (use.node->type != "Concat" || use.position != 0 || use.node->outputs.empty()) continue;
    const int64_t axis = (use.node->integer("axis", 0) + rankOf(input)) % rankOf(input);
    if (axis > 0 && contains(dynamic, axis) && (readers.isReturned(use.node->outputs[0]) || isNamedSo)) {
      return cache(axis, use.node->describe() + " appends to it");
    }
  }
  if (!isNamedSo || dynamic.size() > 2) return std::nullopt;
  // Cross-attention's keys and values are read as they are. Only a merged decoder can do without them.
  InputFacts facts = cache(dynamic.back(), "its name says so");
  facts.isOfEncoder = mentions(input, "encoder");
  facts.isOptional = !facts.isOfEncoder || std::ranges::all_of(uses, &Readers::Use::isInBranch);
  return facts;
}

InputFacts factsOf(const ValueRecord& input, const Readers& readers, bool hasIds) {
  using enum InputRole;
  const int64_t rank = rankOf(input);
  if (auto cache = asCache(input, readers)) return *cache;
  if (rank == 0) return {Setting, "it is a scalar", std::nullopt};
  if (input.isString) return {Values, "it holds strings"};
  if (holdsFloats(input)) {
    if (rank != 4) return {Values, "it holds floats"};
    const auto holdsColours = [&](size_t axis) { return contains({1, 3, 4}, (*input.shape)[axis].size.value_or(0)); };
    return {.role = Pixels,
            .reason = "it holds floats on four axes",
            .channelAxis = holdsColours(3) && !holdsColours(1) ? 3 : 1};
  }
  // A table of positions is looked up like any other, so only the name tells these from the tokens.
  if (mentions(input, "position") && rank <= 2) {
    if (rank == 1)
      return {.role = Positions,
              .reason = "its name says so",
              .exampleAxis = {},
              .isOptional = input.name == "cache_position"};
    return {.role = Positions,
            .reason = "its name says so",
            .lengthAxis = 1,
            .isOptional = mentions(input, "position_ids")};
  }
  if (rank == 4 && input.dtype == DType::U8)
    return {.role = Pixels,
            .reason = "it holds bytes on four axes",
            .channelAxis = (*input.shape)[3].size.value_or(5) <= 4 ? 3 : 1};
  if (rank != 2 && rank != -1) return {Values, "it has no axis of tokens"};
  if (mentions(input, "mask")) return {.role = Mask, .reason = "its name says so", .lengthAxis = 1};
  const bool isTypes = hasIds && (mentions(input, "type") || mentions(input, "segment"));
  return {.role = isTypes ? TokenTypes : Ids,
          .reason = isTypes ? "its name says so" : "it holds whole numbers in rows",
          .lengthAxis = 1};
}

void findCacheSwitch(const InputRecords& inputs, const Readers& readers, InputRoles& roles) {
  for (const ValueRecord& input : inputs) {
    const std::vector<Readers::Use> uses = readers.of(input.name);
    if (input.dtype != DType::Bool || uses.empty() || uses[0].node->type != "If") continue;
    roles[input.name] = {.role = InputRole::CacheSwitch,
                         .reason = "it chooses a branch of " + uses[0].node->describe(),
                         .exampleAxis = {},
                         .isOptional = true};
  }
}

bool couldBeAlike(const ValueRecord& a, const ValueRecord& b) {
  const auto agree = [](const onnx::Dimension& x, const onnx::Dimension& y) {
    return !x.size || !y.size || x.size == y.size;
  };
  return a.dtype == b.dtype && a.shape && (!b.shape || std::ranges::equal(*a.shape, *b.shape, agree));
}

/// A state reaches the first output, and comes back as another output that the data has changed.
void findStates(const onnx::Model& model, const InputRecords& inputs, const ValueRecord& primary, InputRoles& roles) {
  const auto needs = [&](const ValueRecord& output, const ValueRecord& input) {
    return std::ranges::count(inputsBehind(model, {output.name}), input.name, &ValueRecord::name) > 0;
  };
  const InputRecords& outputs = model.graph.outputs;
  std::set<std::string> taken;
  for (const ValueRecord& input : inputs) {
    InputFacts& facts = roles.at(input.name);
    const bool isCandidate = facts.role == InputRole::Values || facts.role == InputRole::Pixels;
    if (!isCandidate || &input == &primary || !holdsFloats(input) || dynamicAxes(input).size() > 1) continue;
    for (size_t i = 1; i < outputs.size(); ++i) {
      const ValueRecord& output = outputs[i];
      if (taken.contains(output.name) || !couldBeAlike(input, output)) continue;
      if (!needs(output, input) || !needs(output, primary) || !needs(outputs[0], input)) continue;
      facts = {.role = InputRole::State,
               .reason = "it comes back as the output \"" + output.name + "\"",
               .isOptional = true,
               .nextState = output.name};
      taken.insert(output.name);
      break;
    }
  }
}

}  // namespace

std::string_view nameOf(InputRole role) {
  constexpr std::array kNames = {"values",    "pixels", "ids",          "token types", "mask",
                                 "positions", "cache",  "cache switch", "state",       "setting"};
  return kNames.at(static_cast<size_t>(role));
}

Ints dynamicAxes(const ValueRecord& record) {
  Ints axes = range(0, std::max<int64_t>(rankOf(record), 0));
  std::erase_if(axes, [&](int64_t axis) { return (*record.shape)[axis].size.has_value(); });
  return axes;
}

InputRecords inputsBehind(const onnx::Model& model, const onnx::Names& tensors) {
  std::set<std::string> used(tensors.begin(), tensors.end());
  const std::vector<bool> needed = model.graph.nodesNeededFor(tensors);
  for (size_t i = 0; i < needed.size(); ++i) {
    if (!needed[i]) continue;
    for (std::string& name : model.graph.nodes[i].usedNames()) used.insert(std::move(name));
  }
  InputRecords inputs = model.graph.requiredInputs();
  std::erase_if(inputs, [&](const ValueRecord& input) { return !used.contains(input.name); });
  return inputs;
}

std::string firstWith(InputRole role, const InputRecords& inputs, const InputRoles& roles) {
  const auto found =
      std::ranges::find(inputs, role, [&](const ValueRecord& input) { return roles.at(input.name).role; });
  return found == inputs.end() ? "" : found->name;
}

const ValueRecord* findPrimary(const InputRecords& inputs, const InputRoles& roles) {
  const auto meritOf = [&](const ValueRecord& input) {
    const InputFacts& facts = roles.at(input.name);
    if (facts.isOptional || !facts.exampleAxis) return 0;
    const bool isDynamic = !input.shape || contains(dynamicAxes(input), 0);
    return 1 + (isDynamic ? 2 : 0) + (facts.role == InputRole::Mask ? 0 : 1);
  };
  const auto best = std::ranges::max_element(inputs, {}, meritOf);
  return best != inputs.end() && meritOf(*best) > 0 ? &*best : nullptr;
}

InputRoles findRoles(const onnx::Model& model) {
  const InputRecords inputs = model.graph.requiredInputs();
  const Readers readers(model.graph);
  InputRoles roles;
  bool hasIds = false;
  for (const ValueRecord& input : inputs)
    hasIds |= (roles[input.name] = factsOf(input, readers, hasIds)).role == InputRole::Ids;
  if (!firstWith(InputRole::Cache, inputs, roles).empty()) findCacheSwitch(inputs, readers, roles);
  const ValueRecord* primary = findPrimary(inputs, roles);
  if (primary != nullptr) findStates(model, inputs, *primary, roles);
  // There is nothing to make an input from, or to count.
  for (auto& [name, facts] : roles)
    facts.isOptional &= primary != nullptr && (facts.role == InputRole::State || rankOf(*primary) != 1);
  return roles;
}

}  // namespace onnxfit
