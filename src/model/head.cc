#include "model/head.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "base/measures.h"
#include "base/random.h"
#include "data/padding.h"
#include "onnx/editor.h"
#include "options/table.h"

namespace onnxfit {
namespace {

using onnx::Definition;
using onnx::intAttribute;
using onnx::NodeRecord;

bool isStored(Definition tensor) {
  while (tensor.is({"Identity", "Transpose", "Cast", "QuantizeLinear", "DequantizeLinear"})) tensor = tensor.operand(0);
  return tensor.stored != nullptr;
}

/// The axis of a tensor that holds its channels, judging by the nearest layer before it. -1 is the last.
std::optional<int64_t> findChannelAxis(Definition tensor) {
  std::vector<const Ints*> transpositions;
  while (!tensor.is({"Conv", "ConvTranspose", "MatMul", "MatMulNBits"})) {
    if (tensor.node == nullptr || tensor.is({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Gather", "Einsum"})) {
      return std::nullopt;
    }
    const onnx::AttributeRecord* perm = tensor.is({"Transpose"}) ? tensor.node->attribute("perm") : nullptr;
    if (perm != nullptr) transpositions.push_back(&perm->ints);
    const bool startsWithWeight = tensor.node->inputs.size() > 1 && isStored(tensor.operand(0));
    tensor = tensor.operand(startsWithWeight ? 1 : 0);
  }
  int64_t axis = tensor.is({"Conv", "ConvTranspose"}) ? 1 : -1;
  std::ranges::reverse(transpositions);
  for (const Ints* order : transpositions) {
    const int64_t last = std::ssize(*order) - 1;
    axis = std::ranges::find(*order, axis < 0 ? last : axis) - order->begin();
    if (axis == last) axis = -1;
  }
  return axis;
}

class HeadBuilder {
 public:
  HeadBuilder(onnx::Model& model, const HeadSpec& spec, const HeadContext& context)
      : model_(model), spec_(spec), context_(context), editor_(model) {}

  onnx::Names build(const std::string& source, bool replaceLastLayer) {
    const NodeRecord* last = replaceLastLayer ? findLastLayer(onnx::NameIndex(model_.graph).find(source)) : nullptr;
    features_ = last != nullptr ? last->inputs[0] : source;
    type_ = context_.typeOf(features_);
    if (!isFloat(type_.dtype) || type_.rank() < 2) {
      reject("a head needs float features for each example, but \"{}\" is {}. Choose them with --model-output.",
             features_, toString(type_));
    }
    const std::optional<int64_t> channels =
        findChannelAxis(onnx::NameIndex(model_.graph).find(last != nullptr ? last->outputs.at(0) : source));
    hasChannelsFirst_ = type_.rank() > 2 && channels.value_or(type_.rank() > 3 ? 1 : -1) == 1;
    if (last != nullptr) {
      context_.notice(fmt::format("The new head replaces the model's last layer, {}.", last->describe()));
      editor_.removeFrom(std::string(last->outputs.at(0)), {features_});
    }
    if (model_.graph.definedNames().contains(kHeadOutput)) {
      const std::string aside = editor_.renameAside(kHeadOutput, "original_logits");
      if (features_ == kHeadOutput) features_ = aside;
    }
    // The importer widens 16-bit floats, so the file's own dtype is read from its weights.
    const bool isNarrow = type_.dtype == DType::F32 && storedFloatType() != DType::F64;
    if (isNarrow && storedFloatType() != DType::F32) {
      type_.dtype = storedFloatType();
      features_ = editor_.addNode("/head/Cast", "Cast", {features_}, {intAttribute("to", onnx::codeOf(type_.dtype))});
    }
    if (type_.rank() > 2 && !labelsEveryPosition()) hasChannelsFirst_ || type_.rank() > 3 ? poolPixels() : poolTokens();
    return addLinearLayer();
  }

 private:
  DType storedFloatType() const {
    const Tensor* largest = nullptr;
    const auto consider = [&](const onnx::TensorRecord& tensor) {
      if (isFloat(tensor.value.dtype()) && (!largest || tensor.value.size() > largest->size())) largest = &tensor.value;
    };
    std::ranges::for_each(model_.graph.initializers, consider);
    for (const NodeRecord& node : model_.graph.nodes) {
      const onnx::AttributeRecord* value = node.type == "Constant" ? node.attribute("value") : nullptr;
      if (value != nullptr && value->tensor) consider(*value->tensor);
    }
    return largest != nullptr ? largest->dtype() : DType::F32;
  }

  bool hasMask() const {
    return std::ranges::any_of(model_.graph.requiredInputs(), [](const onnx::ValueRecord& input) {
      return input.name == kMaskInput && (!input.shape || input.shape->size() == 2);
    });
  }

  bool labelsEveryPosition() const {
    Shape positions = type_.shape;
    positions.erase(hasChannelsFirst_ ? positions.begin() + 1 : positions.end() - 1);
    const Shape& labels = context_.labelShape;
    if (elementCount(positions) == type_.shape[0]) return false;
    // Labels [N, size] belong to whole examples, even if there happen to be that many tokens.
    const bool couldBePooled = labels == Shape{type_.shape[0], spec_.size} && spec_.kind == HeadSpec::Kind::Regressor;
    return !couldBePooled && (labels == positions || std::ssize(labels) == type_.rank());
  }

  std::string sumOverTokens(const std::string& name, const std::string& x, bool keepAxis) {
    return editor_.addNodeWithAxes(name, "ReduceSum", x, {1}, 13, {intAttribute("keepdims", keepAxis ? 1 : 0)});
  }

  void poolTokens() {
    if (spec_.pool == Pooling::First) {
      const std::string zero = editor_.addInitializer("/head/first", Tensor::scalar(DType::I64, 0));
      features_ = editor_.addNode("/head/Gather", "Gather", {features_, zero}, {intAttribute("axis", 1)});
    } else if (!hasMask()) {
      features_ =
          editor_.addNodeWithAxes("/head/Mean", "ReduceMean", features_, {1}, 18, {intAttribute("keepdims", 0)});
    } else {
      std::string mask =
          editor_.addNode("/head/Mask", "Cast", {kMaskInput}, {intAttribute("to", onnx::codeOf(type_.dtype))});
      mask = editor_.addNodeWithAxes("/head/Unsqueeze", "Unsqueeze", mask, {2}, 13);
      // Too small to change a count of one or more, and keeps an empty text from dividing by zero.
      const std::string tiny =
          editor_.addInitializer("/head/tiny", Tensor::scalar(type_.dtype, type_.dtype == DType::F16 ? 1e-4 : 1e-20));
      const std::string count =
          editor_.addNode("/head/Count", "Add", {sumOverTokens("/head/Tokens", mask, true), tiny});
      const std::string shares = editor_.addNode("/head/Shares", "Div", {mask, count});
      features_ = sumOverTokens("/head/Mean", editor_.addNode("/head/Mul", "Mul", {features_, shares}), false);
    }
    type_.shape = {type_.shape[0], type_.shape[2]};
  }

  void poolPixels() {
    if (spec_.pool == Pooling::First) reject("--pool first needs features of shape [batch, tokens, features]");
    if (hasChannelsFirst_) {
      features_ = editor_.addNode("/head/Pool", "GlobalAveragePool", {features_});
      features_ = editor_.addNode("/head/Flatten", "Flatten", {features_});
    } else {
      features_ = editor_.addNodeWithAxes("/head/Mean", "ReduceMean", features_, range(1, type_.rank() - 1), 18,
                                          {intAttribute("keepdims", 0)});
    }
    type_.shape = {type_.shape[0], hasChannelsFirst_ ? type_.shape[1] : type_.shape.back()};
    hasChannelsFirst_ = false;
  }

  /// Uniform within 1/sqrt(width), as PyTorch's Linear starts.
  std::string addWeight(const std::string& name, const Shape& shape, int64_t width) {
    const RandomStream random = RandomStream(context_.seed).fork(kRandomHead).fork(shape.size());
    Tensor value({type_.dtype, shape});
    for (int64_t i = 0; i < value.size(); ++i) value.setReal(i, (2 * random.uniform(i) - 1) / std::sqrt(width));
    return editor_.addInitializer(name, value);
  }

  onnx::Names addLinearLayer() {
    const int64_t axis = hasChannelsFirst_ ? 1 : type_.rank() - 1;
    const int64_t width = type_.shape[axis];
    const Shape shape = joined({spec_.size, width}, Shape(hasChannelsFirst_ ? type_.rank() - 2 : 0, 1));
    const std::string weight = addWeight("head.weight", shape, width);
    const std::string bias = addWeight("head.bias", {spec_.size}, width);
    if (hasChannelsFirst_) {
      editor_.addNode(kHeadOutput, "Conv", {features_, weight, bias});
    } else if (type_.rank() == 2) {
      editor_.addNode(kHeadOutput, "Gemm", {features_, weight, bias}, {intAttribute("transB", 1)});
    } else {
      const std::string transposed = editor_.addNode("/head/Transpose", "Transpose", {weight});
      editor_.addNode(kHeadOutput, "Add", {editor_.addNode("/head/MatMul", "MatMul", {features_, transposed}), bias});
    }

    std::vector<onnx::Dimension> dimensions(type_.rank());
    const std::vector<onnx::ValueRecord> inputs = model_.graph.requiredInputs();
    if (!inputs.empty() && inputs[0].shape && !inputs[0].shape->empty()) dimensions[0] = inputs[0].shape->front();
    dimensions[axis] = {.size = spec_.size};
    model_.graph.outputs.insert(model_.graph.outputs.begin(), {kHeadOutput, type_.dtype, dimensions});
    return {weight, bias};
  }

  onnx::Model& model_;
  const HeadSpec& spec_;
  const HeadContext& context_;
  onnx::Editor editor_;
  std::string features_;
  TensorType type_;
  bool hasChannelsFirst_ = false;
};

}  // namespace

const NodeRecord* findLastLayer(Definition tensor) {
  while (true) {
    if (tensor.is({"Add"}) && isStored(tensor.operand(0))) {
      tensor = tensor.operand(1);
    } else if ((tensor.is({"Add"}) && isStored(tensor.operand(1))) ||
               tensor.is({"Softmax", "LogSoftmax", "Sigmoid", "Identity", "Cast", "Reshape", "Flatten", "Squeeze"})) {
      tensor = tensor.operand(0);
    } else {
      break;
    }
  }
  const Definition weight = tensor.operand(1);
  if (!isStored(weight)) return nullptr;
  const bool isPointwise = tensor.is({"Conv"}) && weight.stored != nullptr && weight.stored->value.rank() > 2 &&
                           planeSize(weight.stored->value.shape()) == 1;
  const bool isProduct =
      tensor.is({"MatMul", "MatMulNBits"}) || (tensor.is({"Gemm"}) && tensor.node->integer("transA", 0) == 0);
  return isPointwise || isProduct ? tensor.node : nullptr;
}

HeadSpec HeadSpec::parse(const std::string& head, const std::string& pool) {
  const std::string kind = head.substr(0, head.find(':'));
  const char* end = head.data() + head.size();
  int32_t size = 0;
  const bool isNumber = kind != head && std::from_chars(head.data() + kind.size() + 1, end, size).ptr == end;
  if ((kind != "classifier" && kind != "regressor") || !isNumber || size < 1) {
    reject("--head must be classifier:N or regressor:N with N at least 1, not \"{}\"", head);
  }
  return {kind == "classifier" ? Kind::Classifier : Kind::Regressor, size, Pooling(choiceIndex("pool", pool))};
}

onnx::Names addHead(onnx::Model& model, const HeadSpec& spec, const std::string& source, bool replaceLastLayer,
                    const HeadContext& context) {
  return HeadBuilder(model, spec, context).build(source, replaceLastLayer);
}

}  // namespace onnxfit
