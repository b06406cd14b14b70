#include "onnx/linear_model.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "onnx/editor.h"
#include "onnx/lowering.h"
#include "onnx/validation.h"

namespace onnxfit::onnx {
namespace {

using Transform = LinearModel::Transform;

bool isClassifier(const NodeRecord& node) { return node.qualifiedType() == "ai.onnx.ml.LinearClassifier"; }
bool isRegressor(const NodeRecord& node) { return node.qualifiedType() == "ai.onnx.ml.LinearRegressor"; }

AttributeRecord attributeOrEmpty(const NodeRecord& node, std::string_view name) {
  return node.attribute(name) != nullptr ? *node.attribute(name) : AttributeRecord();
}

void requireUnderstood(const NodeRecord& node) {
  // "multi_class" tells how the model was fitted. What it computes is in "post_transform".
  constexpr auto kNames = std::to_array<std::string_view>({"classlabels_ints", "classlabels_strings", "coefficients",
                                                           "intercepts", "multi_class", "post_transform", "targets"});
  for (const AttributeRecord& attribute : node.attributes) {
    if (isAnnotation(attribute.name) || std::ranges::count(kNames, attribute.name) > 0) continue;
    reject("attribute \"{}\" is not supported, and may change the result. Export the model without it.",
           attribute.name);
  }
  if (node.inputs.size() != 1 || node.outputs.size() != (isClassifier(node) ? 2 : 1)) {
    reject("it has the wrong number of inputs or outputs. Check the file with onnx.checker.");
  }
}

Transform transformOf(const NodeRecord& node) {
  const Names texts = attributeOrEmpty(node, "post_transform").texts;
  if (texts.empty() || texts[0] == "NONE") return Transform::None;
  if (texts[0] == "LOGISTIC") return Transform::Logistic;
  if (texts[0] == "SOFTMAX") return Transform::Softmax;
  reject("post_transform \"{}\" is not supported. Export the model with raw scores.", texts[0]);
}

/// Whether the first half of the numbers is the second half, negated.
bool isMirrored(const std::vector<double>& numbers) {
  const auto middle = numbers.begin() + std::ssize(numbers) / 2;
  return std::equal(numbers.begin(), middle, middle, [](double a, double b) { return a == -b; });
}

/// Adds the standard nodes for one linear model.
class LinearNodes {
 public:
  LinearNodes(Editor& editor, GraphRecord& graph, const NodeRecord& node, const LinearModel& linear)
      : editor_(editor), graph_(graph), node_(node), linear_(linear) {}

  void add() {
    const std::string x = step("Cast", node_.inputs, {intAttribute("to", codeOf(DType::F32))});
    const Tensor matrix = Tensor::ofInts({DType::I64, {2}}, {-1, linear_.coefficients.shape()[1]});
    const std::string z = step("Gemm",
                               {step("Reshape", {x, stored("input_shape", matrix)}),
                                stored("coefficients", linear_.coefficients), stored("intercepts", linear_.intercepts)},
                               {intAttribute("transB", 1)});
    const std::string scores = linear_.isBinary ? sideBySide(step("Neg", {z}), z) : z;
    deliver(transformed(z, scores), node_.outputs.back());
    if (isClassifier(node_)) deliver(labels(scores), node_.outputs[0]);
  }

 private:
  std::string nameFor(const std::string& part) const {
    return (node_.name.empty() ? node_.type : node_.name) + "." + part;
  }
  std::string stored(const std::string& part, const Tensor& value) {
    return editor_.addInitializer(nameFor(part), value);
  }

  std::string step(const std::string& type, Names inputs, std::vector<AttributeRecord> attributes = {}) {
    return editor_.addNode(nameFor(type), type, std::move(inputs), std::move(attributes));
  }

  std::string sideBySide(const std::string& left, const std::string& right) {
    return step("Concat", {left, right}, {intAttribute("axis", 1)});
  }

  void deliver(const std::string& result, const std::string& output) {
    if (output.empty()) return;
    step("Identity", {result});
    graph_.nodes.back().outputs = {output};
  }

  std::string transformed(const std::string& z, const std::string& scores) {
    if (linear_.transform == Transform::None) return scores;
    if (linear_.transform == Transform::Softmax) return step("Softmax", {scores}, {intAttribute("axis", 1)});
    const std::string p = step("Sigmoid", {z});
    return linear_.isBinary ? sideBySide(step("Sub", {stored("one", Tensor::scalar(DType::F32, 1)), p}), p) : p;
  }

  std::string labels(const std::string& scores) {
    const std::string best = step("ArgMax", {scores}, {intAttribute("axis", 1), intAttribute("keepdims", 0)});
    if (const Ints& classes = linear_.integerLabels; !classes.empty()) {
      return step("Gather", {stored("classes", Tensor::ofInts({DType::I64, {std::ssize(classes)}}, classes)), best});
    }
    std::string strings =
        step("CategoryMapper", {best},
             {intsAttribute("cats_int64s", range(0, std::ssize(linear_.stringLabels))),
              {.name = "cats_strings", .kind = AttributeRecord::kTexts, .texts = linear_.stringLabels}});
    graph_.nodes.back().domain = node_.domain;
    return strings;
  }

  Editor& editor_;
  GraphRecord& graph_;
  const NodeRecord& node_;
  const LinearModel& linear_;
};

/// A faulty node stays, for the importer to refuse if an output needs it.
std::optional<LinearModel> tryLinearModel(const NodeRecord& node) {
  if (!isClassifier(node) && !isRegressor(node)) return std::nullopt;
  try {
    return LinearModel(node);
  } catch (const UserError&) {
    return std::nullopt;
  }
}

}  // namespace

LinearModel::LinearModel(const NodeRecord& node)
    : transform(transformOf(node)),
      integerLabels(attributeOrEmpty(node, "classlabels_ints").ints),
      stringLabels(attributeOrEmpty(node, "classlabels_strings").texts) {
  requireUnderstood(node);
  std::vector<double> weights = attributeOrEmpty(node, "coefficients").reals;
  std::vector<double> biases = attributeOrEmpty(node, "intercepts").reals;
  int64_t rows = node.integer("targets", 1);
  if (isClassifier(node)) {
    if (integerLabels.empty() == stringLabels.empty()) reject("it needs classlabels_ints or classlabels_strings");
    rows = std::ssize(integerLabels) + std::ssize(stringLabels);
    // Runtimes agree on what one row means for two classes only under LOGISTIC.
    isBinary = rows == 2 && biases.size() == 1 && transform == Transform::Logistic;
    if (isBinary) rows = 1;
  } else if (rows == 1) {
    transform = Transform::None;  // As in ONNX Runtime.
  }
  if (rows < 1 || weights.empty() || std::ssize(weights) % rows != 0 ||
      (!biases.empty() && std::ssize(biases) != rows)) {
    reject("{} coefficients and {} intercepts do not make {} scores. Export the model again.", weights.size(),
           biases.size(), rows);
  }
  biases.resize(rows);
  const int64_t features = std::ssize(weights) / rows;
  if (isClassifier(node) && rows == 2 && isMirrored(weights) && isMirrored(biases)) {
    isBinary = true;
    weights.erase(weights.begin(), weights.begin() + features);
    biases.erase(biases.begin());
  }
  coefficients = Tensor::ofReals({DType::F32, {std::ssize(biases), features}}, weights);
  intercepts = Tensor::ofReals({DType::F32, {std::ssize(biases)}}, biases);
}

void expandLinearModels(Model& model) {
  constexpr int64_t kOpsetWithBroadcasting = 7;
  std::vector<NodeRecord>& nodes = model.graph.nodes;
  std::vector<NodeRecord> linear;
  std::ranges::copy_if(nodes, back_inserter(linear),
                       [](const NodeRecord& node) { return tryLinearModel(node).has_value(); });
  if (linear.empty()) return;
  if (model.opset() < kOpsetWithBroadcasting) {
    // A file of nothing but ai.onnx.ml nodes may import no standard opset, or the very first.
    const auto isBoundToOpset = [](const NodeRecord& node) { return node.domain.empty() && node.type != "Identity"; };
    if (std::ranges::any_of(nodes, isBoundToOpset)) return;
    model.opsets[""] = kOpsetWithBroadcasting;
    model.areOpsetsEdited = true;
  }
  Editor editor(model);
  std::erase_if(nodes, [](const NodeRecord& node) { return tryLinearModel(node).has_value(); });
  for (const NodeRecord& node : linear) LinearNodes(editor, model.graph, node, LinearModel(node)).add();
  sortNodes(model.graph);
}

}  // namespace onnxfit::onnx
