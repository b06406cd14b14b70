#include "model/tensor_uses.h"

#include <algorithm>
#include <utility>

#include "base/measures.h"
#include "model/value_patterns.h"

namespace onnxfit {
namespace {

using onnx::NodeRecord;
using onnx::OperandRole;
using Use = TensorUses::Use;

OperandRole roleOf(const Use& use) {
  const onnx::Operator* definition = onnx::findOperator(use.node->qualifiedType());
  return definition != nullptr ? definition->role(use.position) : OperandRole::Data;
}

bool isArithmetic(const NodeRecord& node) { return node.is({"Add", "Sub", "Mul", "Div"}); }

constexpr const char* kScalar = "scalar";

Verdict constant(std::string reason) { return {TensorKind::Constant, std::move(reason)}; }

bool isLinear(const NodeRecord& node) {
  return node.is({"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "FusedMatMul", "FusedGemm", "FusedConv"});
}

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

}  // namespace

std::string sourceName(const Use& use, const Tensor& value) {
  std::string path = use.node->modulePath;
  if (const size_t end = use.node->name.rfind('/'); path.empty() && end != std::string::npos) {
    path = use.node->name.substr(0, end);
    path.erase(0, path.find_first_not_of('/'));
    std::ranges::replace(path, '/', '.');
  }
  if (path.empty()) return "";
  if (roleOf(use) == OperandRole::Statistic) return path + (use.position == 3 ? ".running_mean" : ".running_var");
  return path + (hasOneLongAxis(value) && (use.position >= 2 || use.node->type == "Add") ? ".bias" : ".weight");
}

bool isLayerAppliedAgain(const Use& first, const Use& second) {
  if (first.node->type != second.node->type || first.position != second.position) return false;
  if (const RecordedCall call(*first.node); call.exists()) {
    const RecordedCall other(*second.node);
    return call != other && !call.parameters().empty() && call.parameters() == other.parameters();
  }
  // The older exporter names the calls of one module "/block/norm/Add", "/block/norm_1/Add", and so on.
  const auto scopeOf = [](const Use& use) { return use.node->name.substr(0, use.node->name.rfind('/')); };
  const std::string stem = scopeOf(first) + "_";
  const std::string scope = scopeOf(second);
  return stem.starts_with('/') && scope.starts_with(stem) &&
         scope.find_first_not_of("0123456789", stem.size()) == std::string::npos;
}

TensorUses::TensorUses(const onnx::Model& model, const onnx::Names& outputs)
    : sourceKinds_(model.graph), outputs_(outputs.begin(), outputs.end()), modelOutputs_(model.graph.outputNames()) {
  for (const onnx::ValueRecord& input : model.graph.requiredInputs()) {
    inputs_.insert(input.name);
    fromInput_.insert(input.name);
    if (input.dtype && isFloat(*input.dtype)) fromFloatInput_.insert(input.name);
  }
  addNodes(model.graph, outputs);
}

void TensorUses::addNodes(const onnx::GraphRecord& graph, const onnx::Names& outputs) {
  for (const onnx::TensorRecord& tensor : graph.initializers) stored_[tensor.name] = &tensor;
  const std::vector<bool> needed = graph.nodesNeededFor(outputs);
  for (size_t i = 0; i < needed.size(); ++i) {
    if (!needed[i]) continue;
    const NodeRecord& node = graph.nodes[i];
    for (size_t position = 0; position < node.inputs.size(); ++position) {
      if (!node.inputs[position].empty()) uses_[node.inputs[position]].push_back({&node, position});
    }
    for (const std::string& name : node.outputs) producers_[name] = &node;
    const onnx::AttributeRecord* value = node.type == "Constant" ? node.attribute("value") : nullptr;
    if (value != nullptr && value->tensor && !node.outputs.empty()) stored_[node.outputs[0]] = &*value->tensor;
    onnx::Names results = node.outputs;
    for (const onnx::AttributeRecord& attribute : node.attributes) {
      if (!attribute.graph) continue;
      for (const onnx::ValueRecord& input : attribute.graph->inputs) results.push_back(input.name);
    }
    for (const std::string& name : node.is({"Shape", "Size"}) ? onnx::Names() : node.usedNames()) {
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

const onnx::TensorRecord* TensorUses::storedTensor(const std::string& name) const {
  return stored_.contains(name) ? stored_.at(name) : nullptr;
}

bool TensorUses::isTakenAsWeight(const Use& use) const {
  return std::ranges::any_of(finalUses({use}), [](const Use& last) { return roleOf(last) == OperandRole::Weight; });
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
    if (roleOf(use) != OperandRole::Passed || isOperand) {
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

// A product of queries and keys is no layer.
bool TensorUses::isLayer(const NodeRecord* node) const {
  return node != nullptr && isLinear(*node) && dataInputsOf(*node) < node->inputs.size();
}

size_t TensorUses::dataInputsOf(const NodeRecord& node) const {
  return std::ranges::count_if(node.inputs, [&](const std::string& input) { return fromInput_.contains(input); });
}

bool TensorUses::isBias(const Tensor& value, const Use& use) const {
  if (use.node->type != "Add" || use.node->inputs.size() != 2) return false;
  const std::string& other = use.node->inputs[1 - use.position];
  if (!isZerosAndOnes(value)) return isLayer(producerOf(other)) && !looksLikeMask(value);
  // Adding 1 masks nothing. A recurrent cell adds two products before it adds the bias that opens its forget gate.
  const auto passes = [&](const std::string& result) {
    const NodeRecord* node = producerOf(result);
    return node != nullptr && node->is({"Add", "Sum", "Reshape", "Transpose", "Cast"}) ? node : nullptr;
  };
  return std::ranges::any_of(ancestorsOf(other, hasOneLongAxis(value) ? 2 : 0, passes),
                             [&](const std::string& each) { return isLayer(producerOf(each)); });
}

bool TensorUses::isRawInput(const std::string& name, int depth) const {
  const auto isData = [&](const std::string& input) { return fromInput_.contains(input); };
  const auto passes = [&](const std::string& result) -> const NodeRecord* {
    const NodeRecord* node = producerOf(result);
    if (node == nullptr) return nullptr;
    // A norm that was exported in pieces, or a residual sum, combines two tensors that both come from the data.
    if (isArithmetic(*node)) return std::ranges::all_of(node->inputs, isData) ? nullptr : node;
    return roleOf({node, 0}) == OperandRole::Passed || node->is({"Resize", "Pad", "Clip"}) ? node : nullptr;
  };
  return std::ranges::any_of(ancestorsOf(name, depth, passes),
                             [&](const std::string& each) { return inputs_.contains(each); });
}

/// One number for each channel or feature, applied to an input on its way to the first layer.
bool TensorUses::normalisesInput(const Tensor& value, const Use& use) const {
  if (!isArithmetic(*use.node) || use.node->inputs.size() != 2 || !hasOneLongAxis(value)) return false;
  const auto hasWeight = [&](const Use& next) {
    for (size_t i = 0; i < next.node->inputs.size(); ++i) {
      if (roleOf({next.node, i}) == OperandRole::Weight && !fromInput_.contains(next.node->inputs[i])) return true;
    }
    return false;
  };
  return isRawInput(use.node->inputs[1 - use.position], 6) && reaches(*use.node, hasWeight, 5);
}

/// ONNX's norms demand a scale and a bias, so exporters make up ones and zeros for a layer that has none.
bool TensorUses::isStandIn(const std::string& name, const Tensor& value, const Use& use) const {
  const NodeRecord& norm = *use.node;
  if (!isNorm(norm) || roleOf(use) != OperandRole::Weight || !isUniform(value)) return false;
  const auto is = [](const NodeRecord* node, const char* type) { return node != nullptr && node->type == type; };
  if (isAnonymous(name) && is(producerOf(name), "Constant")) return true;
  // PyTorch's group norm is an instance norm between two reshapes. Its parameters follow.
  const auto reshapes = [&](const Use& next) { return is(next.node, "Reshape"); };
  if (norm.type == "InstanceNormalization" && is(producerOf(norm.inputs[0]), "Reshape") &&
      std::ranges::any_of(directUses(norm.outputs.at(0)), reshapes)) {
    return true;
  }
  const RecordedCall call(norm);
  return call.tensors().size() == 1 + call.buffers().size();
}

/// Whether `name` is the result of a norm or a convolution, but for reshaping, scaling and shifting it.
bool TensorUses::followsLayer(const std::string& name, int depth) const {
  const auto passes = [&](const std::string& result) {
    const NodeRecord* node = producerOf(result);
    return node != nullptr && (isArithmetic(*node) || node->is({"Reshape", "Cast"})) ? node : nullptr;
  };
  return std::ranges::any_of(ancestorsOf(name, depth - 1, passes), [&](const std::string& each) {
    const NodeRecord* node = producerOf(each);
    return node != nullptr && (isNorm(*node) || node->type.starts_with("Conv"));
  });
}

/// The operand that a node only moves, or combines with a stored tensor. Null for any other node.
const std::string* TensorUses::adjustedOperand(const NodeRecord* node) const {
  if (node == nullptr || node->inputs.empty()) return nullptr;
  if (!isArithmetic(*node)) return roleOf({node, 0}) == OperandRole::Passed ? node->inputs.data() : nullptr;
  if (node->inputs.size() != 2 || dataInputsOf(*node) != 1) return nullptr;
  return &node->inputs[fromInput_.contains(node->inputs[0]) ? 0 : 1];
}

/// Whether one of the model's outputs is this node's result, but for moving, scaling, shifting and bounding it.
bool TensorUses::endsModel(const NodeRecord& node, int depth) const {
  const std::string& result = node.outputs.at(0);
  if (std::ranges::count(modelOutputs_, result) > 0) return true;
  return depth > 0 && std::ranges::any_of(directUses(result), [&](const Use& next) {
           const bool passes = adjustedOperand(next.node) != nullptr || next.node->is({"Clip", "Exp"});
           return passes && endsModel(*next.node, depth - 1);
         });
}

/// One number for each feature, applied between the last layer and an output. The first shift after a layer that has no
/// bias is that bias, unless the features have been scaled in between.
bool TensorUses::scalesOutput(const std::string& name, const Tensor& value, const Use& use) const {
  constexpr int kFurthest = 6;
  if (!isArithmetic(*use.node) || !hasOneLongAxis(value) || namesParameter(name)) return false;
  // Keras's batch norm after a dense layer is exported as a product and a sum.
  if (name.find("/batchnorm/") != std::string::npos) return false;
  // That is how a learned scale or shift starts.
  if (isUniform(value) && (value.real(0) == 0 || value.real(0) == 1)) return false;
  const std::string* operand = adjustedOperand(use.node);
  if (operand == nullptr || !endsModel(*use.node, 4)) return false;
  const auto shifts = [](const NodeRecord& node) { return node.is({"Add", "Sub"}); };
  bool couldBeBias = shifts(*use.node);
  for (int depth = 0; depth < kFurthest && operand != nullptr; ++depth) {
    const NodeRecord* node = producerOf(*operand);
    if (node == nullptr) return false;
    if (isLayer(node)) return !couldBeBias || (node->inputs.size() > 2 && !node->inputs[2].empty());
    const bool activates = node->is({"Tanh", "Sigmoid", "Softplus", "Relu", "Clip"});
    operand = activates ? &node->inputs.at(0) : adjustedOperand(node);
    if (operand == nullptr || !isArithmetic(*node)) continue;
    const std::string& other = node->inputs[operand == node->inputs.data() ? 1 : 0];
    const bool isVector = stored_.contains(other) && stored_.at(other)->value.size() > 1;
    if (shifts(*node) || (isVector && scalesOutput(other, stored_.at(other)->value, {node, 1}))) couldBeBias = false;
  }
  return false;
}

/// Whether the node multiplies probabilities by the tensor, as it does to take an expectation over bins.
bool TensorUses::weighsProbabilities(const Use& use) const {
  if (!(isLinear(*use.node) || use.node->type == "Mul") || use.position > 1 || use.node->inputs.size() < 2)
    return false;
  const auto passes = [&](const std::string& result) {
    const NodeRecord* node = producerOf(result);
    return node != nullptr && roleOf({node, 0}) == OperandRole::Passed ? node : nullptr;
  };
  return std::ranges::any_of(ancestorsOf(use.node->inputs[1 - use.position], 3, passes), [&](const std::string& each) {
    return producerOf(each) != nullptr && producerOf(each)->type == "Softmax";
  });
}

std::string TensorUses::reasonToFix(const std::string& name, const Tensor& value, const Use& use,
                                    SourceKind source) const {
  const bool isFilter = isLinear(*use.node) && use.position <= 1;
  const bool multiplies = isFilter || use.node->type == "Mul";
  if (multiplies && isFourierBasis(value)) return "Fourier basis";
  if (isFilter && isMelBasis(value)) return "mel filter bank";
  if (use.node->type != "Add" && isWindow(value)) return "window function";
  if (multiplies && isRamp(value) && (isFilter || weighsProbabilities(use))) return "ramp";
  if (multiplies && weighsProbabilities(use) && looksComputed(value)) return "values of bins";
  if (source == SourceKind::Buffer) return "buffer in the model's source";
  if (source != SourceKind::Parameter && scalesOutput(name, value, use)) return "output scaling";
  return "";
}

Verdict TensorUses::judgeUse(const std::string& name, const Tensor& value, const Use& use) const {
  const OperandRole role = roleOf(use);
  if (role == OperandRole::Statistic) return {TensorKind::Statistic, "batch-norm statistic"};
  if (role == OperandRole::Setting) return constant("setting of " + use.node->type);
  if (value.size() == 0) return constant("empty");

  const SourceKind source = sourceKinds_.of(name, value, *use.node, dataInputsOf(*use.node));
  const bool isNamedParameter =
      source == SourceKind::Parameter || (namesParameter(name) && !RecordedCall(*use.node).exists());
  Verdict verdict = judgeByForm(name, value, use);
  if (verdict.kind == TensorKind::Constant) {
    return verdict.reason == kScalar && isNamedParameter ? Verdict{TensorKind::Parameter, "learned scalar"} : verdict;
  }
  std::string reason = reasonToFix(name, value, use, source);
  return reason.empty() ? verdict : Verdict{TensorKind::Fixed, std::move(reason)};
}

Verdict TensorUses::judgeByForm(const std::string& name, const Tensor& value, const Use& use) const {
  const OperandRole role = roleOf(use);
  const NodeRecord& node = *use.node;
  if (value.rank() == 0) return constant(kScalar);

  const auto takesAngles = [](const Use& next) { return next.node->type == "Sin" || next.node->type == "Cos"; };
  if (!dependsOnFloatInput(node.outputs.at(0)) && !node.type.starts_with("Gather") && reaches(node, takesAngles, 2)) {
    return constant("rotary frequencies");
  }
  const bool couldBeTable = role != OperandRole::Weight || node.type.starts_with("Gather");
  if (couldBeTable && looksSinusoidal(value)) return constant("rotary or sinusoidal table");
  if (isStandIn(name, value, use)) return constant("stands in for a parameter that the layer lacks");
  if (isBias(value, use)) return {TensorKind::Parameter, "bias of a layer"};
  if (node.type.starts_with("Gather") && looksLikeMask(value)) return constant("mask");
  if (role == OperandRole::Weight) return {TensorKind::Parameter, "weight of " + node.type};
  if (value.size() == 1) return constant(kScalar);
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
