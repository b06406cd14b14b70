#include <gtest/gtest.h>

#include <numbers>

#include "ir/composites.h"
#include "passes/passes.h"
#include "reference/oracle.h"
#include "support.h"

namespace onnxfit::test {
namespace {

TEST(Simplify, FoldsConstantsButNeverAState) {
  expectRewrite(simplify, R"(
    %w = state {name="w"} : f32[2]
    %c = constant {value=f32[2](1, 4)}
    %r = sqrt %c
    %n = neg %w
    %y = mul %n, %r
    output "y" = %y)",
                R"(
    %w = state {name="w"} : f32[2]
    %r = constant {value=f32[2](1, 2)}
    %n = neg %w
    %y = mul %n, %r
    output "y" = %y)");
}

TEST(Simplify, AProductOverNothingIsZero) {
  expectRewrite(simplify, R"(
    %a = input {name="a"} : f32[1,0]
    %b = input {name="b"} : f32[0,1]
    %y = matmul %a, %b
    output "y" = %y)",
                R"(
    %zero = constant {value=f32[](0)}
    %y = reshape %zero : f32[1,1]
    output "y" = %y)");
}

TEST(Simplify, ASumOfEqualNumbersIsAProduct) {
  expectRewrite(simplify, R"(
    %c = constant {value=f32[1,1](0.5)}
    %b = broadcast %c : f32[2,70000]
    %y = reduce_sum %b {axes=[0,1]}
    output "y" = %y)",
                R"(
    %c = constant {value=f32[](70000)}
    %y = reshape %c : f32[1,1]
    output "y" = %y)");
}

TEST(Simplify, ComputesBeforeBroadcasting) {
  expectRewrite(simplify, R"(
    %x = input {name="x"} : f32[1,3]
    %b = broadcast %x : f32[4,3]
    %y = exp %b
    output "y" = %y)",
                R"(
    %x = input {name="x"} : f32[1,3]
    %e = exp %x
    %y = broadcast %e : f32[4,3]
    output "y" = %y)");
}

TEST(Simplify, JoinsTheGradientsOfSlicesInAnyOrderUnlessTheyOverlap) {
  expectRewrite(simplify, R"(
    %a = input {name="a"} : f32[2]
    %b = input {name="b"} : f32[3]
    %first = pad %a {start=[0], step=[1]} : f32[7]
    %last = pad %a {start=[5], step=[1]} : f32[7]
    %ends = add %last, %first
    %middle = pad %b {start=[2], step=[1]} : f32[7]
    %all = add %ends, %middle
    %y = add %all, %last
    output "y" = %y)",
                R"(
    %a = input {name="a"} : f32[2]
    %b = input {name="b"} : f32[3]
    %last = pad %a {start=[5], step=[1]} : f32[7]
    %all = concat %a, %b, %a {axis=0}
    %y = add %all, %last
    output "y" = %y)");
}

TEST(Simplify, JoinsTheGradientsOfASplit) {
  expectRewrite(simplify, R"(
    %a = input {name="a"} : f32[2]
    %b = input {name="b"} : f32[3]
    %pa = pad %a {start=[0], step=[1]} : f32[5]
    %pb = pad %b {start=[2], step=[1]} : f32[5]
    %y = add %pb, %pa
    output "y" = %y)",
                R"(
    %a = input {name="a"} : f32[2]
    %b = input {name="b"} : f32[3]
    %y = concat %a, %b {axis=0}
    output "y" = %y)");
}

TEST(Decompose, ReplacesOnlyWhatHasNoKernel) {
  const auto pass = [](const Graph& graph) {
    return decomposeUnless(graph, [](const Node& node) { return node.op == Op::Softmax; });
  };
  expectRewrite(pass, R"(
    %x = input {name="x"} : f32[2,3]
    %p = softmax %x
    %y = softmax_grad %p, %x
    output "y" = %y)",
                R"(
    %x = input {name="x"} : f32[2,3]
    %p = softmax %x
    %m = mul %p, %x
    %s = reduce_sum %m {axes=[1]}
    %b = broadcast %s : f32[2,3]
    %d = sub %x, %b
    %y = mul %p, %d
    output "y" = %y)");
}

TEST(SinkReshapes, BringsElementwiseWorkNextToItsMatmul) {
  expectRewrite(sinkReshapes, R"(
    %a = input {name="a"} : f32[6,6]
    %m = matmul %a, %a
    %r = reshape %m : f32[2,3,6]
    %t = tanh %r
    %y = reshape %t : f32[6,6]
    output "y" = %y)",
                R"(
    %a = input {name="a"} : f32[6,6]
    %m = matmul %a, %a
    %y = tanh %m
    output "y" = %y)");
}

Graph fuseAll(const Graph& graph) {
  return fuse(graph, [](const Node& /*node*/) { return true; });
}

TEST(Fuse, MakesAnEpilogueThatKeepsWhatOthersNeed) {
  expectRewrite(fuseAll, R"(
    %a = input {name="a"} : f32[2,2]
    %m = matmul %a, %a
    %s = add %m, %a
    %y = tanh %s
    %z = softmax %s
    output "y" = %y
    output "z" = %z)",
                R"(
    %a = input {name="a"} : f32[2,2]
    %s, %y = fused %a, %a, %a {body={
      %0 = input {name="0"} : f32[2,2]
      %1 = input {name="1"} : f32[2,2]
      %m = matmul %0, %1
      %2 = input {name="2"} : f32[2,2]
      %s = add %m, %2
      %y = tanh %s
      output "0" = %s
      output "1" = %y
    }}
    %z = softmax %s
    output "y" = %y
    output "z" = %z)");
}

TEST(Fuse, NeverJoinsAcrossAValueThatNeedsTheWholeGroup) {
  expectRewrite(fuseAll, R"(
    %x = input {name="x"} : f32[2,3]
    %e = exp %x
    %s = reduce_sum %e {axes=[1]}
    %b = broadcast %s : f32[2,3]
    %y = div %e, %b
    output "y" = %y)",
                R"(
    %x = input {name="x"} : f32[2,3]
    %e, %s = fused %x {body={
      %0 = input {name="0"} : f32[2,3]
      %e = exp %0
      %s = reduce_sum %e {axes=[1]}
      output "0" = %e
      output "1" = %s
    }}
    %b = broadcast %s : f32[2,3]
    %y = div %e, %b
    output "y" = %y)");
}

TEST(Fuse, RepeatsCheapWorkOnOneTensorAndSharesItsSums) {
  expectRewrite(fuseAll, R"(
    %x = input {name="x"} : f32[2,3]
    %k = input {name="k"} : f32[1,3]
    %b = broadcast %k : f32[2,3]
    %d = sub %x, %b
    %r = max %d, %b
    %s = reduce_sum %r {axes=[0]}
    %q = mul %r, %r
    %t = reduce_sum %q {axes=[0]}
    %w = broadcast %t : f32[2,3]
    %y = div %r, %w
    output "s" = %s
    output "y" = %y)",
                R"(
    %x = input {name="x"} : f32[2,3]
    %k = input {name="k"} : f32[1,3]
    %b = broadcast %k : f32[2,3]
    %s, %t = fused %x, %b {body={
      %0 = input {name="0"} : f32[2,3]
      %1 = input {name="1"} : f32[2,3]
      %d = sub %0, %1
      %r = max %d, %1
      %s = reduce_sum %r {axes=[0]}
      %q = mul %r, %r
      %t = reduce_sum %q {axes=[0]}
      output "0" = %s
      output "1" = %t
    }}
    %w = broadcast %t : f32[2,3]
    %y = fused %x, %b, %w {body={
      %0 = input {name="0"} : f32[2,3]
      %1 = input {name="1"} : f32[2,3]
      %d = sub %0, %1
      %r = max %d, %1
      %2 = input {name="2"} : f32[2,3]
      %y = div %r, %2
      output "0" = %y
    }}
    output "s" = %s
    output "y" = %y)");
}

/// How many composites of this kind the pass finds. It must not change the results.
int countRecognised(const Graph& graph, Op op) {
  const Graph result = recognise(simplify(graph));
  const NamedTensors leaves = randomLeaves(graph);
  expectClose(reference::run(result, leaves), reference::run(graph, leaves), 1e-6);
  return countNodes(result, op);
}

TEST(Recognise, FindsGeluInAnySpellingButNotALookAlike) {
  TestGraph t;
  const Value a = t.in({4});
  const Value b = t.in({4}) * t.in({4});
  const Value c = t.in({4});
  const Value d = t.in({4});
  t.out(a * (erf(a / std::numbers::sqrt2) + 1.0) * 0.5);
  t.out((0.5 * b) * (1.0 + tanh(0.7978845608 * (b + 0.044715 * pow(b, 3.0)))));
  t.out(c * (0.5 * (1.0 + tanh(c * 0.7978845608 * (1.0 + 0.044715 * c * c)))));
  t.out(d * (erf(d / 1.4) + 1.0) * 0.5);
  EXPECT_EQ(countRecognised(t.graph, Op::Gelu), 3);
}

TEST(Recognise, FindsLayerNormOnlyOverTheLastAxis) {
  for (const int64_t axis : {2, 1}) {
    TestGraph t;
    const Value x = t.in({2, 4, 4});
    const Value centred = x - mean(x, {axis});
    t.out(centred / sqrt(mean(pow(centred, 2.0), {axis}) + 1e-5) * t.in({4}) + t.in({4}));
    EXPECT_EQ(countRecognised(t.graph, Op::LayerNorm), axis == 2 ? 1 : 0);
    EXPECT_EQ(countRecognised(t.graph, Op::Mul), axis == 2 ? 0 : 2);
  }
}

TEST(Recognise, FindsAttentionWithScaledOperandsMasksAndAGuard) {
  TestGraph t;
  const Value scores = matmul(t.in({2, 2, 5, 3}) * 0.5, transposeMatrix(t.in({2, 2, 2, 3})) * 0.5) / 3.0;
  const Value weights = softmax(select(t.in({2, 1, 5, 2}, DType::Bool), scores + t.in({2, 1, 1, 2}), -INFINITY), 3);
  t.out(matmul(select(isNaN(weights), 0.0, weights), t.in({2, 2, 2, 4})));
  EXPECT_EQ(countRecognised(t.graph, Op::Attention), 1);
  EXPECT_EQ(countRecognised(t.graph, Op::MatMul), 0);
}

}  // namespace
}  // namespace onnxfit::test
