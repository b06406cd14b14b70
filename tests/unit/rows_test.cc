#include <gtest/gtest.h>

#include "autodiff/gradients.h"
#include "ir/rewrite.h"
#include "reference/oracle.h"
#include "rows/pack.h"
#include "support.h"

namespace onnxfit::test {
namespace {

constexpr int64_t kExamples = 3;
constexpr int64_t kLength = 20;

/// A graph that is packed for the values of its leaves, to which its lists are added.
Graph packedFor(const Graph& graph, NamedTensors& leaves, int64_t examples = kExamples) {
  RowDemand demand(withoutDeadNodes(graph), {examples, [](const Node&) { return true; }});
  if (!demand.savesAnything()) return copyOf(graph);
  const auto onOracle = [](const Graph& part) {
    return [&part](const NamedTensors& inputs) { return reference::run(part, inputs); };
  };
  const Ints groups = {0, examples};
  const Census census = CensusTaker(demand, onOracle).take(leaves, groups);
  const RowLayout layout(demand, tallyRows(demand, census, groups), 1, 100);
  leaves.merge(indexRows(demand, layout, census, groups));
  return layout.packs() ? packRows(demand, layout, examples) : copyOf(graph);
}

/// The rows of each product with a weight, once the results have been compared.
Ints rowsOfProducts(const Graph& graph, NamedTensors leaves) {
  const NamedTensors expected = reference::run(graph, leaves);
  const Graph packed = packedFor(graph, leaves);
  expectClose(reference::run(packed, leaves), expected, 1e-6);
  Ints rows;
  for (const Node* node : packed.nodes()) {
    if (node->op == Op::MatMul) rows.push_back(node->types[0].shape[0]);
  }
  return rows;
}

class Rows : public testing::Test {
 protected:
  Value layer(Value x) { return tanh(matmul(x, state(t.graph, "w" + std::to_string(x.id()), {DType::F32, {4, 4}}))); }

  /// With masks of 2, 3 and 4 tokens.
  NamedTensors leaves() const {
    NamedTensors values = randomLeaves(t.graph);
    for (int64_t i = 0; i < mask.size(); ++i) values.at("x1").setReal(i, i % kLength < 2 + i / kLength ? 1 : 0);
    return values;
  }

  TestGraph t;
  Value x = t.in({kExamples, kLength, 4});
  Value mask = t.in({kExamples, kLength, 1});
};

TEST(PackRows, TakesAMaskedSumOfPackedRows) {
  const Graph graph = parseGraph(R"(
    %x = input {name="x"} : f32[2,20,4]
    %mask = input {name="mask"} : f32[2,20,1]
    %w = state {name="w"} : f32[4,4]
    %rows = reshape %x : f32[40,4]
    %y = matmul %rows, %w
    %tokens = reshape %y : f32[2,20,4]
    %wide = broadcast %mask : f32[2,20,4]
    %kept = mul %tokens, %wide
    %pooled = reduce_sum %kept {axes=[1]}
    output "y" = %pooled)");
  NamedTensors leaves = randomLeaves(graph);
  for (int64_t i = 0; i < 40; ++i) leaves.at("mask").setReal(i, i % 20 < 3 ? 1 : 0);
  const Graph packed = packedFor(graph, leaves, 2);
  EXPECT_EQ(leaves.at("onnxfit::rows/0").integers(), (Ints{0, 1, 2, 20, 21, 22, 0, 0}));
  EXPECT_EQ(leaves.at("onnxfit::summands/0").integers(), (Ints{0, 0, 0, 1, 1, 1, -1, -1}));
  for (const Node* node : packed.nodes()) {
    EXPECT_TRUE(isLeaf(node->op) || isView(node->op) || node->types[0].size() <= 8 * 4) << toText(packed);
  }
  expectClose(reference::run(packed, leaves), reference::run(graph, leaves), 1e-6);
}

TEST_F(Rows, OnlyTheSlicedPositionIsComputed) {
  t.out(sliceAxis(layer(layer(x)), 1, 5, 1));
  EXPECT_EQ(rowsOfProducts(t.graph, leaves()), (Ints{8, 8}));
}

TEST_F(Rows, OnlyTheLookedUpRowsAreComputed) {
  t.out(gather(flatten(layer(x), 2), constant(t.graph, Ints{1, 22, 43}), 0));
  EXPECT_EQ(rowsOfProducts(t.graph, leaves()), Ints{8});
}

TEST_F(Rows, WhatComesBeforeAMixingOfPositionsStaysWhole) {
  t.out(layer(cumSum(layer(x), 1)) * mask);
  EXPECT_EQ(rowsOfProducts(t.graph, leaves()), (Ints{60, 16}));
}

TEST_F(Rows, AnotherReaderNeedsAllRows) {
  const Value y = layer(x);
  t.out(y * mask);
  t.out(y);
  EXPECT_EQ(rowsOfProducts(t.graph, leaves()), Ints{60});
}

TEST_F(Rows, PositionsMayComeFirst) {
  t.out(layer(moveAxis(x, 0, 1)) * moveAxis(mask, 0, 1));
  EXPECT_EQ(rowsOfProducts(t.graph, leaves()), Ints{16});
}

TEST_F(Rows, ALookupWithinRowsKeepsThemApart) {
  const Value indices = broadcast(constant(t.graph, Ints{3, 0}), {kExamples, kLength, 2});
  t.out(apply(Op::GatherAlong, {layer(x), indices}) * mask);
  EXPECT_EQ(rowsOfProducts(t.graph, leaves()), Ints{16});
}

// Several blocks of keys, of which the sequences share the first.
TEST(PackedAttention, MatchesTheOracleWithSharedKeysAndHoles) {
  constexpr int64_t kKeys = 330;
  constexpr int64_t kShared = 300;
  Tensor queries({DType::I64, {2, kKeys}});
  Tensor keys(queries.type());
  Tensor bias({DType::F32, {2, 1, kKeys, kKeys}});
  int64_t rows = 0;
  for (int64_t i = 0; i < keys.size(); ++i) {
    const int64_t position = i % kKeys;
    const bool isHole = position % 50 == 7;
    const bool isOwn = i < kKeys || position >= kShared;
    keys.setInteger(i, isHole ? -1 : isOwn ? rows++ : keys.integer(position));
    queries.setInteger(i, isOwn && position % 9 != 4 ? keys.integer(i) : -1);
    for (int64_t key = 0; key < kKeys; ++key)
      bias.setReal(i * kKeys + key, key > position || key % 50 == 7 ? -1e30 : 0);
  }
  TestGraph t;
  const Values qkv = {t.in({1, 2, rows + 3, 5}), t.in({1, 2, rows + 3, 5}), t.in({1, 2, rows + 3, 3})};
  const Value y = apply(Op::PackedAttention,
                        {qkv[0], qkv[1], qkv[2], constant(t.graph, queries), constant(t.graph, keys),
                         broadcast(constant(t.graph, bias), {2, 2, kKeys, kKeys})},
                        {{"scale", 0.4}, {"guarded", int64_t{0}}, {"shared", int64_t{1}}});
  t.out(y);
  for (const Value gradient : gradients(total(y * t.in(y.shape())), qkv)) t.out(gradient);
  expectCpuMatchesOracle(t.graph);
}

}  // namespace
}  // namespace onnxfit::test
