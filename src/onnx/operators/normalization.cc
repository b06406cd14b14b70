#include "ir/composites.h"
#include "onnx/operators/families.h"

namespace onnxfit::onnx {
namespace {

Values layerNormalization(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value scale = node.input(1);
  const Value bias = node.inputOr(2, 0);
  const int64_t axis = node.axis(-1);
  const double epsilon = node.real("epsilon", 1e-5F);
  const Ints axes = range(axis, x.rank());
  const Value centre = mean(x, axes);
  const Value inverseDeviation = 1.0 / sqrt(mean(square(x - centre), axes) + epsilon);
  const bool perRow = std::max(scale.rank(), bias.rank()) <= std::ssize(axes);
  const Value y = perRow ? layerNorm(x, scale, bias, axis, epsilon) : (x - centre) * inverseDeviation * scale + bias;
  return {y, centre, inverseDeviation};
}

bool usesBatchStatistics(const OnnxNode& node) {
  const ImportSettings& settings = node.settings();
  if (settings.mode == Mode::Inference) return false;
  if (settings.mode == Mode::Training && settings.batchNorm != BatchNormMode::AsExported) {
    return settings.batchNorm == BatchNormMode::Updated;
  }
  return node.opset() >= 14 ? node.flag("training_mode") : node.hasOutput(1);
}

Values batchNormalization(const OnnxNode& node) {
  if (!node.flag("spatial", true)) reject("spatial=0 is not supported");
  const Value x = node.input(0);
  const auto perChannel = [&](size_t position) {
    return reshape(cast(node.input(position), x.dtype()), joined({1, x.dim(1)}, Shape(x.rank() - 2, 1)));
  };
  const double epsilon = node.real("epsilon", 1e-5F);
  if (!usesBatchStatistics(node)) {
    const Value y = (x - perChannel(3)) * (perChannel(1) / sqrt(perChannel(4) + epsilon)) + perChannel(2);
    return {y, node.input(3), node.input(4)};
  }

  const Node& norm = node.graph().add(Op::BatchNorm, {x, perChannel(1), perChannel(2)}, {{"epsilon", epsilon}});
  const double momentum = node.real("momentum", 0.9F);
  const auto count = static_cast<double>(elementCount(permuted(x.shape(), batchNormAxes(x))));
  if (node.settings().mode == Mode::Training && count > 1) {
    // The stored variance is the unbiased one, as PyTorch keeps it. ONNX's own output below is not.
    node.updateStatistic(node.input(3), norm.result(1), momentum);
    node.updateStatistic(node.input(4), norm.result(2) * (count / (count - 1)), momentum);
  }
  const auto running = [&](size_t position, Value sample) {
    return reshape(momentum * perChannel(position) + (1 - momentum) * sample, {x.dim(1)});
  };
  return {norm.result(0), running(3, norm.result(1)), running(4, norm.result(2))};
}

}  // namespace

Operators normalizationOperators() {
  return {
      {"BatchNormalization", batchNormalization, "dwwss"},
      {"LayerNormalization", layerNormalization, "dw"},
  };
}

}  // namespace onnxfit::onnx
