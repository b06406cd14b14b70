// Gathers, scatters and what they fuse into: the passes, and the CPU's kernels against the oracle.
#include <gmock/gmock.h>

#include "autodiff/gradients.h"
#include "passes/passes.h"
#include "reference/oracle.h"
#include "support.h"

namespace onnxfit::test {
namespace {

bool always(const Node& /*node*/) { return true; }
Graph fuseAllLookups(const Graph& graph) { return fuseLookups(graph, always); }

/// A third are one row, and a few lie outside the table on either side.
Value skewedIndices(TestGraph& t, const Shape& shape, int64_t rows) {
  Random random(t.graph.valueCount());
  Ints indices(elementCount(shape));
  for (int64_t& index : indices) index = between(random, 0, 2) == 0 ? rows / 2 : between(random, -2, rows + 1);
  // The input keeps them from being folded.
  return constant(t.graph, Tensor::ofInts({DType::I64, shape}, indices)) + t.in({}, DType::I64) * 0.0;
}

void lookupsWithGradients(TestGraph& t, Value y, const Values& tables) {
  t.out(y);
  for (Value gradient : gradients(total(y * t.in(y.shape())), tables)) t.out(gradient);
}

TEST(Unique, ListsTheDistinctIndicesAndTheirPlaces) {
  TestGraph t;
  const Node& unique = t.graph.add(Op::Unique, {t.in({2, 3}, DType::I64)}, {{"size", 9}, {"capacity", 4}});
  for (Value result : unique.results()) t.out(result);
  const NamedTensors leaves = {{"x0", Tensor::ofInts({DType::I64, {2, 3}}, {7, -1, 2, 9, 7, 0})}};
  for (const NamedTensors& results : {reference::run(t.graph, leaves), runOnCpu(t.graph, leaves)}) {
    EXPECT_EQ(results.at("y0").integers(), (Ints{0, 2, 7, -1}));
    EXPECT_EQ(results.at("y1").integers(), (Ints{2, -1, 1, -1, 2, 0}));
  }
}

TEST(Unique, SortsIndicesOfAnyNumberOfDigits) {
  for (const int64_t size : Ints{1, 2, 2048, 2049, 5'000'000, int64_t{1} << 40}) {
    TestGraph t;
    const Attributes attributes = {{"size", size}, {"capacity", std::min<int64_t>(size, 900)}};
    for (Value result : t.graph.add(Op::Unique, {skewedIndices(t, {900}, size)}, attributes).results()) t.out(result);
    expectCpuMatchesOracle(t.graph, 0);
  }
}

TEST(ScatterKernels, EveryStrategyOnSkewedIndicesGivesBitsThatIgnoreTheThreads) {
  for (const Shape& shape : {Shape{1, 3000, 70}, Shape{1, 2, 70}, Shape{2, 50, 33}, Shape{7, 50, 1}}) {
    for (const int64_t scratch : {0, 1 << 30}) {
      TestGraph t;
      const Value indices = skewedIndices(t, {2100}, shape[1]);
      const Value updates = t.in(replaced(shape, 1, 2100));
      const Attributes attributes = {{"axis", 1}, {"scratch", scratch}};
      t.out(gather(t.in(shape), indices, 1));
      t.out(apply(Op::ScatterAdd, {t.in(shape), indices, updates}, attributes));
      t.out(apply(Op::ScatterAdd, {full(t.graph, {DType::F32, shape}, 0), indices, updates}, attributes));
      for (const char* combine : {"last", "max"}) t.out(scatter(t.in(shape), indices, updates, 1, combine));
      expectCpuMatchesOracle(t.graph);
      EXPECT_EQ(runOnCpu(t.graph, randomLeaves(t.graph), 1), runOnCpu(t.graph, randomLeaves(t.graph), 4));
    }
  }
}

TEST(FuseLookups, MakesABagOfASumOfWeightedRows) {
  expectRewrite(fuseAllLookups, R"(
    %base = input {name="base"} : f32[2,3]
    %bags = input {name="bags"} : i64[4]
    %table = state {name="table"} : f32[5,3]
    %ids = input {name="ids"} : i64[4]
    %weights = input {name="weights"} : f32[4,1]
    %rows = gather %table, %ids {axis=0}
    %factors = broadcast %weights : f32[4,3]
    %weighted = mul %rows, %factors
    %y = scatter_add %base, %bags, %weighted {axis=0}
    output "y" = %y)",
                R"(
    %base = input {name="base"} : f32[2,3]
    %bags = input {name="bags"} : i64[4]
    %table = state {name="table"} : f32[5,3]
    %ids = input {name="ids"} : i64[4]
    %weights = input {name="weights"} : f32[4,1]
    %flat = reshape %weights : f32[4]
    %y = bag_sum %base, %bags, %table, %ids, %flat {axis=0}
    output "y" = %y)");
}

TEST(FuseLookups, BagsStoreNoRowsInEitherDirection) {
  for (const int64_t bags : {3, 300}) {
    for (int kind = 0; kind < 4; ++kind) {
      TestGraph t;
      const Value table = t.in({40, 37});
      const bool isRagged = kind >= 2;
      const Shape ids = isRagged ? Shape{bags * 9} : Shape{bags, 9};
      Value rows = gather(table, skewedIndices(t, ids, 40), 0);
      if (kind % 2 == 1) rows = t.in(joined(ids, {1})) * rows;
      const Value zeros = full(t.graph, {DType::F32, {bags, 37}}, 0);
      lookupsWithGradients(t, isRagged ? scatterAdd(zeros, skewedIndices(t, ids, bags), rows, 0) : mean(rows, {1}),
                           {table});
      const Graph fused = fuseAllLookups(t.graph);
      EXPECT_EQ(countNodes(fused, Op::BagSum), 2) << toText(fused);
      EXPECT_EQ(countNodes(fused, Op::Gather) + countNodes(fused, Op::ScatterAdd), 0);
      forEachInstructionSet([&] { expectCpuMatchesOracle(t.graph); });
    }
  }
}

TEST(FuseLookups, LeavesRowsThatHaveAnotherReaderOrAreSummedAcross) {
  TestGraph t;
  const Value shared = gather(t.in({5, 3}), t.in({2, 4}, DType::I64), 0);
  t.out(sum(shared, {1}));
  t.out(shared);
  t.out(sum(gather(t.in({5, 3}), t.in({2, 4}, DType::I64), 0), {1, 2}));
  t.out(sum(gather(t.in({5, 3}), t.in({2, 4}, DType::I64), 0) * t.in({3}), {1}));
  EXPECT_EQ(countNodes(fuseAllLookups(t.graph), Op::BagSum), 0);
}

TEST(FuseLookups, ConcatenatedLookupsWriteStraightIntoTheResult) {
  TestGraph t;
  const Values tables = {t.in({9, 20}), t.in({700, 20}), t.in({30, 20})};
  Values parts;
  for (Value table : tables) parts.push_back(unsqueeze(gather(table, skewedIndices(t, {600}, table.dim(0)), 0), 1));
  parts.push_back(transpose(t.in({20, 2, 600}), {2, 1, 0}));
  lookupsWithGradients(t, concat(parts, 1), tables);
  EXPECT_EQ(countNodes(fuseAllLookups(t.graph), Op::GatherConcat), 1);
  expectCpuMatchesOracle(t.graph);
}

TEST(FuseScatters, AnUpdateSpreadsItsGradientOutByItself) {
  for (const Shape& shape : {Shape{900, 1}, Shape{1200, 67}, Shape{60, 2500}, Shape{3, 400, 16}}) {
    TestGraph t;
    const Shape matrix = {elementCount(shape) / shape.back(), shape.back()};
    const Value rows = sliceAxis(t.in({50, matrix[1] + 3}), 1, 2, matrix[1]);
    const Value zeros = full(t.graph, {DType::F32, matrix}, 0);
    const Value g = reshape(scatterAdd(zeros, skewedIndices(t, {50}, matrix[0]), rows, 0), shape);
    const Value m = t.in({}) * state(t.graph, "m", g.type()) + g * g;
    const Value w = state(t.graph, "w", g.type());
    const Value isFixed = t.in(replaced(shape, g.rank() - 1, 1), DType::Bool);
    t.graph.updates = {{"m", m}, {"w", select(isFixed, w, w - m)}};
    const Graph fused = fuseScatters(fuse(t.graph, always), always);
    EXPECT_EQ(countNodes(fused, Op::ScatterFused), 1);
    const NamedTensors leaves = randomLeaves(t.graph);
    expectClose(reference::run(fused, leaves), reference::run(t.graph, leaves), 1e-6);
    expectCpuMatchesOracle(t.graph);
  }
}

}  // namespace
}  // namespace onnxfit::test
