// Kernels that round or widen their factors while they pack them.
#include "ir/factors.h"

#include <gtest/gtest.h>

#include <cmath>

#include "backends/cpu/backend.h"
#include "backends/cpu/simd/tiles.h"
#include "base/random.h"
#include "ir/composites.h"
#include "ir/rewrite.h"
#include "phases.h"
#include "reference/oracle.h"
#include "support.h"

namespace onnxfit::test {
namespace {

const Attributes kInt16 = {{"factors", static_cast<int64_t>(Factors::Int16)}};

/// The step between two int16 levels, relative to a line's largest element, is about this.
constexpr double kLevel = 0x1p-13;

void expectPairsMatchOracle(const Graph& graph, double tolerance) {
  const NamedTensors leaves = randomLeaves(graph);
  const NamedTensors expected = reference::run(graph, leaves);
  forEachInstructionSet([&] {
    if (cpu::tileRoutines(Factors::Int16).multipliesPairs) expectClose(runOnCpu(graph, leaves, 3), expected, tolerance);
  });
}

TEST(Int16, TheOracleErrsByAboutALevel) {
  TestGraph exact;
  TestGraph rounded;
  exact.out(apply(Op::MatMul, {exact.in({9, 700}), exact.in({700, 11})}));
  rounded.out(apply(Op::MatMul, {rounded.in({9, 700}), rounded.in({700, 11})}, kInt16));
  const NamedTensors leaves = randomLeaves(exact.graph);
  expectClose(reference::run(rounded.graph, leaves), reference::run(exact.graph, leaves), 4 * kLevel);
  EXPECT_NE(reference::run(rounded.graph, leaves), reference::run(exact.graph, leaves));
}

TEST(Int16, ProductsOfAnyStridesRoundAsTheOracleDoes) {
  Random random(0);
  for (int round = 0; round < 12; ++round) {
    const Ints mnk = {between(random, 32, 70), between(random, 32, 99), between(random, 32, round < 4 ? 900 : 99)};
    TestGraph t;
    const auto operand = [&](bool isTransposed, int64_t rows, int64_t columns) {
      return isTransposed ? transposeMatrix(t.in({columns, rows})) : t.in({rows, columns});
    };
    const Values factors = {operand(round % 2 == 1, mnk[0], mnk[2]), operand(round % 4 > 1, mnk[2], mnk[1])};
    t.out(apply(Op::MatMul, factors, kInt16) + t.in({mnk[1]}));
    SCOPED_TRACE(toText(t.graph));
    expectPairsMatchOracle(t.graph, kLevel / 4);
  }
}

TEST(Int16, NoSumOverflowsAndNoLineIsLostBesideALargerOne) {
  for (const double size : {1.0, 1e-25, 1e25}) {
    TestGraph t;
    const Value row = cast(iota(t.graph, {40, 1}, 0), DType::F32);
    const Value scale = select(equal(row, 3.0), 1e-6 * size, full(t.graph, {DType::F32, {40, 1}}, size));
    const Value ones = abs(t.in({40, kDeepestBlock})) * 1e-3 + 1.0;
    t.out(apply(Op::MatMul, {ones * scale, transposeMatrix(ones)}, kInt16) / scale);
    forEachInstructionSet([&] {
      for (const double sum : runOnCpu(t.graph, randomLeaves(t.graph)).at("y0").reals())
        ASSERT_NEAR(sum, kDeepestBlock, 2);
    });
  }
}

TEST(Int16, WhatIsNotFiniteGetsThrough) {
  TestGraph t;
  const Value row = cast(iota(t.graph, {32, 32}, 0), DType::F32);
  const Value x = select(equal(row, 1.0), INFINITY, select(equal(row, 2.0), NAN, t.in({32, 32})));
  t.out(apply(Op::MatMul, {x, t.in({32, 32})}, kInt16));
  forEachInstructionSet([&] {
    const Tensor y = runOnCpu(t.graph, randomLeaves(t.graph)).at("y0");
    for (int64_t i = 0; i < y.size(); ++i) ASSERT_EQ(std::isfinite(y.real(i)), i / 32 != 1 && i / 32 != 2) << i;
  });
}

TEST(Int16, ProcessorsWithoutVnniGiveTheSameBits) {
  constexpr int64_t kDepth = 101;
  constexpr int64_t kColumns = 70;
  Random random(0);
  Tensor a = randomTensor(random, {DType::F32, {4, kDepth}});
  Tensor b = randomTensor(random, {DType::F32, {kDepth, kColumns}});
  const auto floatsOf = [](Tensor& tensor) { return reinterpret_cast<float*>(tensor.data()); };
  const auto multiply = [&](const cpu::TileRoutines& tiles) {
    alignas(64) std::array<float, 1 << 14> panels{};
    alignas(64) std::array<float, 1 << 14> strips{};
    Tensor c({DType::F32, {4, kColumns}});
    tiles.packPanels(panels.data(), {floatsOf(b), kColumns, 1}, kDepth, kColumns);
    tiles.packStrips(strips.data(), {floatsOf(a), kDepth, 1}, 4, kDepth);
    tiles.multiply(
        {tiles.stripOf(strips.data(), 0, kDepth), panels.data(), 4, kColumns, kDepth, floatsOf(c), kColumns});
    return c;
  };
  TestGraph t;
  t.out(apply(Op::MatMul, {t.in(a.shape()), t.in(b.shape())}));
  forEachInstructionSet([&] {
    const Tensor plain = multiply(cpu::tileRoutines(Factors::Int16, {.hasAvx2 = true}));
    EXPECT_EQ(plain, multiply(cpu::tileRoutines(Factors::Int16)));
    expectClose({{"y0", plain}}, reference::run(t.graph, {{"x0", a}, {"x1", b}}), 4 * kLevel);
  });
}

TEST(Int16, ConvolutionsInAllThreeDirections) {
  TestGraph t;
  Attributes attributes = {{"strides", Ints{2, 1}}, {"dilations", Ints{1, 1}}, {"padding", Ints{1, 0}}, {"groups", 1}};
  attributes.set("factors", kInt16.integer("factors"));
  const Values in = {t.in({2, 24, 9, 9}), t.in({64, 24, 3, 2}), t.in({2, 64, 5, 8})};
  t.out(apply(Op::Conv, {in[0], in[1]}, attributes, {in[2].type()}));
  t.out(apply(Op::ConvInputGrad, {in[2], in[1]}, attributes, {in[0].type()}));
  t.out(apply(Op::ConvWeightGrad, {in[0], in[2]}, attributes, {in[1].type()}));
  expectPairsMatchOracle(t.graph, 4 * kLevel);
}

TEST(Int16, AttentionAndItsGradient) {
  TestGraph t;
  const Attributes attributes = {{"scale", 0.2}, {"guarded", 0}, {"factors", kInt16.integer("factors")}};
  Values in = {t.in({1, 2, 70, 32}), t.in({1, 2, 150, 32}), t.in({1, 2, 150, 40})};
  const Value bias = broadcast(t.in({1, 1, 1, 150}), {1, 2, 70, 150});
  const Node& forward = apply(Op::Attention, {in[0], in[1], in[2], bias}, attributes).node();
  in.insert(in.end(), {forward.result(0), forward.result(1), forward.result(2), t.in({1, 2, 70, 40}), bias});
  t.out(forward.result(0));
  for (Value gradient : apply(Op::AttentionGrad, in, attributes).node().results()) t.out(gradient);
  expectPairsMatchOracle(t.graph, 8 * kLevel);
}

TEST(Int16, AutoGoesByTheProcessorsFeatures) {
  EXPECT_EQ(cpu::fastestFactors({}), Factors::Float32);
  EXPECT_EQ(cpu::fastestFactors({.hasAvx2 = true}), Factors::Float32);
  EXPECT_EQ(cpu::fastestFactors({.hasAvx2 = true, .isAmd = true}), Factors::Int16);
  EXPECT_EQ(cpu::fastestFactors({.hasAvx2 = true, .hasAvxVnni = true}), Factors::Int16);
  EXPECT_EQ(cpu::fastestFactors({.hasAvx512Vnni = true, .hasAvx512BFloat16 = true, .hasAmx = true}), Factors::BFloat16);
}

TEST(NarrowWeights, AreWidenedInsideTheProductForwardAndBackward) {
  for (const int64_t bits : {2, 4, 8}) {
    TestGraph t;
    const Value bytes = t.in({75, 3, 4 * bits}, DType::U8);
    const Attributes format = {{"bits", bits}, {"signed", bits / 4 % 2}};
    const Value weight = reshape(dequantised(bytes, t.in({75, 3, 1}), t.in({75, 3, 1}), format), {75, 96});
    t.out(matmul(t.in({33, 96}), transposeMatrix(weight)));
    t.out(matmul(t.in({1, 75}), weight));
    EXPECT_EQ(countNodes(optimiseStep(withoutDeadNodes(t.graph), *makeCpuBackend(2)), Op::Dequantise), 0);
    expectCpuMatchesOracle(t.graph);
  }
}

TEST(StochasticRounding, GivesANeighbourAndIsRightOnAverage) {
  for (const float x : {1.001F, -3.14159F, 7e-20F}) {
    const double step = std::ldexp(1.0, std::ilogb(x) - 7);
    double sum = 0;
    for (int key = 0; key < 40000; ++key) {
      const float rounded = roundStochastically(x, static_cast<float>(key));
      ASSERT_EQ(std::fmod(rounded, step), 0);
      ASSERT_LT(std::abs(rounded - x), step);
      sum += rounded;
    }
    EXPECT_NEAR(sum / 40000, x, step / 100);
  }
}

}  // namespace
}  // namespace onnxfit::test
