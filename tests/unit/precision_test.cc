// The pass that moves a step to bfloat16, and the kernels that it needs.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "autodiff/gradients.h"
#include "backends/cpu/backend.h"
#include "backends/cpu/bf16_matmul.h"
#include "ir/composites.h"
#include "ir/rewrite.h"
#include "passes/passes.h"
#include "passes/with_casts.h"
#include "phases.h"
#include "reference/oracle.h"
#include "runtime/executable.h"
#include "support.h"

namespace onnxfit::test {
namespace {

/// The distance between neighbouring bfloat16 numbers, relative to them, at most.
constexpr double kStep = 0x1p-7;

void expectLowering(std::string_view before, std::string_view after) {
  const Graph original = parseGraph(before);
  const std::unique_ptr<Backend> backend = makeCpuBackend(1);
  const Graph result = lowerToBFloat16(withoutDeadNodes(original), std::bind_front(&Backend::hasKernel, backend.get()));
  EXPECT_EQ(toText(result), toText(parseGraph(after)));
  const NamedTensors leaves = randomLeaves(original);
  expectClose(reference::run(result, leaves), reference::run(original, leaves), 4 * kStep);
}

TEST(Precision, RoundsAWeightOnceAndLeavesThinProductsAlone) {
  expectLowering(R"(
    %x = input {name="x"} : f32[32,32]
    %w = state {name="w"} : f32[32,32]
    %v = state {name="v"} : f32[32,8]
    %y = matmul %x, %w
    %t = transpose %w {order=[1,0]}
    %z = matmul %x, %t
    %s = matmul %x, %v
    output "y" = %y
    output "z" = %z
    output "s" = %s)",
                 R"(
    %x = input {name="x"} : f32[32,32]
    %w = state {name="w"} : f32[32,32]
    %v = state {name="v"} : f32[32,8]
    %x16 = cast %x : bf16[32,32]
    %w16 = cast %w : bf16[32,32]
    %y = matmul %x16, %w16
    %t = transpose %w16 {order=[1,0]}
    %z = matmul %x16, %t
    %s = matmul %x, %v
    output "y" = %y
    output "z" = %z
    output "s" = %s)");
}

TEST(Precision, ConvertsInsideTheKernelsAndKeepsTheResidualExact) {
  expectLowering(R"(
    %x = input {name="x"} : f32[32,32]
    %r = softmax %x
    %h = matmul %r, %r
    %a = tanh %h
    %p = matmul %a, %a
    %y = add %p, %r
    output "y" = %y)",
                 R"(
    %x = input {name="x"} : f32[32,32]
    %r, %r16 = fused %x {body={
      %0 = input {name="0"} : f32[32,32]
      %r = softmax %0
      %r16 = cast %r : bf16[32,32]
      output "0" = %r
      output "1" = %r16
    }}
    %h16 = fused %r16, %r16 {body={
      %0 = input {name="0"} : bf16[32,32]
      %1 = input {name="1"} : bf16[32,32]
      %h = matmul %0, %1
      %h16 = cast %h : bf16[32,32]
      output "0" = %h16
    }}
    %a16 = fused %h16 {body={
      %0 = input {name="0"} : bf16[32,32]
      %h = cast %0 : f32[32,32]
      %a = tanh %h
      %a16 = cast %a : bf16[32,32]
      output "0" = %a16
    }}
    %p = matmul %a16, %a16
    %y = add %p, %r
    output "y" = %y)");
}

TEST(Precision, KeepsAWeightsGradientExact) {
  expectLowering(R"(
    %x = input {name="x"} : f32[32,32]
    %w = state {name="w"} : f32[32,32]
    %g = matmul %x, %x
    %n = sub %w, %g
    output "x" = %x
    update "w" = %n)",
                 R"(
    %x = input {name="x"} : f32[32,32]
    %w = state {name="w"} : f32[32,32]
    %x16 = cast %x : bf16[32,32]
    %g = matmul %x16, %x16
    %n = sub %w, %g
    output "x" = %x
    update "w" = %n)");
}

/// Runs the graph's kernels as they stand, and checks that none is left to the oracle.
void expectRoundedMatchesOracle(const Graph& graph, double tolerance) {
  const NamedTensors leaves = randomLeaves(graph);
  const NamedTensors expected = reference::run(graph, leaves);
  forEachInstructionSet([&] {
    const std::unique_ptr<Backend> backend = makeCpuBackend(2);
    for (const Node* node : graph.nodes()) {
      ASSERT_TRUE(isLeaf(node->op) || isView(node->op) || backend->hasKernel(*node)) << toText(isolate(*node));
    }
    Workspace workspace(*backend);
    expectClose(Executable(withoutDeadNodes(graph), workspace)(leaves), expected, tolerance);
  });
}

/// Outputs the results of a node like `model` whose first operands are bfloat16.
void outWithCasts(TestGraph& t, const Node& model, const Values& narrow, const std::vector<WantedResult>& results) {
  Values operands = model.operands;
  std::ranges::copy(narrow, operands.begin());
  for (Value result : withCasts(model, operands, results).results()) t.out(result);
}

TEST(StagedKernels, RowsAreRoundedAsTheyAreWritten) {
  constexpr DType kWide = DType::F32;
  constexpr DType kNarrow = DType::BF16;
  TestGraph t;
  const Value x = t.in({300, 131});
  const Node& norm = apply(Op::LayerNorm, {x, t.in({1, 131}), t.in({1, 131})}, {{"epsilon", 1e-5}}).node();
  const Node& gradient = apply(Op::LayerNormGrad, {x, norm.operands[1], norm.result(1), norm.result(2), x * x}).node();
  for (const Node* node : {&norm, &gradient}) {
    outWithCasts(t, *node, {}, {{0, kNarrow}, {1, kWide}, {2, kWide}});
    outWithCasts(t, *node, {}, {{0, kWide}, {1, kWide}, {2, kWide}, {0, kNarrow}});
  }
  const Node& loss = apply(Op::CrossEntropy, {x, t.in({300, 1}, DType::I64)}).node();
  const Value dLogits = apply(Op::CrossEntropyGrad, {x, loss.operands[1], loss.result(1), t.in({300, 1})});
  outWithCasts(t, dLogits.node(), {}, {{0, kNarrow}});
  const Value shares = softmax(t.in({3, 5, 7}), 2);
  outWithCasts(t, shares.node(), {}, {{0, kWide}, {0, kNarrow}});
  outWithCasts(t, apply(Op::SoftmaxGrad, {shares, t.in({3, 5, 7})}).node(), {}, {{0, kNarrow}});
  expectRoundedMatchesOracle(t.graph, kStep);
}

TEST(StagedKernels, AttentionTakesGroupedHeadsInEitherPrecision) {
  constexpr DType kWide = DType::F32;
  constexpr DType kNarrow = DType::BF16;
  for (const auto& [queries, keys] : {std::pair<int64_t, int64_t>{70, 53}, {3, 300}}) {
    TestGraph t;
    const Values narrow = {transpose(t.in({2, queries, 4, 20}, kNarrow), {0, 2, 1, 3}),
                           transposeMatrix(t.in({2, 2, 20, keys}, kNarrow)), t.in({2, 2, keys, 9}, kNarrow)};
    Values operands;
    for (Value operand : narrow) operands.push_back(cast(operand, kWide));
    const Value bias = broadcast(t.in({2, 1, 1, keys}), {2, 4, queries, keys});
    const Attributes attributes = {{"scale", 0.3}, {"guarded", 0}};
    const Node& forward = apply(Op::Attention, {operands[0], operands[1], operands[2], bias}, attributes).node();
    outWithCasts(t, forward, narrow, {{0, kNarrow}, {1, kWide}, {2, kWide}});
    outWithCasts(t, forward, {}, {{0, kWide}, {1, kWide}, {2, kWide}, {0, kNarrow}});

    for (Value more : {forward.result(0), forward.result(1), forward.result(2), t.in({2, 4, queries, 9}), bias}) {
      operands.push_back(more);
    }
    const Node& backward = apply(Op::AttentionGrad, operands, attributes).node();
    outWithCasts(t, backward, narrow, {{0, kNarrow}, {1, kWide}, {2, kNarrow}, {1, kNarrow}});
    expectRoundedMatchesOracle(t.graph, kStep);
  }
}

class BFloat16Products : public testing::Test {
 protected:
  void SetUp() override {
    if (cpu::findBFloat16Support() == cpu::BFloat16Support::None) GTEST_SKIP() << "oneDNN has no bfloat16 here";
  }
};

TEST_F(BFloat16Products, AnyStridesAndEpilogueSumInFloat32) {
  Random random(0);
  const Ints sizes = {32, 33, 49, 100};
  for (int round = 0; round < 32; ++round) {
    const auto size = [&] { return sizes[between(random, 0, 3)]; };
    const Ints mnk = {size(), size(), size()};
    TestGraph t;
    const auto operand = [&](int kind, int64_t rows, int64_t columns) {
      if (kind == 0) return t.in({rows, columns}, DType::BF16);
      if (kind == 1) return transposeMatrix(t.in({columns, rows}, DType::BF16));
      if (kind == 2) return sliceAxis(t.in({rows, 2 * columns}, DType::BF16), 1, 2 * columns - 1, columns, -2);
      return broadcast(t.in({1, columns}, DType::BF16), {rows, columns});
    };
    const Value product = matmul(operand(round % 4, mnk[0], mnk[2]), operand(round / 4 % 4, mnk[2], mnk[1]));
    t.out(product);
    if (round >= 16) {
      TestGraph fused;
      const Values inputs = {fused.in({mnk[0], mnk[2]}, DType::BF16), fused.in({mnk[2], mnk[1]}, DType::BF16)};
      fused.out(matmul(inputs[0], inputs[1]));
      fused.out(maximum(fused.graph.outputs[0].value, fused.in(product.shape())));
      const Values operands = {product.operand(0), product.operand(1), broadcast(t.in({mnk[1]}), product.shape())};
      const std::shared_ptr<const Graph> body = std::make_shared<Graph>(std::move(fused.graph));
      for (Value result : t.graph.add(Op::Fused, operands, {{"body", body}}).results()) t.out(result);
    }
    SCOPED_TRACE(toText(t.graph));
    expectRoundedMatchesOracle(t.graph, 1e-5);
  }
}

Graph lowered(const Graph& graph) {
  const std::unique_ptr<Backend> backend = makeCpuBackend(2);
  return optimiseStep(withoutDeadNodes(graph), *backend, Factors::BFloat16);
}

TEST_F(BFloat16Products, TallResultsGoInPanels) {
  TestGraph t;
  t.out(matmul(t.in({1030, 32}), t.in({32, 520})) * t.in({1030, 1}) + t.in({1030, 520}));
  t.out(matmul(t.in({1030, 32}), t.in({32, 520})));
  expectRoundedMatchesOracle(lowered(t.graph), 1e-5);
}

// The float32 kernel is the measure here, since the oracle would take long.
TEST_F(BFloat16Products, ALargeGradientGoesInPanelsToo) {
  TestGraph t;
  const Values factors = {transposeMatrix(t.in({32, 4200}, DType::BF16)), t.in({32, 1000}, DType::BF16)};
  const Value expected = matmul(cast(factors[0], DType::F32), cast(factors[1], DType::F32));
  t.out(reduce(Op::ReduceMax, abs(matmul(factors[0], factors[1]) - expected), {0, 1}));
  EXPECT_LT(runOnCpu(t.graph, randomLeaves(t.graph)).at("y0").real(0), 1e-4);
}

TEST_F(BFloat16Products, InfinitiesAndNaNGetThrough) {
  TestGraph t;
  const Value row = cast(iota(t.graph, {32, 32}, 0), DType::F32);
  const Value x = select(equal(row, 1.0), INFINITY, select(equal(row, 2.0), NAN, abs(t.in({32, 32}))));
  t.out(matmul(x, abs(t.in({32, 32})) + 1.0));
  expectRoundedMatchesOracle(lowered(t.graph), 1e-5);
}

TEST_F(BFloat16Products, AGatedLayerAndItsGradientsHaveNoCastsButTheLeaves) {
  TestGraph t;
  const Values leaves = {t.in({96, 40}), t.in({40, 48}), t.in({40, 48}), t.in({48, 40})};
  const Value normal = layerNorm(leaves[0], t.in({40}), t.in({40}), 1, 1e-5);
  const Value y = matmul(gelu(matmul(normal, leaves[1]), false) * matmul(normal, leaves[2]), leaves[3]) + leaves[0];
  t.out(total(y * y));
  for (Value gradient : gradients(t.graph.outputs[0].value, leaves)) t.out(gradient);
  const Graph graph = lowered(t.graph);
  EXPECT_EQ(countNodes(graph, Op::Cast), 3);
  expectRoundedMatchesOracle(graph, kStep);
  const NamedTensors values = randomLeaves(t.graph);
  expectClose(reference::run(graph, values), reference::run(t.graph, values), 2 * kStep);
}

}  // namespace
}  // namespace onnxfit::test
