// Recomputation and chunked logits: the same results in less memory.
#include <gtest/gtest.h>

#include "backends/cpu/backend.h"
#include "graph_grower.h"
#include "ir/rewrite.h"
#include "phases.h"
#include "plan/passes.h"
#include "reference/oracle.h"
#include "runtime/program.h"

namespace onnxfit::test {
namespace {

int64_t arenaOf(const Graph& graph) {
  const std::unique_ptr<Backend> backend = makeCpuBackend(1);
  return Program(optimiseStep(recomputeSegments(graph), *backend), *backend).memory.arenaBytes;
}

void expectSameResults(const Graph& before, const Graph& after, double tolerance) {
  const NamedTensors leaves = randomLeaves(before);
  expectClose(reference::run(after, leaves), reference::run(before, leaves), tolerance);
}

TEST(Recompute, TakesACheapValueFromWhatIsKeptAnyway) {
  expectRewrite(recomputeCheapValues, R"(
    %x = input {name="x"} : f32[4,4]
    %z = matmul %x, %x
    %y = gelu %z {tanh=0}
    %loss = matmul %y, %x
    %dw = matmul %y, %loss
    %dz = gelu_grad %z, %loss {tanh=0}
    output "loss" = %loss
    output "dw" = %dw
    output "dz" = %dz)",
                R"(
    %x = input {name="x"} : f32[4,4]
    %z = matmul %x, %x
    %y = gelu %z {tanh=0}
    %loss = matmul %y, %x
    %kept = slice %z {start=[0,0], step=[1,1]} : f32[4,4]
    %again = gelu %kept {tanh=0}
    %dw = matmul %again, %loss
    %dz = gelu_grad %z, %loss {tanh=0}
    output "loss" = %loss
    output "dw" = %dw
    output "dz" = %dz)");
}

TEST(Recompute, KeepsNothingBetweenABatchNormAndAHardSwish) {
  constexpr int kLayers = 12;
  TestGraph t;
  Value x = t.in({512, 8});
  Values weights;
  for (int i = 0; i < kLayers; ++i) {
    weights.push_back(t.in({8, 8}));
    const Value y = apply(Op::BatchNorm, {matmul(x, weights.back()), t.in({1, 8}), t.in({1, 8})}, {{"epsilon", 1e-3}});
    x = y * minimum(maximum(y * (1.0 / 6) + 0.5, 0.0), 1.0);
  }
  t.out(total(x));
  for (Value gradient : gradients(t.graph.outputs[0].value, weights)) t.out(gradient);
  const Graph recomputed = recomputeCheapValues(t.graph);
  EXPECT_EQ(countNodes(recomputed, Op::BatchNorm), kLayers);
  expectSameResults(t.graph, recomputed, 1e-4);
  const std::unique_ptr<Backend> backend = makeCpuBackend(1);
  EXPECT_LT(Program(optimiseStep(withoutDeadNodes(recomputed), *backend), *backend).memory.arenaBytes,
            (2 * kLayers + 6) * x.type().bytes());
}

TEST(Recompute, ChangesNoBitOfRandomGraphs) {
  for (uint64_t seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    TestGraph t;
    GraphGrower(t, seed).grow();
    const Graph recomputed = recomputeSegments(recomputeCheapValues(t.graph));
    expectSameResults(t.graph, recomputed, 0);
    const NamedTensors leaves = randomLeaves(t.graph);
    expectClose(runOnCpu(recomputed, leaves), reference::run(t.graph, leaves), 1e-3);
  }
}

Graph deepStep(int layers) {
  TestGraph t;
  Value x = t.in({256, 16});
  Values weights;
  for (int i = 0; i < layers; ++i) {
    weights.push_back(state(t.graph, "w" + std::to_string(i), {DType::F32, {16, 16}}));
    x = tanh(matmul(x, weights.back()));
  }
  t.out(total(x));
  const Values grads = gradients(t.graph.outputs[0].value, weights);
  for (int i = 0; i < layers; ++i) t.graph.updates.push_back({"w" + std::to_string(i), weights[i] - grads[i]});
  return std::move(t.graph);
}

TEST(Recompute, SegmentsMakeMemoryGrowWithTheRootOfTheDepth) {
  EXPECT_LT(arenaOf(deepStep(144)), 4 * arenaOf(deepStep(16)));
  EXPECT_LT(arenaOf(deepStep(144)), 144 / 5 * 256 * 16 * 4);
  EXPECT_LT(countNodes(recomputeSegments(deepStep(144)), Op::MatMul), 4 * 144);
}

/// A projection with a bias, its loss, and all three gradients.
Graph projectionStep(bool showsLogits) {
  TestGraph t;
  const Values weights = {t.in({50, 4}), t.in({4, 300}), t.in({1, 300})};
  const Value logits = matmul(weights[0], weights[1]) + weights[2];
  t.out(total(crossEntropy(logits, t.in({50}, DType::I64)) * t.in({50})));
  for (Value gradient : gradients(t.graph.outputs[0].value, weights)) t.out(gradient);
  t.out(showsLogits ? logits : argMax(logits, 1));
  return std::move(t.graph);
}

TEST(ChunkLogits, NoValueHasAllTheRows) {
  const Graph step = projectionStep(/*showsLogits=*/false);
  const Graph chunked = chunkLogits(copyOf(step), {.rows = 8, .smallestLogitsBytes = 0});
  for (const Node* node : chunked.nodes()) EXPECT_LE(node->types[0].size(), 8 * 300) << nameOf(node->op);
  expectSameResults(step, chunked, 1e-6);
  expectCpuMatchesOracle(chunked);
  const std::unique_ptr<Backend> backend = makeCpuBackend(1);
  EXPECT_LT(Program(optimiseStep(withoutDeadNodes(chunked), *backend), *backend).memory.arenaBytes,
            50 * 300 * 4 * 2 / 3);
}

TEST(ChunkLogits, LeavesLogitsThatAreNeededWhole) {
  const Graph step = projectionStep(/*showsLogits=*/true);
  EXPECT_EQ(countNodes(chunkLogits(copyOf(step), {.rows = 8, .smallestLogitsBytes = 0}), Op::CrossEntropy), 1);
}

}  // namespace
}  // namespace onnxfit::test
