#include "passes/passes.h"

#include <gtest/gtest.h>

#include "ir/composites.h"
#include "reference/oracle.h"
#include "support.h"

namespace onnxfit::test {
namespace {

/// The rows of each matmul after the pass, which must change no result.
Ints rowsOfProducts(const Graph& graph) {
  const Graph hoisted = hoistSlices(graph);
  const NamedTensors leaves = randomLeaves(graph);
  expectClose(reference::run(hoisted, leaves), reference::run(graph, leaves), 0);
  Ints rows;
  for (const Node* node : hoisted.nodes()) {
    if (node->op == Op::MatMul) rows.push_back(node->types[0].shape[0]);
  }
  return rows;
}

/// A transformer's last layer on 3 examples of 10 tokens, with a sum over the tokens in place of attention.
Value lastLayer(TestGraph& t) {
  const auto linear = [&](Value x, int64_t width) { return matmul(x, t.in({x.dim(-1), width})) + t.in({width}); };
  const Value x = linear(t.in({3, 10, 4}), 4);
  const Value attended = x + linear(cumSum(x, 1), 4) * t.in({1, 10, 1});
  const Value normal = layerNorm(attended, t.in({4}), t.in({4}), 2, 1e-5);
  return select(t.in({3, 10, 4}, DType::Bool), linear(gelu(linear(normal, 6), false), 4), 0.0) + attended;
}

TEST(HoistSlices, MovesASliceAheadOfAProduct) {
  expectRewrite(hoistSlices, R"(
    %x = input {name="x"} : f32[8,3]
    %w = input {name="w"} : f32[3,5]
    %product = matmul %x, %w
    %tokens = reshape %product : f32[2,4,5]
    %y = tanh %tokens
    %one = slice %y {start=[0,1,0], step=[1,1,1]} : f32[2,1,5]
    output "y" = %one)",
                R"(
    %x = input {name="x"} : f32[8,3]
    %w = input {name="w"} : f32[3,5]
    %tokens = reshape %x : f32[2,4,3]
    %one = slice %tokens {start=[0,1,0], step=[1,1,1]} : f32[2,1,3]
    %rows = reshape %one : f32[2,3]
    %product = matmul %rows, %w
    %kept = reshape %product : f32[2,1,5]
    %y = tanh %kept
    output "y" = %y)");
}

TEST(HoistSlices, StopsWhereTokensMix) {
  TestGraph t;
  t.out(sliceAxis(lastLayer(t), 1, 7, 2));
  EXPECT_EQ(rowsOfProducts(t.graph), (Ints{30, 6, 6, 6}));
}

TEST(HoistSlices, LeavesWhatIsNeededOtherwiseOrNotCutInRows) {
  const std::vector<std::function<Values(Value)>> readers = {
      [](Value y) {
        return Values{sliceAxis(y, 1, 0, 1), y};
      },
      [](Value y) {
        return Values{sliceAxis(y, 1, 0, 1), sliceAxis(y, 1, 1, 1)};
      },
      [](Value y) { return Values{sliceAxis(y, 1, 0, 3, 2)}; },
      [](Value y) { return Values{sliceAxis(y, 1, 0, 9)}; },
      [](Value y) { return Values{sliceAxis(y, 2, 0, 1)}; },
      [](Value y) {
        return Values{sliceAxis(reshape(y, {3, 8, 5}), 1, 0, 1)};
      },
  };
  for (const auto& read : readers) {
    TestGraph t;
    for (Value value : read(lastLayer(t))) t.out(value);
    EXPECT_EQ(rowsOfProducts(t.graph), Ints(4, 30));
  }
}

TEST(HoistSlices, LeavesAMatrixThatIsAlsoTheOtherOperand) {
  TestGraph t;
  const Value square = matmul(t.in({6, 2}), t.in({2, 6}));
  t.out(sliceAxis(reshape(matmul(square, square), {2, 3, 6}), 1, 2, 1));
  EXPECT_EQ(rowsOfProducts(t.graph), (Ints{6, 2}));
}

}  // namespace
}  // namespace onnxfit::test
