#include "model/head.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "base/measures.h"
#include "base/random.h"
#include "onnx/editor.h"
#include "options/table.h"

namespace onnxfit {
namespace {

using onnx::Definition;
using onnx::intAttribute;
using onnx::NodeRecord;

class HeadBuilder {
 public:
  HeadBuilder(onnx::Model& model, const SavedHead& head, uint64_t seed)
      : model_(model),
        head_(head),
        site_(head.site.value()),
        spec_(HeadSpec::parse(head.head, head.pool)),
        seed_(seed),
        editor_(model),
        features_(site_.features),
        type_(head.features),
        hasChannelsFirst_(site_.hasChannelsFirst) {}

  onnx::Names build() {
    const auto source = std::ranges::find(model_.graph.outputs, head_.source, &onnx::ValueRecord::name);
    if (source != model_.graph.outputs.end() && source->dtype && isFloat(*source->dtype)) outputType_ = source->dtype;
    if (!site_.replaced.empty()) makeWay();
    for (const std::string& name : outputNames()) {
      if (!model_.graph.definedNames().contains(name)) continue;
      const std::string aside = editor_.renameAside(name, "original_" + name);
      if (features_ == name) features_ = aside;
    }
    // The importer widens 16-bit floats, so the file's own dtype is read from its weights.
    const bool isNarrow = type_.dtype == DType::F32 && storedFloatType() != DType::F64;
    if (isNarrow && storedFloatType() != DType::F32) {
      type_.dtype = storedFloatType();
      features_ = cast("/head/Cast", features_, type_.dtype);
    }
    if (site_.exampleAxis != 0) features_ = examplesFirst(features_, type_.rank());
    if (!keepsPositions(head_)) {
      oldLayer_ = oldResize_ = std::nullopt;
      if (type_.rank() > 2) hasChannelsFirst_ || type_.rank() > 3 ? poolPixels() : poolTokens();
    }
    return addLinearLayer();
  }

 private:
  bool findsSpans() const { return spec_.kind == HeadSpec::Kind::Span; }
  onnx::Names outputNames() const {
    return findsSpans() ? onnx::Names(kSpanOutputs.begin(), kSpanOutputs.end()) : onnx::Names{kHeadOutput};
  }

  NodeRecord producerOf(const std::string& name) const {
    const NodeRecord* node = model_.graph.producerOf(name);
    if (node == nullptr || node->inputs.size() < 2)
      reject("{}: there is no layer \"{}\" for the head to replace", model_.path, name);
    return *node;
  }

  /// Removes the old last layer, and keeps what a head for each position needs of its geometry.
  void makeWay() {
    const NodeRecord layer = producerOf(site_.replaced);
    const onnx::TensorRecord* weight = withoutRounding(onnx::NameIndex(model_.graph).find(layer.inputs[1])).stored;
    if (hasChannelsFirst_ && weight != nullptr && weight->value.rank() == type_.rank()) {
      kernel_ = sublist(weight->value.shape(), 2, type_.rank());
      if (elementCount(kernel_) > 1 || layer.type == "ConvTranspose") oldLayer_ = layer;
    }
    // The sizes to resize to may be worked out from the old layer, which then stays.
    if (!site_.resized.empty() && hasChannelsFirst_ && keepsPositions(head_))
      return void(oldResize_ = producerOf(site_.resized));
    editor_.removeFrom(site_.replaced, {features_});
  }

  std::string cast(const std::string& name, const std::string& x, DType dtype) {
    return editor_.addNode(name, "Cast", {x}, {intAttribute("to", onnx::codeOf(dtype))});
  }

  std::string examplesFirst(const std::string& x, int64_t rank) {
    Ints order = range(0, rank);
    if (site_.exampleAxis < 0 || site_.exampleAxis >= rank)
      reject("the head's features have no axis {}", site_.exampleAxis);
    std::rotate(order.begin(), order.begin() + site_.exampleAxis, order.begin() + site_.exampleAxis + 1);
    return editor_.addNode("/head/ExamplesFirst", "Transpose", {x}, {onnx::intsAttribute("perm", order)});
  }

  std::string integer(const std::string& name, double value) {
    return editor_.addInitializer(name, Tensor::scalar(DType::I64, value));
  }

  /// 1 at the tokens that are pooled, in the features' dtype.
  std::string pooledTokens() {
    std::string mask = site_.maskMarksPadding
                           ? editor_.addNode("/head/Not", "Not", {cast("/head/IsPadding", site_.mask, DType::Bool)})
                           : site_.mask;
    if (spec_.pool == Pooling::Last) {
      const std::string ones = cast("/head/Ones", mask, DType::I64);
      const std::string one = integer("/head/one", 1);
      const std::string left = editor_.addNode("/head/TokensLeft", "CumSum", {ones, one}, {intAttribute("reverse", 1)});
      mask = editor_.addNode("/head/IsLast", "Equal", {editor_.addNode("/head/Real", "Mul", {left, ones}), one});
    }
    return cast("/head/Mask", mask, type_.dtype);
  }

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

  std::string sumOverTokens(const std::string& name, const std::string& x, bool keepAxis) {
    return editor_.addNodeWithAxes(name, "ReduceSum", x, {1}, 13, {intAttribute("keepdims", keepAxis ? 1 : 0)});
  }

  void poolTokens() {
    constexpr int64_t kOpsetOfCumSum = 11;
    if (spec_.pool == Pooling::Last && model_.opset() < kOpsetOfCumSum)
      reject("{}: --pool last needs opset {} or later. Use --pool mean.", model_.path, kOpsetOfCumSum);
    if (spec_.pool == Pooling::First || (spec_.pool == Pooling::Last && site_.mask.empty())) {
      const std::string place = spec_.pool == Pooling::First ? integer("/head/first", 0) : integer("/head/last", -1);
      features_ = editor_.addNode("/head/Gather", "Gather", {features_, place}, {intAttribute("axis", 1)});
    } else if (site_.mask.empty()) {
      features_ =
          editor_.addNodeWithAxes("/head/Mean", "ReduceMean", features_, {1}, 18, {intAttribute("keepdims", 0)});
    } else {
      const std::string mask = editor_.addNodeWithAxes("/head/Unsqueeze", "Unsqueeze", pooledTokens(), {2}, 13);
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
    requireMeanOfPixels(spec_.pool);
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
    const RandomStream random = RandomStream(seed_).fork(kRandomHead).fork(shape.size());
    Tensor value({type_.dtype, shape});
    for (int64_t i = 0; i < value.size(); ++i) value.setReal(i, (2 * random.uniform(i) - 1) / std::sqrt(width));
    return editor_.addInitializer(name, value);
  }

  /// The old Resize, on tensors with the new number of channels.
  std::string resize(const std::string& name, const std::string& x) {
    constexpr size_t kSizes = 3;
    onnx::Names inputs = oldResize_.value().inputs;
    inputs[0] = x;
    if (inputs.size() > kSizes && !inputs[kSizes].empty() && oldResize_.value().attribute("axes") == nullptr) {
      const auto entries = [&](const std::string& list, const Ints& which) {
        return editor_.addNode(
            "/head/Gather", "Gather",
            {list, editor_.addInitializer("/head/axes", Tensor::ofInts({DType::I64, {std::ssize(which)}}, which))});
      };
      const onnx::Names parts = {entries(editor_.addNode("/head/Shape", "Shape", {x}), {0, 1}),
                                 entries(inputs[kSizes], range(2, type_.rank()))};
      inputs[kSizes] = editor_.addNode("/head/Sizes", "Concat", parts, {intAttribute("axis", 0)});
    }
    return editor_.addNode(name, oldResize_.value().type, inputs, oldResize_.value().attributes);
  }

  onnx::Names addLinearLayer() {
    const int64_t axis = hasChannelsFirst_ ? 1 : type_.rank() - 1;
    const int64_t width = type_.shape[axis];
    const bool isTransposed = oldLayer_ && oldLayer_->type == "ConvTranspose";
    const Shape kernel = oldLayer_ ? kernel_ : Shape(hasChannelsFirst_ ? type_.rank() - 2 : 0, 1);
    const std::string weight =
        addWeight("head.weight", joined(isTransposed ? Shape{width, spec_.size} : Shape{spec_.size, width}, kernel),
                  width * elementCount(kernel));
    const std::string bias = addWeight("head.bias", {spec_.size}, width * elementCount(kernel));
    const bool isCast = outputType_.value_or(type_.dtype) != type_.dtype;
    const std::string last = findsSpans() ? "/head/Ends" : kHeadOutput;
    std::string result = isCast || oldResize_ ? "/head/Layer" : last;
    if (hasChannelsFirst_) {
      std::vector<onnx::AttributeRecord> geometry =
          oldLayer_ ? oldLayer_->attributes : std::vector<onnx::AttributeRecord>();
      std::erase_if(geometry, [](const onnx::AttributeRecord& attribute) { return attribute.name == "group"; });
      result = editor_.addNode(result, isTransposed ? "ConvTranspose" : "Conv", {features_, weight, bias}, geometry);
    } else if (type_.rank() == 2) {
      result = editor_.addNode(result, "Gemm", {features_, weight, bias}, {intAttribute("transB", 1)});
    } else {
      const std::string transposed = editor_.addNode("/head/Transpose", "Transpose", {weight});
      result =
          editor_.addNode(result, "Add", {editor_.addNode("/head/MatMul", "MatMul", {features_, transposed}), bias});
    }
    if (oldResize_) result = resize(isCast ? "/head/Resize" : last, result);
    if (isCast) result = cast(last, result, outputType_.value());

    std::vector<onnx::Dimension> dimensions(type_.rank());
    const std::vector<onnx::ValueRecord> inputs = model_.graph.requiredInputs();
    if (!inputs.empty() && inputs[0].shape && std::ssize(*inputs[0].shape) > site_.exampleAxis)
      dimensions[0] = (*inputs[0].shape)[site_.exampleAxis];
    dimensions[axis] = {.size = spec_.size};
    if (findsSpans()) dimensions.pop_back();
    auto place = model_.graph.outputs.begin();
    for (double end = 0; const std::string& name : outputNames()) {
      if (findsSpans())
        editor_.addNode(name, "Gather", {result, integer("/head/end", end++)}, {intAttribute("axis", 2)});
      place = model_.graph.outputs.insert(place, {name, outputType_.value_or(type_.dtype), dimensions}) + 1;
    }
    return {weight, bias};
  }

  onnx::Model& model_;
  const SavedHead& head_;
  const HeadSite& site_;
  HeadSpec spec_;
  uint64_t seed_;
  onnx::Editor editor_;
  std::string features_;
  TensorType type_;
  bool hasChannelsFirst_;
  std::optional<DType> outputType_;
  std::optional<NodeRecord> oldLayer_;  // If it is more than a linear map of each position.
  Shape kernel_;
  std::optional<NodeRecord> oldResize_;
};

}  // namespace

Definition withoutRounding(Definition tensor) {
  while (tensor.is({"QuantizeLinear", "DequantizeLinear"})) tensor = tensor.operand(0);
  return tensor;
}

bool isStored(Definition tensor) {
  while (tensor.is({"Identity", "Transpose", "Cast", "QuantizeLinear", "DequantizeLinear"})) tensor = tensor.operand(0);
  return tensor.stored != nullptr;
}

const NodeRecord* findLastLayer(Definition tensor) {
  while (true) {
    if (tensor.is({"Add"}) && isStored(tensor.operand(0))) {
      tensor = tensor.operand(1);
    } else if ((tensor.is({"Add"}) && isStored(tensor.operand(1))) ||
               tensor.is({"Softmax", "LogSoftmax", "Sigmoid", "Scaler", "Identity", "Cast", "Reshape", "Flatten",
                          "Squeeze", "QuantizeLinear", "DequantizeLinear"})) {
      tensor = tensor.operand(0);
    } else {
      break;
    }
  }
  const Definition weight = withoutRounding(tensor.operand(1));
  if (!isStored(weight)) return nullptr;
  const bool isPointwise = tensor.is({"Conv"}) && weight.stored != nullptr && weight.stored->value.rank() > 2 &&
                           planeSize(weight.stored->value.shape()) == 1;
  const bool isProduct = tensor.is({"MatMul", "MatMulNBits", "MatMulBnb4"}) ||
                         (tensor.is({"Gemm"}) && tensor.node->integer("transA", 0) == 0);
  return isPointwise || isProduct ? tensor.node : nullptr;
}

void requireMeanOfPixels(Pooling pooling) {
  if (pooling == Pooling::Mean) return;
  reject("--pool {} needs features of shape [batch, tokens, features]", pooling == Pooling::First ? "first" : "last");
}

HeadSpec HeadSpec::parse(const std::string& head, const std::string& pool) {
  if (head == "span") return {Kind::Span, 2, Pooling::Mean};
  const std::string kind = head.substr(0, head.find(':'));
  const char* end = head.data() + head.size();
  int32_t size = 0;
  const bool isNumber = kind != head && std::from_chars(head.data() + kind.size() + 1, end, size).ptr == end;
  if ((kind != "classifier" && kind != "regressor") || !isNumber || size < 1) {
    reject("--head must be classifier:N or regressor:N with N at least 1, or span, not \"{}\"", head);
  }
  return {kind == "classifier" ? Kind::Classifier : Kind::Regressor, size, Pooling(choiceIndex("pool", pool))};
}

bool keepsPositions(const SavedHead& head) {
  const HeadSpec spec = HeadSpec::parse(head.head, head.pool);
  if (spec.kind == HeadSpec::Kind::Span) {
    if (head.features.rank() == 3 && !head.site.value().hasChannelsFirst) return true;
    reject("--head span needs features of shape [batch, tokens, features]. Choose them with --model-output.");
  }
  const Shape& labels = head.labelShape;
  Shape positions = head.features.shape;
  positions.erase(head.site.value().hasChannelsFirst ? positions.begin() + 1 : positions.end() - 1);
  if (elementCount(positions) == positions[0]) return false;
  // Labels [N, size] belong to whole examples, even if there happen to be that many tokens.
  if (labels == Shape{positions[0], spec.size} && spec.kind == HeadSpec::Kind::Regressor) return false;
  // The last layer may give an image another size than its features have.
  return labels == positions || labels.size() > positions.size() ||
         (labels.size() == positions.size() && labels.size() > 2);
}

onnx::Names addHead(onnx::Model& model, const SavedHead& head, uint64_t seed) {
  return HeadBuilder(model, head, seed).build();
}

}  // namespace onnxfit
