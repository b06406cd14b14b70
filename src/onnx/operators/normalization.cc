#include <algorithm>

#include "ir/composites.h"
#include "onnx/expect.h"
#include "onnx/operators/families.h"
#include "onnx/operators/formulas.h"
#include "onnx/unrolling.h"

namespace onnxfit::onnx {
namespace {

/// "stash_type" asks for statistics in float32, which is the least that anything is computed in.
double epsilonOf(const OnnxNode& node) {
  node.ignore({"stash_type"});
  return node.real("epsilon", 1e-5F);
}

Values layerNormalization(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value scale = node.input(1);
  const Value bias = node.inputOr(2, 0);
  const int64_t axis = node.axis(-1);
  const double epsilon = epsilonOf(node);
  const Ints axes = range(axis, x.rank());
  const Value centre = mean(x, axes);
  const Value inverseDeviation = 1.0 / sqrt(mean(square(x - centre), axes) + epsilon);
  const bool perRow = std::max(scale.rank(), bias.rank()) <= std::ssize(axes);
  const Value y = perRow ? layerNorm(x, scale, bias, axis, epsilon) : (x - centre) * inverseDeviation * scale + bias;
  return {y, centre, inverseDeviation};
}

bool usesBatchStatistics(const OnnxNode& node) {
  const ImportSettings& settings = node.settings();
  const bool asExported = node.flag("training_mode", node.opset() < 14 && node.hasOutput(1));
  if (settings.mode == Mode::Inference) return false;
  if (settings.mode == Mode::Training && settings.batchNorm != BatchNormMode::AsExported) {
    return settings.batchNorm == BatchNormMode::Updated;
  }
  return asExported;
}

Values batchNormalization(const OnnxNode& node) {
  // Without `spatial`, every element of an example is a channel of its own. A vector has one channel.
  const Shape& shape = node.input(0).shape();
  const Value x = node.flag("spatial", true) && shape.size() > 1 ? node.input(0) : flatten(node.input(0), 1);
  const auto perChannel = [&](size_t position) {
    return reshape(cast(node.input(position), x.dtype()), joined({1, x.dim(1)}, Shape(x.rank() - 2, 1)));
  };
  const double epsilon = node.real("epsilon", 1e-5F);
  const double momentum = node.real("momentum", 0.9F);
  if (!usesBatchStatistics(node)) {
    const Value y = (x - perChannel(3)) * (perChannel(1) / sqrt(perChannel(4) + epsilon)) + perChannel(2);
    return {reshape(y, shape), node.input(3), node.input(4)};
  }

  const Node& norm = node.graph().add(Op::BatchNorm, {x, perChannel(1), perChannel(2)}, {{"epsilon", epsilon}});
  const auto count = static_cast<double>(elementCount(permuted(x.shape(), batchNormAxes(x))));
  if (node.settings().mode == Mode::Training && count > 1) {
    // The stored variance is the unbiased one, as PyTorch keeps it. ONNX's own output below is not.
    node.updateStatistic(node.input(3), norm.result(1), momentum);
    node.updateStatistic(node.input(4), norm.result(2) * (count / (count - 1)), momentum);
  }
  const auto running = [&](size_t position, Value sample) {
    const Value stored = node.input(position);
    return cast(reshape(momentum * perChannel(position) + (1 - momentum) * sample, stored.shape()), stored.dtype());
  };
  // The composite's statistics have no gradient, so the outputs get their own, which cost nothing unless they are read.
  const Value centre = mean(x, batchNormAxes(x));
  return {reshape(norm.result(0), shape), running(3, centre), running(4, mean(square(x - centre), batchNormAxes(x)))};
}

// The second result is an output of ONNX Runtime's SimplifiedLayerNormalization only.
Values rmsNormalization(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value scale = broadcast(node.input(1), x.shape());
  const Value inverseRoot = 1.0 / sqrt(mean(square(x), range(node.axis(-1), x.rank())) + epsilonOf(node));
  return {cast(x * inverseRoot, scale.dtype()) * scale, inverseRoot};
}

/// Normalises each group of channels of each example. Scale and bias have `factors` numbers each.
Value normalizeGroups(const OnnxNode& node, Value x, int64_t groups, int64_t factors) {
  if (groups < 1 || x.dim(1) % groups != 0) reject("{} channels do not make {} equal groups", x.dim(1), groups);
  const auto split = [&](Value whole, int64_t parts) {
    return reshape(whole, {x.dim(0), parts, elementCount(x.shape(), 1, x.rank()) / std::max<int64_t>(parts, 1)});
  };
  const auto factor = [&](size_t position) {
    const Value given = node.input(position);
    if (given.size() != factors) reject("input {} must have {} numbers, but has {}", position, factors, given.size());
    return reshape(given, {factors, 1});
  };
  const auto number = [&](double value) { return full(node.graph(), {x.dtype(), {}}, value); };
  const Value normal = layerNorm(split(x, groups), number(1), number(0), 2, epsilonOf(node));
  return reshape(split(normal, factors) * factor(1) + factor(2), x.shape());
}

Value instanceNormalization(const OnnxNode& node) {
  return normalizeGroups(node, node.input(0), node.input(0).dim(1), node.input(0).dim(1));
}

// Until opset 21, a whole group shared one scale and one bias.
Value groupNormalization(const OnnxNode& node) {
  const int64_t groups = node.integer("num_groups");
  return normalizeGroups(node, node.input(0), groups, node.opset() < 21 ? groups : node.input(0).dim(1));
}

// ONNX Runtime's form for diffusion models, on images. It may add a skip and a bias before, and apply SiLU after.
Values fusedGroupNorm(const OnnxNode& node) {
  const int64_t channelAxis = node.flag("channels_last", true) ? 3 : 1;
  Value x = moveAxis(withRank(node.input(0), 4, "X"), channelAxis, 1);
  if (node.hasInput(3)) {
    const Value skip = node.input(3);
    x = x + stretchedTo(skip.rank() == 2 ? reshape(skip, joined(skip.shape(), {1, 1}))
                                         : moveAxis(withRank(skip, 4, "skip"), channelAxis, 1),
                        x.shape(), "skip");
  }
  if (node.hasInput(4)) x = x + reshape(withShape(node.input(4), {x.dim(1)}, "bias"), {x.dim(1), 1, 1});
  const Value y = normalizeGroups(node, x, node.integer("groups"), x.dim(1));
  return {moveAxis(node.flag("activation") ? y * sigmoid(y) : y, 1, channelAxis), moveAxis(x, 1, channelAxis)};
}

Value lpNormalization(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t p = node.integer("p", 2);
  if (p != 1 && p != 2) reject("p must be 1 or 2, but is {}", p);
  return dividedByNorm(x, (p == 1 ? manhattanNorm : euclideanNorm)(x, {node.axis(-1)}));
}

Value meanVarianceNormalization(const OnnxNode& node) {
  const Value x = node.input(0);
  Ints axes = wrapAxes(node.ints("axes", {0, 2, 3}), x.rank());
  if (axes.empty()) axes = range(0, x.rank());
  const Value centred = x - mean(x, axes);
  return centred / (normRoot(mean(square(centred), axes)) + node.real("epsilon", 1e-9F));
}

Value localResponseNormalization(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t size = node.integer("size");
  if (size < 1) reject("the size must be positive, but is {}", size);
  const int64_t channels = x.dim(1);
  const int64_t before = std::min((size - 1) / 2, channels);
  const int64_t reach = before + std::min(size / 2, channels);
  checkTurns(reach);
  const Value squares = pad(square(x), replaced(Ints(x.rank(), 0), 1, before), Ints(x.rank(), 1),
                            replaced(x.shape(), 1, channels + reach));
  Value sums = sliceAxis(squares, 1, 0, channels);
  for (int64_t start = 1; start <= reach; ++start) sums = sums + sliceAxis(squares, 1, start, channels);
  const double weight = node.real("alpha", 1e-4F) / static_cast<double>(size);
  return x * pow(node.real("bias", 1) + weight * sums, -node.real("beta", 0.75));
}

}  // namespace

Operators normalizationOperators() {
  return {
      {"BatchNormalization", batchNormalization, "dwwss"},      {"GroupNormalization", groupNormalization, "dw"},
      {"InstanceNormalization", instanceNormalization, "dw"},   {"LRN", localResponseNormalization},
      {"LayerNormalization", layerNormalization, "dw"},         {"LpNormalization", lpNormalization},
      {"MeanVarianceNormalization", meanVarianceNormalization}, {"RMSNormalization", rmsNormalization, "dw"},
      {"SimplifiedLayerNormalization", rmsNormalization, "dw"}, {"com.microsoft.GroupNorm", fusedGroupNorm, "dw"},
      {"com.microsoft.SkipGroupNorm", fusedGroupNorm, "dwwdw"},
  };
}

}  // namespace onnxfit::onnx
