// Classification losses inside a model. Scores are [N, C, ...] and labels [N, ...].
#include "ir/composites.h"
#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

/// The labels as int64, with -1 for those to ignore: Gather and CrossEntropy both give zero there.
Value checkedLabels(const OnnxNode& node) {
  const Value scores = node.input(0);
  const Value given = node.input(1);
  if (scores.rank() < 2 || !isInteger(given.dtype()) ||
      given.shape() != joined({scores.dim(0)}, sublist(scores.shape(), 2, scores.rank()))) {
    reject("scores [N, C, ...] need integer labels [N, ...], but got {} and {}", toString(scores.type()),
           toString(given.type()));
  }
  Attributes attributes = {{"low", int64_t{0}}, {"high", scores.dim(1)}, {"noun", "label"}};
  if (node.has("ignore_index")) attributes.set("except", node.integer("ignore_index"));
  const Value labels = apply(Op::CheckIndex, {cast(given, DType::I64)}, attributes);
  if (!node.has("ignore_index")) return labels;
  return select(equal(labels, reshape(constant(node.graph(), Ints{node.integer("ignore_index")}), {})), -1.0, labels);
}

Value classesLast(const OnnxNode& node) { return moveAxis(node.input(0), 1, node.input(0).rank() - 1); }

/// Applies the class weights, and then the reduction.
Value combine(const OnnxNode& node, Value losses, Value labels) {
  Value weights = cast(lessEqual(0.0, labels), losses.dtype());
  if (node.hasInput(2)) {
    if (node.input(2).shape() != Shape{node.input(0).dim(1)}) {
      reject("{} classes need as many weights, but got {}", node.input(0).dim(1), toString(node.input(2).shape()));
    }
    weights = gather(node.input(2), labels, 0);
    losses = losses * weights;
  }
  const std::string reduction = node.text("reduction", "mean");
  if (reduction == "none") return losses;
  if (reduction == "sum") return total(losses);
  if (reduction == "mean") return total(losses) / total(weights);
  reject("the reduction \"{}\" is not none, sum or mean", reduction);
}

Value negativeLogLikelihood(const OnnxNode& node) {
  const Value labels = checkedLabels(node);
  const Value scores = classesLast(node);
  const Value rows = reshape(iota(node.graph(), {labels.size()}, 0), labels.shape());
  const Value positions = select(less(labels, 0.0), labels, rows * static_cast<double>(scores.dim(-1)) + labels);
  return combine(node, -gather(reshape(scores, {scores.size()}), positions, 0), labels);
}

Values softmaxCrossEntropy(const OnnxNode& node) {
  const Value labels = checkedLabels(node);
  return {combine(node, crossEntropy(classesLast(node), labels), labels), logSoftmax(node.input(0), 1)};
}

}  // namespace

Operators lossOperators() {
  return {
      {"NegativeLogLikelihoodLoss", negativeLogLikelihood, "d-"},
      {"SoftmaxCrossEntropyLoss", softmaxCrossEntropy, "d-"},
  };
}

}  // namespace onnxfit::onnx
