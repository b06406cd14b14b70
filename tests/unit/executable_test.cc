// Layout, fusion, scheduling and the memory plan, as one whole.
#include "runtime/executable.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "autodiff/gradients.h"
#include "backends/cpu/backend.h"
#include "graph_grower.h"
#include "ir/composites.h"
#include "phases.h"
#include "reference/oracle.h"
#include "support.h"
#include "train/step.h"

namespace {
std::atomic<int64_t> allocations = 0;
}  // namespace

#ifndef __SANITIZE_ADDRESS__
void* operator new(size_t size) {
  ++allocations;
  if (void* memory = std::malloc(std::max<size_t>(size, 1))) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*size*/) noexcept { std::free(memory); }
#endif

namespace onnxfit::test {
namespace {

TEST(RandomGraphs, AgreeWithTheOracleForwardAndBackward) {
  for (uint64_t seed = 0; seed < 400 && !HasFailure(); ++seed) {
    TestGraph t;
    GraphGrower(t, seed).grow();
    const NamedTensors leaves = randomLeaves(t.graph);
    SCOPED_TRACE("seed " + std::to_string(seed));
    expectClose(runOnCpu(t.graph, leaves), reference::run(t.graph, leaves), 1e-3);
  }
}

TEST(Updates, StatesThatSwapSeeEachOthersOldValues) {
  expectCpuMatchesOracle(parseGraph(R"(
    %a = state {name="a"} : f32[3,3]
    %b = state {name="b"} : f32[3,3]
    %t = transpose %b {order=[1,0]}
    %s = add %a, %t
    %u = transpose %a {order=[1,0]}
    output "old" = %a
    update "a" = %s
    update "b" = %u)"));
}

TEST(Inputs, AreReadWhereTheyLieButNeverWritten) {
  TestGraph t;
  t.out(sliceAxis(cumSum(t.in({3, 40}), 1), 1, 7, 9));
  t.out(exp(sliceAxis(t.in({3, 40}), 0, 1, 2)));
  t.out(exp(t.in({3, 40})));  // This one works in place.
  const std::unique_ptr<Backend> backend = makeCpuBackend(1);
  Workspace workspace(*backend);
  Executable executable(t.graph, workspace);
  for (uint64_t seed = 0; seed < 2; ++seed) {
    const NamedTensors leaves = randomLeaves(t.graph, seed);
    const NamedTensors expected = reference::run(t.graph, leaves);
    expectClose(executable(leaves), expected, 1e-5);
    EXPECT_TRUE(leaves == randomLeaves(t.graph, seed));
  }
  const NamedTensors leaves = randomLeaves(t.graph, 2);
  for (size_t i = 0; i < leaves.size(); ++i) executable.setInput(i, leaves.at(executable.inputs()[i].name).bytes());
  executable.run();
  Tensor sums(executable.outputs()[0].type);
  executable.readOutput(0, sums);
  expectClose({{"y0", sums}}, {{"y0", reference::run(t.graph, leaves).at("y0")}}, 1e-5);
}

/// A transformer block under AdamW, with a loss.
Graph trainingStep() {
  Graph graph;
  std::vector<TrainedWeight> weights;
  const auto weight = [&](const Shape& shape) {
    weights.push_back({"w" + std::to_string(weights.size()), {DType::F32, shape}, true});
    return state(graph, weights.back().name, weights.back().type);
  };
  const Value ids = input(graph, "ids", {DType::I64, {8, 64}});
  const Value x = layerNorm(gather(weight({9, 64}), wrapIndices(ids, 9), 0), weight({64}), weight({64}), 2, 1e-5);
  const auto heads = [&] { return transpose(reshape(matmul(x, weight({64, 64})), {8, 64, 4, 16}), {0, 2, 1, 3}); };
  const Value mixed = matmul(softmax(matmul(heads(), transposeMatrix(heads())) * 0.01, 3), heads());
  const Value y =
      gelu(matmul(reshape(transpose(mixed, {0, 2, 1, 3}), x.shape()), weight({64, 9})) + weight({9}), false);
  graph.outputs = {{kLossSumOutput, total(crossEntropy(y, ids))}, {kCountOutput, full(graph, {DType::F32, {}}, 512)}};
  graph = optimiseForward(std::move(graph), *makeCpuBackend(1));
  appendTrainingStep(graph, StepPhase::Whole, weights, Optimizer({.weight_decay = 0.1}));
  return graph;
}

class CompiledStep : public testing::Test {
 protected:
  std::unique_ptr<Backend> backend = makeCpuBackend(2);
  Workspace workspace{*backend};
  Executable executable{optimiseStep(trainingStep(), *backend), workspace};
};

TEST_F(CompiledStep, AllocatesNothing) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "the sanitizer has its own operator new";
#endif
  const int64_t before = allocations;
  ASSERT_GT(before, 0);
  executable.run();
  executable.run();
  EXPECT_EQ(allocations, before);
}

TEST_F(CompiledStep, NeverNeedsTheOracleAndCopiesNoActivation) {
  for (const auto& [node, seconds] : executable.timings()) {
    EXPECT_TRUE(backend->hasKernel(*node)) << nameOf(node->op);
    EXPECT_FALSE(node->op == Op::Copy && node->types[0].size() >= 8 * 64 * 9) << toString(node->types[0]);
  }
}

TEST(Determinism, TheSamePlanGivesTheSameBits) {
  const Graph graph = trainingStep();
  NamedTensors leaves = randomLeaves(graph);
  for (auto& [name, value] : leaves) {
    if (name.starts_with("onnxfit::v/")) value = Tensor(value.type());
  }
  const NamedTensors first = runOnCpu(graph, leaves, 4);
  for (int repeat = 0; repeat < 5; ++repeat) EXPECT_TRUE(runOnCpu(graph, leaves, 4) == first);
}

TEST(MemoryPlan, ALongChainNeedsOnlyTwoTensors) {
  TestGraph t;
  Value x = t.in({1024, 256});
  const int64_t bytes = x.type().bytes();
  for (int i = 0; i < 20; ++i) x = cumSum(x, i % 2);
  t.out(x);
  const std::unique_ptr<Backend> backend = makeCpuBackend(1);
  Workspace workspace(*backend);
  EXPECT_EQ(Executable(t.graph, workspace).arenaBytes(), 2 * bytes);
}

}  // namespace
}  // namespace onnxfit::test
