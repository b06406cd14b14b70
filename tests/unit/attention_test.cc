// Attention as exporters spell it, through every pass and the CPU's kernel, against the oracle on the unfused graph.
#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "autodiff/gradients.h"
#include "backends/cpu/backend.h"
#include "ir/attention.h"
#include "ir/composites.h"
#include "ir/rewrite.h"
#include "passes/passes.h"
#include "phases.h"
#include "reference/oracle.h"
#include "support.h"

namespace onnxfit::test {
namespace {

/// What stands between attention's two products.
struct Scene {
  TestGraph& t;
  Value scores;

  Value query() const { return iota(t.graph, scores.shape(), 2); }
  Value key() const { return iota(t.graph, scores.shape(), 3); }
  Value causal() const { return lessEqual(key(), query()); }
  /// Padding on the left, so that the first queries of a causal mask see nothing.
  Value unpadded() const { return less(iota(t.graph, scores.shape(), 0) * 20.0, key()); }
  Value penalty(Value visible, double fill) const { return select(visible, full(t.graph, {DType::F32, {}}, 0), fill); }

  Value dropout(Value weights) const {
    const Attributes attributes = {{"stream", int64_t{5}}, {"per_example", weights.size() / weights.dim(0)}};
    const Value draws = apply(Op::Random, {constant(t.graph, Ints{7, 3})}, attributes, {weights.type()});
    return select(lessEqual(0.3, draws), weights * (1 / 0.7), 0.0);
  }
};

struct Spelling {
  std::string name;
  std::function<Value(const Scene&)> weights;
};

std::vector<Spelling> spellings() {
  return {
      {"unmasked", [](const Scene& s) { return softmax(s.scores, 3); }},
      {"causal", [](const Scene& s) { return softmax(select(s.causal(), s.scores, -INFINITY), 3); }},
      {"window",
       [](const Scene& s) { return softmax(s.scores + s.penalty(less(abs(s.key() - s.query()), 30.0), -FLT_MAX), 3); }},
      {"lowest_float",
       [](const Scene& s) { return softmax(s.scores + s.penalty(s.causal() & s.unpadded(), -FLT_MAX), 3); }},
      {"finite_fill", [](const Scene& s) { return softmax(select(s.causal() & s.unpadded(), s.scores, -1e9), 3); }},
      {"mild_fill_then_bias",
       [](const Scene& s) {
         return softmax(select(logicalNot(s.causal()), -2.0, s.scores) + s.t.in({1, 2, 1, s.scores.dim(3)}), 3);
       }},
      {"holes",
       [](const Scene& s) {
         const Value open = s.t.in({2, 1, 1, s.scores.dim(3)}, DType::Bool) & less(300.0, s.key());
         return softmax(s.scores + s.penalty(open | less(s.key(), 2.0), -INFINITY), 3);
       }},
      {"mild_padding", [](const Scene& s) { return softmax(s.scores + s.penalty(s.unpadded(), -3.0), 3); }},
      {"dropout", [](const Scene& s) { return s.dropout(softmax(s.scores + s.penalty(s.causal(), -INFINITY), 3)); }},
  };
}

/// Two query heads share their keys and values.
Graph forwardGraph(const Spelling& spelling, int64_t queries, int64_t keys, int64_t depth) {
  TestGraph t;
  const auto heads = [&](int64_t count, int64_t tokens) {
    return repeatHeads(transpose(t.in({2, tokens, count, depth}), {0, 2, 1, 3}), 2);
  };
  const Value q = heads(2, queries);
  const Value weights = spelling.weights({t, matmul(q, transposeMatrix(heads(1, keys))) * 0.4});
  t.out(matmul(weights, heads(1, keys)));
  return std::move(t.graph);
}

Graph withGradients(Graph graph) {
  Values inputs;
  for (const Node* node : graph.nodes()) {
    if (node->op == Op::Input && isFloat(node->types[0].dtype)) inputs.push_back(node->result());
  }
  const Value y = graph.outputs[0].value;
  const Values grads = gradients(total(y * input(graph, "dy", y.type())), inputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    graph.outputs.push_back({"d" + inputs[i].node().attributes.text("name"), grads[i]});
  }
  return graph;
}

class AttentionSpelling : public testing::TestWithParam<Spelling> {};

TEST_P(AttentionSpelling, MatchesTheUnfusedGraph) {
  const std::unique_ptr<Backend> backend = makeCpuBackend(1);
  // The second has two blocks of keys, and the third has heads wider than a panel.
  for (const Ints& sizes : {Ints{5, 7, 3}, Ints{301, 333, 2}, Ints{70, 41, 52}}) {
    const auto forward = [&] { return forwardGraph(GetParam(), sizes[0], sizes[1], sizes[2]); };
    const Graph unfused = withGradients(forward());
    const Graph fused = withGradients(optimiseForward(forward(), *backend));
    ASSERT_EQ(countNodes(fused, Op::Softmax), 0);
    const NamedTensors leaves = randomLeaves(unfused);
    const NamedTensors expected = reference::run(unfused, leaves);
    forEachInstructionSet([&] { expectClose(runOnCpu(fused, leaves), expected, 2e-5); });
    if (sizes[0] < 100)
      expectClose(reference::run(optimiseStep(withoutDeadNodes(fused), *backend), leaves), expected, 2e-5);
  }
}

INSTANTIATE_TEST_SUITE_P(All, AttentionSpelling, testing::ValuesIn(spellings()),
                         [](const auto& info) { return info.param.name; });

TEST(AttentionKernel, MasksLongerThanATileOfTheirProgram) {
  for (const Spelling& spelling : spellings()) {
    if (spelling.name != "holes" && spelling.name != "dropout") continue;
    const Graph unfused = withGradients(forwardGraph(spelling, 9, 2051, 1));
    const Graph fused = withGradients(optimiseForward(forwardGraph(spelling, 9, 2051, 1), *makeCpuBackend(1)));
    const NamedTensors leaves = randomLeaves(unfused);
    expectClose(runOnCpu(fused, leaves), reference::run(unfused, leaves), 2e-5);
  }
}

TEST(AttentionKernel, ALoneKeysScoreHasNoGradientAtAll) {
  const Spelling diagonal = {
      "", [](const Scene& s) { return softmax(s.scores + s.penalty(equal(s.key(), s.query()), -INFINITY), 3); }};
  for (const int64_t tokens : {1, 301}) {
    const Graph fused = withGradients(optimiseForward(forwardGraph(diagonal, tokens, tokens, 19), *makeCpuBackend(1)));
    const NamedTensors results = runOnCpu(fused, randomLeaves(fused));
    for (const size_t queriesOrKeys : {1, 2}) {
      const std::vector<double> grads = results.at(fused.outputs[queriesOrKeys].name).reals();
      EXPECT_EQ(std::ranges::count(grads, 0.0), std::ssize(grads));
    }
  }
}

TEST(FuseIntoAttention, StoresNoScoresWhereHeadsAreMergedWithExamples) {
  const auto forward = [] {
    TestGraph t;
    const Scene s{t, reshape(matmul(t.in({6, 270, 2}), transposeMatrix(t.in({6, 270, 2}))), {2, 3, 270, 270})};
    const Value masked = s.scores + s.penalty(s.causal() & s.unpadded(), -FLT_MAX);
    t.out(matmul(s.dropout(softmax(reshape(masked, {6, 270, 270}), 2)), t.in({6, 270, 2})));
    return std::move(t.graph);
  };
  const std::unique_ptr<Backend> backend = makeCpuBackend(1);
  const Graph fused = withGradients(optimiseForward(forward(), *backend));
  const NamedTensors leaves = randomLeaves(fused);
  expectClose(runOnCpu(fused, leaves), reference::run(withGradients(forward()), leaves), 2e-5);
  const Graph step = optimiseStep(withoutDeadNodes(fused), *backend);
  for (const Node* node : step.nodes()) {
    if (!isView(node->op)) {
      EXPECT_LT(node->types[0].size(), 270 * 270) << nameOf(node->op);
    }
  }
}

TEST(FuseIntoAttention, TakesInTheMaskAndDropsTheRepetition) {
  expectRewrite([](const Graph& graph) { return fuseIntoAttention(graph, [](const Node&) { return true; }); }, R"(
    %q = input {name="q"} : f32[1,4,3,2]
    %single = input {name="k"} : f32[1,2,1,3,2]
    %at = input {name="at"} : f32[1,1,1,3]
    %repeated = broadcast %single : f32[1,2,2,3,2]
    %k = reshape %repeated : f32[1,4,3,2]
    %keys = broadcast %at : f32[1,1,3,3]
    %slope = neg %keys : f32[1,1,3,3]
    %bias = broadcast %slope : f32[1,4,3,3]
    %y, %largest, %total = attention %q, %k, %k, %bias {guarded=0, scale=1.0} : f32[1,4,3,2], f32[1,4,3,1], f32[1,4,3,1]
    output "y" = %y
  )",
                R"(
    %q = input {name="q"} : f32[1,4,3,2]
    %single = input {name="k"} : f32[1,2,1,3,2]
    %at = input {name="at"} : f32[1,1,1,3]
    %keys = broadcast %at : f32[1,1,3,3]
    %all = broadcast %keys : f32[1,4,3,3]
    %k = reshape %single : f32[1,2,3,2]
    %y, %largest, %total = attention %q, %k, %k, %all {body={
      %x = input {name="0"} : f32[1,4,3,3]
      %bias = neg %x : f32[1,4,3,3]
      output "0" = %bias
    }, guarded=0, scale=1.0} : f32[1,4,3,2], f32[1,4,3,1], f32[1,4,3,1]
    output "y" = %y
  )");
}

}  // namespace
}  // namespace onnxfit::test
