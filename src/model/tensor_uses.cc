#include "model/tensor_uses.h"

#include "base/measures.h"
#include "onnx/reader.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace onnxfit {
namespace {

using onnx::InputRole;
using onnx::NodeRecord;
using Use = TensorUses::Use;

InputRole roleOf(const Use& use) {
  const onnx::Operator* definition = onnx::findOperator(use.node->qualifiedType());
  return definition != nullptr ? definition->role(use.position) : InputRole::Data;
}

bool isOneOf(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

bool isArithmetic(const NodeRecord& node) { return isOneOf(node.type, {"Add", "Sub", "Mul", "Div"}); }

Verdict constant(std::string reason) { return {TensorKind::Constant, std::move(reason)}; }

bool isNorm(const NodeRecord& node) { return node.type.ends_with("Normalization"); }

/// `name` and the tensors up to `depth` nodes before it. `passes` gives a tensor's node, or null to stop there.
std::set<std::string> ancestorsOf(const std::string& name, int depth,
                                  const std::function<const NodeRecord*(const std::string&)>& passes) {
  std::set<std::string> all = {name};
  for (onnx::Names level = {name}; depth > 0; --depth) {
    for (const std::string& result : std::exchange(level, {})) {
      const NodeRecord* node = passes(result);
      if (node == nullptr) continue;
      std::ranges::copy_if(node->inputs, back_inserter(level),
                           [&](const std::string& input) { return all.insert(input).second; });
    }
  }
  return all;
}

bool hasOneLongAxis(const Tensor& value) { return contains(value.shape(), value.size()); }

/// Zeros and ones, or entries so negative that they switch a softmax off. Swin's are only -100.
bool looksLikeMask(const Tensor& value) {
  std::set<double> seen;
  for (int64_t i = 0; i < value.size() && seen.size() <= 2; ++i) {
    if (std::isinf(value.real(i)) || value.real(i) <= -1e4) return true;
    seen.insert(value.real(i));
  }
  return seen.size() == 2 && seen.contains(0) && (seen.contains(1) || *seen.begin() <= -100);
}

/// Values that a formula gave and no training did: a detector's grid of whole and half numbers, or a progression such
/// as ALiBi's slopes, a diffusion model's frequencies or evenly spaced coordinates.
bool looksComputed(const Tensor& value) {
  const auto holdsFrom = [&](int64_t first, const auto& rule) {
    for (int64_t i = first; i < value.size(); ++i) {
      if (!rule(i)) return false;
    }
    return true;
  };
  const auto step = [&](int64_t i) { return value.real(i) - value.real(i - 1); };
  const auto growth = [&](int64_t i) { return std::log(value.real(i) / value.real(i - 1)); };
  const auto isSteady = [&](const auto& change) {
    return holdsFrom(2, [&](int64_t i) { return std::abs(change(i) - change(1)) < 0.02 * std::abs(change(1)); });
  };
  // Unless the number of heads is a power of two, ALiBi joins two progressions of such numbers.
  const auto isRootOfHalf = [&](int64_t i) { return std::abs(std::remainder(8 * std::log2(value.real(i)), 1)) < 1e-4; };
  if (value.size() < 4 || isUniform(value)) return false;
  return holdsFrom(0, [&](int64_t i) { return std::fmod(value.real(i), 0.5) == 0; }) || holdsFrom(0, isRootOfHalf) ||
         isSteady(step) || isSteady(growth);
}

/// PyTorch's newer exporter records the call that a node came from, such as
/// "%linear : ... (args = (%x, %p_fc_weight, %p_fc_bias), kwargs = {})".
std::string recordedCall(const NodeRecord& node) { return onnx::metadataOf(node, "pkg.torch.onnx.fx_node"); }

/// The tensors that such a call takes, if their names start with `prefix`: "p_" for parameters, "b_" for buffers.
onnx::Names argumentsOf(const std::string& call, const std::string& prefix = "") {
  onnx::Names names;
  for (size_t at = call.find("(args"); (at = call.find("%" + prefix, at)) != std::string::npos; ++at) {
    names.push_back(call.substr(at, call.find_first_of(",)]}", at) - at));
  }
  return names;
}

/// Samples of a sine wave at any even spacing obey x[p + 1] + x[p - 1] = c x[p]. This checks that down every column.
bool looksSinusoidal(const Tensor& value) {
  constexpr double kTolerance = 2e-2;  // Allows for a table rounded to bfloat16.
  const auto longAxis = std::ranges::find_if(value.shape(), [](int64_t size) { return size > 1; });
  if (longAxis == value.shape().end() || *longAxis < 6 || *longAxis == value.size() || isUniform(value)) return false;
  const int64_t rows = std::min<int64_t>(*longAxis, 64);
  const int64_t columns = value.size() / *longAxis;
  double peak = 0;
  bool oscillates = false;  // A straight line obeys the rule too, with c = 2.
  for (int64_t column = 0; column < columns; ++column) {
    const auto at = [&](int64_t row) { return value.real(row * columns + column); };
    // The first row is left out, since it may be a padding row.
    double along = 0;
    double norm = 1e-30;
    for (int64_t row = 2; row + 1 < rows; ++row) {
      along += (at(row + 1) + at(row - 1)) * at(row);
      norm += at(row) * at(row);
    }
    oscillates |= norm > 0.1 && along / norm < 1.9;
    for (int64_t row = 2; row + 1 < rows; ++row) {
      if (std::abs(at(row + 1) + at(row - 1) - along / norm * at(row)) > kTolerance) return false;
      peak = std::max(peak, std::abs(at(row)));
    }
  }
  return oscillates && peak > 0.5 && peak < 2;
}

}  // namespace

bool isAnonymous(const std::string& name) {
  for (const char* marker : {"onnx::", "_output_", "const_fold", "Constant"}) {
    if (name.find(marker) != std::string::npos) return true;
  }
  // A number alone, or the name of an operation and perhaps a number.
  const std::string stem = name.substr(0, name.find_last_not_of("0123456789_") + 1);
  return name.starts_with('/') ||
         isOneOf(stem, {"", "val", "_v", "t", "permute", "transpose", "view", "clone", "expand", "slice", "unsqueeze",
                        "zeros", "ones", "full", "new_zeros", "new_ones", "_to_copy", "convert_element_type"});
}

std::string sourceName(const Use& use, const Tensor& value) {
  std::string path = use.node->modulePath;
  if (const size_t end = use.node->name.rfind('/'); path.empty() && end != std::string::npos) {
    path = use.node->name.substr(0, end);
    path.erase(0, path.find_first_not_of('/'));
    std::ranges::replace(path, '/', '.');
  }
  if (path.empty()) return "";
  if (roleOf(use) == InputRole::Statistic) return path + (use.position == 3 ? ".running_mean" : ".running_var");
  return path + (hasOneLongAxis(value) && (use.position >= 2 || use.node->type == "Add") ? ".bias" : ".weight");
}

bool isLayerAppliedAgain(const Use& first, const Use& second) {
  if (first.node->type != second.node->type || first.position != second.position) return false;
  if (const std::string call = recordedCall(*first.node); !call.empty()) {
    const std::string other = recordedCall(*second.node);
    const onnx::Names parameters = argumentsOf(call, "p_");
    return call != other && !parameters.empty() && parameters == argumentsOf(other, "p_");
  }
  // The older exporter names the calls of one module "/block/norm/Add", "/block/norm_1/Add", and so on.
  const auto scopeOf = [](const Use& use) { return use.node->name.substr(0, use.node->name.rfind('/')); };
  const std::string stem = scopeOf(first) + "_";
  const std::string scope = scopeOf(second);
  return stem.starts_with('/') && scope.starts_with(stem) &&
         scope.find_first_not_of("0123456789", stem.size()) == std::string::npos;
}

TensorUses::TensorUses(const onnx::Model& model, const onnx::Names& outputs)
    : outputs_(outputs.begin(), outputs.end()) {
  for (const onnx::ValueRecord& input : model.graph.requiredInputs()) {
    inputs_.insert(input.name);
    fromInput_.insert(input.name);
    if (input.dtype && isFloat(*input.dtype)) fromFloatInput_.insert(input.name);
  }
  addNodes(model.graph, outputs);
}

void TensorUses::addNodes(const onnx::GraphRecord& graph, const onnx::Names& outputs) {
  const std::vector<bool> needed = graph.nodesNeededFor(outputs);
  for (size_t i = 0; i < needed.size(); ++i) {
    if (!needed[i]) continue;
    const NodeRecord& node = graph.nodes[i];
    for (size_t position = 0; position < node.inputs.size(); ++position) {
      if (!node.inputs[position].empty()) uses_[node.inputs[position]].push_back({&node, position});
    }
    for (const std::string& name : node.outputs) producers_[name] = &node;
    onnx::Names results = node.outputs;
    for (const onnx::AttributeRecord& attribute : node.attributes) {
      if (!attribute.graph) continue;
      for (const onnx::ValueRecord& input : attribute.graph->inputs) results.push_back(input.name);
    }
    for (const std::string& name : isOneOf(node.type, {"Shape", "Size"}) ? onnx::Names() : node.usedNames()) {
      if (fromInput_.contains(name)) fromInput_.insert(results.begin(), results.end());
      if (dependsOnFloatInput(name)) fromFloatInput_.insert(results.begin(), results.end());
    }
    for (const onnx::AttributeRecord& attribute : node.attributes) {
      if (!attribute.graph) continue;
      const onnx::Names returned = attribute.graph->outputNames();
      addNodes(*attribute.graph, returned);
      for (size_t k = 0; node.type == "If" && k < std::min(returned.size(), node.outputs.size()); ++k) {
        returnedAs_[returned[k]] = node.outputs[k];
      }
    }
  }
}

const std::vector<Use>& TensorUses::directUses(const std::string& name) const {
  static const std::vector<Use> kNone;
  const auto found = uses_.find(name);
  return found == uses_.end() ? kNone : found->second;
}

const NodeRecord* TensorUses::producerOf(const std::string& name) const {
  const auto found = producers_.find(name);
  return found == producers_.end() ? nullptr : found->second;
}

std::vector<Use> TensorUses::finalUses(const std::vector<Use>& direct) const {
  std::vector<Use> queue = direct;
  std::vector<Use> final;
  std::set<std::string> passed;
  for (size_t next = 0; next < queue.size(); ++next) {
    const Use use = queue[next];
    // Joined to data, as a class token is, a tensor is an operand in its own right.
    const bool isOperand = std::ranges::any_of(use.node->outputs, [&](const std::string& output) {
      return outputs_.contains(output) || (use.node->type == "Concat" && fromInput_.contains(output));
    });
    if (roleOf(use) != InputRole::Passed || isOperand) {
      final.push_back(use);
      continue;
    }
    for (std::string name : use.node->outputs) {
      while (passed.insert(name).second) {
        std::ranges::copy(directUses(name), back_inserter(queue));
        if (returnedAs_.contains(name)) name = returnedAs_.at(name);
      }
    }
  }
  return final;
}

bool TensorUses::reaches(const NodeRecord& node, const std::function<bool(const Use&)>& isGoal, int depth) const {
  std::set<const NodeRecord*> level = {&node};
  for (; depth > 0; --depth) {
    std::set<const NodeRecord*> next;
    for (const NodeRecord* current : level) {
      for (const std::string& output : current->outputs) {
        for (const Use& use : finalUses(directUses(output))) {
          if (isGoal(use)) return true;
          next.insert(use.node);
        }
      }
    }
    level = std::move(next);
  }
  return false;
}

bool TensorUses::isBias(const Use& use) const {
  if (use.node->type != "Add" || use.node->inputs.size() != 2) return false;
  const NodeRecord* layer = producerOf(use.node->inputs[1 - use.position]);
  // What is added to a product of queries and keys is more likely a mask.
  return layer != nullptr && isOneOf(layer->type, {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"}) &&
         std::ranges::any_of(layer->inputs, [&](const std::string& input) { return !fromInput_.contains(input); });
}

bool TensorUses::isRawInput(const std::string& name, int depth) const {
  const auto isData = [&](const std::string& input) { return fromInput_.contains(input); };
  const auto passes = [&](const std::string& result) -> const NodeRecord* {
    const NodeRecord* node = producerOf(result);
    if (node == nullptr) return nullptr;
    // A norm that was exported in pieces, or a residual sum, combines two tensors that both come from the data.
    if (isArithmetic(*node)) return std::ranges::all_of(node->inputs, isData) ? nullptr : node;
    return roleOf({node, 0}) == InputRole::Passed || isOneOf(node->type, {"Resize", "Pad", "Clip"}) ? node : nullptr;
  };
  return std::ranges::any_of(ancestorsOf(name, depth, passes),
                             [&](const std::string& each) { return inputs_.contains(each); });
}

/// One number for each channel or feature, applied to an input on its way to the first layer.
bool TensorUses::normalisesInput(const Tensor& value, const Use& use) const {
  if (!isArithmetic(*use.node) || use.node->inputs.size() != 2 || !hasOneLongAxis(value)) return false;
  const auto isLayer = [&](const Use& next) {
    for (size_t i = 0; i < next.node->inputs.size(); ++i) {
      if (roleOf({next.node, i}) == InputRole::Weight && !fromInput_.contains(next.node->inputs[i])) return true;
    }
    return false;
  };
  return isRawInput(use.node->inputs[1 - use.position], 6) && reaches(*use.node, isLayer, 5);
}

/// ONNX's norms demand a scale and a bias, so exporters make up ones and zeros for a layer that has none.
bool TensorUses::isStandIn(const std::string& name, const Tensor& value, const Use& use) const {
  const NodeRecord& norm = *use.node;
  if (!isNorm(norm) || roleOf(use) != InputRole::Weight || !isUniform(value)) return false;
  const auto is = [](const NodeRecord* node, const char* type) { return node != nullptr && node->type == type; };
  if (isAnonymous(name) && is(producerOf(name), "Constant")) return true;
  // PyTorch's group norm is an instance norm between two reshapes. Its parameters follow.
  const auto reshapes = [&](const Use& next) { return is(next.node, "Reshape"); };
  if (norm.type == "InstanceNormalization" && is(producerOf(norm.inputs[0]), "Reshape") &&
      std::ranges::any_of(directUses(norm.outputs.at(0)), reshapes)) {
    return true;
  }
  const std::string call = recordedCall(norm);
  return argumentsOf(call).size() == 1 + argumentsOf(call, "b_").size();
}

/// Whether `name` is the result of a norm or a convolution, but for reshaping, scaling and shifting it.
bool TensorUses::followsLayer(const std::string& name, int depth) const {
  const auto passes = [&](const std::string& result) {
    const NodeRecord* node = producerOf(result);
    return node != nullptr && (isArithmetic(*node) || isOneOf(node->type, {"Reshape", "Cast"})) ? node : nullptr;
  };
  return std::ranges::any_of(ancestorsOf(name, depth - 1, passes), [&](const std::string& each) {
    const NodeRecord* node = producerOf(each);
    return node != nullptr && (isNorm(*node) || node->type.starts_with("Conv"));
  });
}

Verdict TensorUses::judgeUse(const std::string& name, const Tensor& value, const Use& use) const {
  const InputRole role = roleOf(use);
  const NodeRecord& node = *use.node;
  if (role == InputRole::Statistic) return {TensorKind::Statistic, "batch-norm statistic"};
  if (role == InputRole::Setting) return constant("setting of " + node.type);
  if (value.size() == 0) return constant("empty");
  if (value.rank() == 0) return constant("scalar");

  const auto takesAngles = [](const Use& next) { return next.node->type == "Sin" || next.node->type == "Cos"; };
  if (!dependsOnFloatInput(node.outputs.at(0)) && !node.type.starts_with("Gather") && reaches(node, takesAngles, 2)) {
    return constant("rotary frequencies");
  }
  const bool couldBeTable = role != InputRole::Weight || node.type.starts_with("Gather");
  if (couldBeTable && looksSinusoidal(value)) return constant("rotary or sinusoidal table");
  if (isStandIn(name, value, use)) return constant("stands in for a parameter that the layer lacks");
  if (isBias(use) && !looksLikeMask(value)) return {TensorKind::Parameter, "bias of a layer"};
  if (node.type.starts_with("Gather") && looksLikeMask(value)) return constant("mask");
  if (role == InputRole::Weight) return {TensorKind::Parameter, "weight of " + node.type};
  if (value.size() == 1) return constant("scalar");
  if (looksLikeMask(value)) return constant("mask");
  if (normalisesInput(value, use)) return constant("input normalisation");
  if (isAnonymous(name) && looksComputed(value)) return constant("grid or progression");
  const bool isPerFeature = isArithmetic(node) && hasOneLongAxis(value) &&
                            (value.rank() == 1 || (value.shape().back() == 1 && followsLayer(node.outputs.at(0), 5)));
  if (isAnonymous(name) && isUniform(value) && !isPerFeature) return constant("filler");
  return {TensorKind::Parameter, "operand of " + node.type};
}

Verdict TensorUses::judge(const std::string& name, const Tensor& value, const std::vector<Use>& direct) const {
  Verdict verdict = constant("unused");
  bool isFirst = true;
  for (const Use& use : finalUses(direct)) {
    Verdict next = judgeUse(name, value, use);
    if (next.kind == TensorKind::Statistic) return next;
    if (isFirst || next.kind < verdict.kind) verdict = std::move(next);
    isFirst = false;
  }
  return verdict;
}

}  // namespace onnxfit
