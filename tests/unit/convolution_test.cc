#include <gtest/gtest.h>

#include <algorithm>

#include "backends/cpu/backend.h"
#include "backends/cpu/kernels.h"
#include "ir/rewrite.h"
#include "phases.h"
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

  Attributes attributes() const {
    return {{"strides", strides}, {"dilations", dilations}, {"padding", padding}, {"groups", groups}};
  }

  Shape y() const {
    Shape shape = {x[0], weights[0]};
    for (size_t i = 0; i < strides.size(); ++i) {
      shape.push_back((x[i + 2] + 2 * padding[i] - (weights[i + 2] - 1) * dilations[i] - 1) / strides[i] + 1);
    }
    return shape;
  }
};

/// All three directions match the oracle. Returns how many of them go to `family`.
int checkAgainstOracle(const Convolution& convolution, const cpu::KernelFamily& family, int threads) {
  const Attributes attributes = convolution.attributes();
  TestGraph t;
  const Value x = t.in(convolution.x);
  const Value w = t.in(convolution.weights);
  const Value dy = t.in(convolution.y());
  t.out(apply(Op::Conv, {x, w}, attributes, {dy.type()}));
  t.out(apply(Op::ConvInputGrad, {dy, w}, attributes, {x.type()}));
  t.out(apply(Op::ConvWeightGrad, {x, dy}, attributes, {w.type()}));
  SCOPED_TRACE(toText(t.graph));
  const NamedTensors leaves = randomLeaves(t.graph);
  const NamedTensors expected = reference::run(t.graph, leaves);
  forEachInstructionSet([&] { expectClose(runOnCpu(t.graph, leaves, threads), expected, 1e-5); });
  return static_cast<int>(
      std::ranges::count(t.graph.nodes(), &family, [](const Node* node) { return cpu::familyOf(*node); }));
}

void expectKernelsMatchOracle(const Convolution& convolution, const cpu::KernelFamily& family, int threads) {
  EXPECT_EQ(checkAgainstOracle(convolution, family, threads), 3) << toString(convolution.x);
}

/// Adds spatial axes. Some windows see nothing but padding, and some inputs are seen by no window.
void addAxes(Convolution& convolution, Random& random, int64_t rank, int64_t widestWindow, int64_t longestRow) {
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t window = between(random, 1, widestWindow);
    convolution.weights.push_back(window);
    convolution.strides.push_back(between(random, 1, 3));
    convolution.dilations.push_back(between(random, 1, 2));
    convolution.padding.push_back(between(random, 0, window));
    convolution.x.push_back((window - 1) * convolution.dilations.back() +
                            between(random, 1, axis == rank - 1 ? longestRow : 3));
  }
}

TEST(DepthwiseKernels, AnyRankWindowStrideDilationPaddingAndChannelCount) {
  Random random(0);
  for (int round = 0; round < 45; ++round) {
    const int64_t rank = round % 3 + 1;
    const int64_t channels = between(random, 8, 37);
    Convolution convolution{.x = {between(random, 1, 2), channels}, .weights = {channels, 1}, .groups = channels};
    addAxes(convolution, random, rank, rank == 3 ? 3 : 5, 30);
    expectKernelsMatchOracle(convolution, cpu::kDepthwiseKernels, 2);
  }
}

TEST(Convolutions, AnyRankWindowStrideDilationPaddingAndGroups) {
  Random random(0);
  for (int round = 0; round < 60; ++round) {
    const int64_t rank = round % 3 + 1;
    const int64_t groups = Ints{1, 1, 2, 3}[round % 4];
    Convolution convolution{.x = {between(random, 1, 2), groups * between(random, 17, 20)}, .groups = groups};
    convolution.weights = {groups * between(random, 17, 26), convolution.x[1] / groups};
    addAxes(convolution, random, rank, 7 - 2 * rank + 1, rank == 3 ? 8 : 30);
    expectKernelsMatchOracle(convolution, cpu::kConvolutionKernels, 1 + round % 3);
  }
}

TEST(DirectKernels, AnyRankWindowStrideDilationPaddingAndGroups) {
  Random random(0);
  constexpr int kRounds = 120;
  int direct = 0;
  for (int round = 0; round < kRounds; ++round) {
    const int64_t rank = round % 3 + 1;
    const int64_t groups = Ints{1, 1, 2, 7}[round % 4];
    const int64_t sources = between(random, 1, 4);
    Convolution convolution{.x = {between(random, 1, 3), groups * sources},
                            .weights = {groups * between(random, 1, groups == 1 ? 9 : 3), sources},
                            .groups = groups};
    addAxes(convolution, random, rank, 7 - 2 * rank + 1, 40);
    direct += checkAgainstOracle(convolution, cpu::kDirectKernels, 1 + round % 3);
  }
  // The others, which have the fewest pixels, are products.
  EXPECT_GT(direct, 2 * kRounds);
}

TEST(DirectKernels, BoxesEndInTheMiddleOfEveryAxis) {
  const auto check = [](const Convolution& convolution, int threads) {
    expectKernelsMatchOracle(convolution, cpu::kDirectKernels, threads);
  };
  check({{3, 2, 9001}, {3, 2, 5}, {2}, {3}, {4}}, 3);
  check({{5, 10, 67, 131}, {10, 2, 3, 2}, {2, 1}, {1, 2}, {1, 0}, 5}, 2);
  check({{1, 3, 21, 19, 37}, {3, 1, 3, 3, 3}, {1, 1, 1}, {1, 1, 1}, {1, 1, 1}, 3}, 3);
  check({{301, 4, 7}, {2, 4, 3}, {1}, {1}, {1}}, 1);
}

TEST(DirectKernels, ReadAndWriteChannelsLast) {
  const Convolution convolution = {{2, 24, 13, 30}, {18, 4, 3, 3}, {1, 2}, {1, 1}, {1, 1}, 6};
  TestGraph t;
  const auto in = [&](const Shape& shape) { return moveAxis(t.in(permuted(shape, {0, 2, 3, 1})), 3, 1); };
  const auto out = [&](Op op, Value a, Value b, Value like) {
    const Value result = apply(op, {a, b}, convolution.attributes(), {like.type()});
    EXPECT_EQ(cpu::familyOf(result.node()), &cpu::kDirectKernels);
    t.out(moveAxis(result, 1, 3));
  };
  const Value x = in(convolution.x);
  const Value w = in(convolution.weights);
  const Value dy = in(convolution.y());
  out(Op::Conv, x, w, dy);
  out(Op::ConvInputGrad, dy, w, x);
  out(Op::ConvWeightGrad, x, dy, w);
  forEachInstructionSet([&] { expectCpuMatchesOracle(t.graph); });
}

TEST(DirectKernels, ThinProductsInEitherOrientation) {
  TestGraph t;
  for (const Ints& sides :
       std::vector<Ints>{{4100, 1, 4}, {1025, 19, 1}, {3, 5003, 7}, {33, 1024, 2}, {1030, 300, 1}, {200, 1100, 2}}) {
    for (int flips = 0; flips < 4; ++flips) {
      const auto in = [&](int64_t rows, int64_t columns, bool isFlipped) {
        return isFlipped ? transposeMatrix(t.in({columns, rows})) : t.in({rows, columns});
      };
      t.out(apply(Op::MatMul, {in(sides[0], sides[1], flips % 2 == 1), in(sides[1], sides[2], flips > 1)}));
      EXPECT_EQ(cpu::familyOf(t.graph.outputs.back().value.node()), &cpu::kThinProductKernels);
    }
  }
  forEachInstructionSet([&] { expectCpuMatchesOracle(t.graph); });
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

/// A bias, a gate for each example, a residual and an activation all join the convolution's kernel.
void expectEpilogueMatchesOracle(const Convolution& convolution, const cpu::KernelFamily& family, int threads) {
  TestGraph t;
  const Shape shape = convolution.y();
  const Shape channel = replaced(Shape(shape.size(), 1), 1, shape[1]);
  const Value product = apply(Op::Conv, {t.in(convolution.x), t.in(convolution.weights)}, convolution.attributes(),
                              {{DType::F32, shape}});
  // One residual is channels-last and may be overwritten, and the other is row-major.
  const Value residual =
      moveAxis(cumSum(t.in(moveAxis(product, 1, product.rank() - 1).shape()), 0), product.rank() - 1, 1);
  const Value biased = product + t.in(channel);
  const Value y = (threads == 2 ? biased : biased * t.in(replaced(channel, 0, shape[0])) + t.in(shape)) + residual;
  t.out(maximum(y, 0.0));
  t.out(threads == 2 ? product : biased);
  SCOPED_TRACE(toText(t.graph));
  EXPECT_TRUE(family.accepts(product.node()));
  const Graph step = optimiseStep(withoutDeadNodes(t.graph), *makeCpuBackend(threads));
  EXPECT_EQ(countNodes(step, Op::Conv), 0);
  EXPECT_EQ(countNodes(step, Op::Fused), 1);
  const NamedTensors leaves = randomLeaves(t.graph);
  const NamedTensors expected = reference::run(t.graph, leaves);
  forEachInstructionSet([&] { expectClose(runOnCpu(t.graph, leaves, threads), expected, 2e-5); });
}

TEST(ConvolutionEpilogue, BehindDepthwiseConvolutions) {
  expectEpilogueMatchesOracle({{2, 19, 2100}, {19, 1, 4}, {2}, {1}, {3}, 19}, cpu::kDepthwiseKernels, 3);
  expectEpilogueMatchesOracle({{3, 24, 9, 13}, {24, 1, 3, 3}, {1, 1}, {1, 1}, {1, 1}, 24}, cpu::kDepthwiseKernels, 2);
  // More channels than the epilogue's tile holds.
  expectEpilogueMatchesOracle({{2, 1100, 5}, {1100, 1, 3}, {1}, {1}, {1}, 1100}, cpu::kDepthwiseKernels, 1);
}

TEST(ConvolutionEpilogue, BehindWinogradsConvolutions) {
  expectEpilogueMatchesOracle({{3, 32, 7, 43}, {64, 32, 3, 3}, {1, 1}, {1, 1}, {1, 1}}, cpu::kWinogradKernels, 3);
  expectEpilogueMatchesOracle({{17, 32, 7, 7}, {32, 32, 3, 3}, {1, 1}, {1, 1}, {1, 1}}, cpu::kWinogradKernels, 2);
}

TEST(ConvolutionEpilogue, BehindImplicitProducts) {
  const auto check = [](const Convolution& convolution, int threads) {
    expectEpilogueMatchesOracle(convolution, cpu::kConvolutionKernels, threads);
  };
  check({{2, 3, 61, 50}, {136, 3, 5, 3}, {2, 1}, {1, 1}, {2, 1}}, 2);
  check({{2, 17, 31, 50}, {20, 17, 5, 3}, {2, 1}, {1, 1}, {2, 1}}, 3);
  check({{1, 34, 1500}, {48, 17, 3}, {1}, {4}, {4}, 2}, 2);
  check({{23, 24, 4, 5}, {32, 24, 1, 1}, {1, 1}, {1, 1}, {0, 0}}, 2);
  check({{2, 24, 45, 40}, {32, 24, 1, 1}, {2, 2}, {1, 1}, {0, 0}}, 1);
  check({{1, 17, 9, 12, 11}, {24, 17, 3, 2, 2}, {1, 1, 1}, {1, 1, 1}, {1, 0, 1}}, 3);
  // The first and last rows see only padding.
  check({{1, 17, 30, 40}, {32, 17, 2, 2}, {1, 1}, {1, 1}, {2, 0}}, 2);
  check({{1, 5, 1, 1}, {7, 5, 1, 1}, {1, 1}, {1, 1}, {0, 0}}, 1);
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
