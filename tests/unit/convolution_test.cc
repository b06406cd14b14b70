#include <gtest/gtest.h>

#include "backends/cpu/kernels.h"
#include "reference/oracle.h"
#include "support.h"

namespace onnxfit::test {
namespace {

struct Convolution {
  Shape x;
  Shape weights;
  Ints strides;
  Ints dilations;
  Ints padding;
  int64_t groups = 1;

  Shape y() const {
    Shape shape = {x[0], weights[0]};
    for (size_t i = 0; i < strides.size(); ++i) {
      shape.push_back((x[i + 2] + 2 * padding[i] - (weights[i + 2] - 1) * dilations[i] - 1) / strides[i] + 1);
    }
    return shape;
  }
};

/// All three directions go to `family`, and match the oracle.
void expectKernelsMatchOracle(const Convolution& convolution, const cpu::KernelFamily& family, int threads) {
  const Attributes attributes = {{"strides", convolution.strides},
                                 {"dilations", convolution.dilations},
                                 {"padding", convolution.padding},
                                 {"groups", convolution.groups}};
  TestGraph t;
  const Value x = t.in(convolution.x);
  const Value w = t.in(convolution.weights);
  const Value dy = t.in(convolution.y());
  t.out(apply(Op::Conv, {x, w}, attributes, {dy.type()}));
  t.out(apply(Op::ConvInputGrad, {dy, w}, attributes, {x.type()}));
  t.out(apply(Op::ConvWeightGrad, {x, dy}, attributes, {w.type()}));
  SCOPED_TRACE(toText(t.graph));
  for (const NamedValue& output : t.graph.outputs) EXPECT_TRUE(family.accepts(output.value.node()));
  const NamedTensors leaves = randomLeaves(t.graph);
  const NamedTensors expected = reference::run(t.graph, leaves);
  forEachInstructionSet([&] { expectClose(runOnCpu(t.graph, leaves, threads), expected, 1e-5); });
}

TEST(DepthwiseKernels, AnyRankWindowStrideDilationPaddingAndChannelCount) {
  Random random(0);
  for (int round = 0; round < 45; ++round) {
    const int64_t rank = round % 3 + 1;
    const int64_t channels = between(random, 2, 37);
    Convolution convolution{.x = {between(random, 1, 2), channels}, .weights = {channels, 1}, .groups = channels};
    for (int64_t axis = 0; axis < rank; ++axis) {
      const int64_t window = between(random, 1, rank == 3 ? 3 : 5);
      convolution.weights.push_back(window);
      convolution.strides.push_back(between(random, 1, 3));
      convolution.dilations.push_back(between(random, 1, 2));
      // Some windows see nothing but padding, and some inputs are seen by no window.
      convolution.padding.push_back(between(random, 0, window));
      convolution.x.push_back((window - 1) * convolution.dilations.back() +
                              between(random, 1, axis == rank - 1 ? 30 : 3));
    }
    expectKernelsMatchOracle(convolution, cpu::kDepthwiseKernels, 2);
  }
}

TEST(DepthwiseKernels, TasksMayEndInTheMiddleOfARow) {
  expectKernelsMatchOracle({{1, 19, 6000}, {19, 1, 4}, {2}, {1}, {3}, 19}, cpu::kDepthwiseKernels, 3);
  expectKernelsMatchOracle({{2, 24, 41, 43}, {24, 1, 3, 3}, {1, 1}, {1, 1}, {1, 1}, 24}, cpu::kDepthwiseKernels, 3);
}

TEST(WinogradKernels, PartialTilesAnyPaddingAndEveryWayToCutTheWork) {
  const auto check = [](const Shape& x, int64_t filters, const Ints& padding, int threads) {
    expectKernelsMatchOracle({x, {filters, x[1], 3, 3}, {1, 1}, {1, 1}, padding}, cpu::kWinogradKernels, threads);
  };
  check({16, 80, 7, 8}, 32, {1, 1}, 1);
  check({7, 32, 17, 7}, 112, {0, 3}, 3);
  check({67, 32, 5, 5}, 32, {2, 2}, 2);
}

TEST(BatchNormKernels, VarianceSurvivesALargeMeanAndAnUntypicalSample) {
  TestGraph t;
  const Shape shape = {4, 20, 32, 9};
  const Value isFirstRows = cast(less(iota(t.graph, {1, 1, 32, 1}, 2), 2.0), DType::F32);
  const Value x = floor(t.in(shape)*8.0) + 1e5 + 100.0 * isFirstRows;
  const Value ones = full(t.graph, {DType::F32, {1, 20, 1, 1}}, 1);
  t.out(t.graph.add(Op::BatchNorm, {x, ones, ones}, {{"epsilon", 1e-5}}).result(2));
  const Value exact = cast(x, DType::F64);
  t.out(cast(mean(square(exact - mean(exact, {0, 2, 3})), {0, 2, 3}), DType::F32));
  forEachInstructionSet([&] {
    const NamedTensors results = runOnCpu(t.graph, randomLeaves(t.graph));
    expectClose({{"variance", results.at("y0")}}, {{"variance", results.at("y1")}}, 1e-5);
  });
}

}  // namespace
}  // namespace onnxfit::test
