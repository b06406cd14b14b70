#include "model_export.h"

#include <algorithm>

#include "base/error.h"
#include "ir/window.h"

namespace onnxfit::test {
namespace {

using onnx::AttributeRecord;
using onnx::intAttribute;
using onnx::intsAttribute;
using onnx::Names;
using AttributeRecords = std::vector<AttributeRecord>;

/// The primitives that are an operator without attributes.
const std::map<Op, std::string> kPlainOperators = {
    {Op::Neg, "Neg"},      {Op::Sqrt, "Sqrt"},     {Op::Tanh, "Tanh"},       {Op::Sigmoid, "Sigmoid"},
    {Op::Erf, "Erf"},      {Op::Add, "Add"},       {Op::Sub, "Sub"},         {Op::Mul, "Mul"},
    {Op::Div, "Div"},      {Op::Max, "Max"},       {Op::Less, "Less"},       {Op::LessEqual, "LessOrEqual"},
    {Op::Select, "Where"}, {Op::MatMul, "MatMul"}, {Op::Softmax, "Softmax"},
};

AttributeRecord epsilonOf(const Node& node) {
  return {.name = "epsilon", .kind = AttributeRecord::kFloat, .reals = {node.attributes.real("epsilon")}};
}

AttributeRecords geometryOf(const Node& node) {
  const auto [input, output, window, strides, dilations, padding] = SlidingWindow(node);
  Ints pads = padding;
  for (size_t i = 0; i < window.size(); ++i) {
    const int64_t span = (output[i + 2] - 1) * strides[i] + (window[i] - 1) * dilations[i] + 1;
    pads.push_back(std::max<int64_t>(span - padding[i] - input[i + 2], 0));
  }
  AttributeRecords all = {intsAttribute("kernel_shape", window), intsAttribute("strides", strides),
                          intsAttribute("dilations", dilations), intsAttribute("pads", pads)};
  if (node.attributes.has("groups")) all.push_back(intAttribute("group", node.attributes.integer("groups")));
  if (node.op == Op::SumPool) all.push_back(intAttribute("count_include_pad", 1));
  return all;
}

class Exporter {
 public:
  Exporter(const GrownModel& grown, DType floats) : grown_(grown), floats_(floats) {}

  onnx::GraphRecord run(std::optional<int64_t> fixedBatch) {
    for (const Node* node : grown_.graph->nodes()) {
      if (node->op != Op::Input) continue;
      std::vector<onnx::Dimension> shape;
      for (int64_t size : node->types[0].shape) shape.push_back({size == kBatch ? fixedBatch : size});
      graph_.inputs.push_back({node->attributes.text("name"), converted(node->types[0].dtype), shape});
    }
    examples_ = add("Shape", {graph_.inputs.at(0).name}, {intAttribute("end", 1)});
    for (const Node* node : grown_.graph->nodes()) names_.push_back(translate(*node));
    graph_.outputs = {{names_[grown_.graph->outputs[0].value.node().id], floats_}};
    return std::move(graph_);
  }

 private:
  DType converted(DType dtype) const { return isFloat(dtype) ? floats_ : dtype; }

  std::string add(const std::string& type, const Names& inputs, const AttributeRecords& attributes = {}) {
    std::string name = fmt::format("{}_{}", type, graph_.nodes.size());
    graph_.nodes.push_back({.name = name, .type = type, .inputs = inputs, .outputs = {name}, .attributes = attributes});
    return name;
  }

  std::string store(const Tensor& value, std::string name = "") {
    if (name.empty()) name = fmt::format("val_{}", graph_.initializers.size());
    graph_.initializers.push_back({name, value.converted(converted(value.dtype()))});
    return name;
  }
  std::string list(const Ints& values) { return store(Tensor::ofInts({DType::I64, {std::ssize(values)}}, values)); }
  std::string number(double value) { return store(Tensor::scalar(floats_, value)); }

  /// Sizes, of which some may be multiples of the batch.
  std::string sizes(const Ints& values) {
    std::string& name = sizes_[values];
    if (!name.empty()) return name;
    Ints factors;
    Ints rest;
    for (int64_t value : values) {
      factors.push_back(value / kBatch);
      rest.push_back(value % kBatch);
    }
    return name = rest == values ? list(values) : add("Add", {add("Mul", {examples_, list(factors)}), list(rest)});
  }

  std::string reshaped(const std::string& x, const Shape& shape) {
    return add("Reshape", {x, sizes(shape)}, {intAttribute("allowzero", 1)});
  }

  std::string slice(const Node& node, const std::string& x) {
    const Ints& starts = node.attributes.ints("start");
    const Ints& steps = node.attributes.ints("step");
    Ints ends;
    for (size_t axis = 0; axis < starts.size(); ++axis) {
      const int64_t end = starts[axis] + node.types[0].shape[axis] * steps[axis];
      ends.push_back(end < 0 ? 1 - kBatch : end);
    }
    return add("Slice", {x, list(starts), sizes(ends), list(range(0, std::ssize(starts))), list(steps)});
  }

  std::string pad(const Node& node, const std::string& x) {
    Ints pads = node.attributes.ints("start");
    for (int64_t axis = 0; axis < node.types[0].rank(); ++axis) {
      pads.push_back(node.types[0].shape[axis] - node.operands[0].dim(axis) - pads[axis]);
    }
    return add("Pad", {x, list(pads)});
  }

  /// With the scale and the bias as vectors.
  Names normOperands(const Node& node, const Names& in) {
    return {in[0], reshaped(in[1], {node.operands[1].size()}), reshaped(in[2], {node.operands[2].size()})};
  }

  std::string batchNorm(const Node& node, const Names& in) {
    Names operands = normOperands(node, in);
    for (const char* statistic : {"mean", "variance"}) {
      operands.push_back(store(Tensor({floats_, {node.operands[1].size()}}), fmt::format("{}{}", statistic, node.id)));
    }
    return add("BatchNormalization", operands, {epsilonOf(node), intAttribute("training_mode", 1)});
  }

  std::string translate(const Node& node) {
    Names in;
    for (Value operand : node.operands) in.push_back(names_[operand.node().id]);
    if (kPlainOperators.contains(node.op)) return add(kPlainOperators.at(node.op), in);
    const Attributes& attributes = node.attributes;
    const Shape& shape = node.types[0].shape;
    switch (node.op) {
      case Op::Input: return attributes.text("name");
      case Op::State: return store(grown_.weights.at(attributes.text("name")), attributes.text("name"));
      case Op::Constant: return store(attributes.tensor("value"));
      case Op::Cast:
        if (node.operands[0].dtype() == DType::I8) return add("DequantizeLinear", {in[0], number(1)});
        return add("Cast", in, {intAttribute("to", onnx::codeOf(floats_))});
      case Op::Gelu:
        return add(
            "Gelu", in,
            {{"approximate", AttributeRecord::kText, {}, {}, {attributes.integer("tanh") != 0 ? "tanh" : "none"}}});
      case Op::Reshape: return reshaped(in[0], shape);
      case Op::Transpose: return add("Transpose", in, {intsAttribute("perm", attributes.ints("order"))});
      case Op::Broadcast: return add("Expand", {in[0], sizes(shape)});
      case Op::Slice: return slice(node, in[0]);
      case Op::Pad: return pad(node, in[0]);
      case Op::Concat: return add("Concat", in, {intAttribute("axis", attributes.integer("axis"))});
      case Op::Gather: return add("Gather", in, {intAttribute("axis", attributes.integer("axis"))});
      case Op::ReduceSum: return add("ReduceSum", {in[0], list(attributes.ints("axes"))});
      case Op::ReduceMax: return add("ReduceMax", {in[0], list(attributes.ints("axes"))});
      case Op::CumSum: return add("CumSum", {in[0], list({attributes.integer("axis")})});
      case Op::Conv: return add("Conv", in, geometryOf(node));
      case Op::ConvInputGrad: return add("ConvTranspose", in, geometryOf(node));
      case Op::MaxPool: return add("MaxPool", in, geometryOf(node));
      case Op::SumPool: {
        const auto places = static_cast<double>(elementCount(attributes.ints("window")));
        return add("Mul", {add("AveragePool", in, geometryOf(node)), number(places)});
      }
      case Op::Random: return add("RandomUniformLike", {add("Expand", {number(0), sizes(shape)})});
      case Op::LayerNorm: return add("LayerNormalization", normOperands(node, in), {epsilonOf(node)});
      case Op::BatchNorm: return batchNorm(node, in);
      default: fail("{} cannot be exported", nameOf(node.op));
    }
  }

  const GrownModel& grown_;
  DType floats_;
  onnx::GraphRecord graph_;
  Names names_;  // By node id.
  std::string examples_;
  std::map<Ints, std::string> sizes_;
};

}  // namespace

onnx::Model exportModel(const GrownModel& grown, DType floats, std::optional<int64_t> fixedBatch) {
  return {.path = "the random model",
          .irVersion = 10,
          .opsets = {{"", 20}},
          .graph = Exporter(grown, floats).run(fixedBatch),
          .files = {{"", std::make_shared<MappedFile>(Bytes())}}};
}

}  // namespace onnxfit::test
