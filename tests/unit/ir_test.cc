#include <gmock/gmock.h>

#include <cmath>

#include "base/error.h"
#include "ir/verify.h"
#include "reference/oracle.h"
#include "support.h"

namespace onnxfit::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(ShortFloats, RoundToNearestEvenAndOverflowToInfinity) {
  EXPECT_EQ(toFloat16(1.0), 0x3c00);
  EXPECT_EQ(toFloat16(-2.5), 0xc100);
  EXPECT_EQ(toFloat16(1 + 0x1p-11), 0x3c00);
  EXPECT_EQ(toFloat16(1 + 0x3p-11), 0x3c02);
  EXPECT_EQ(toFloat16(0x1p-24), 0x0001);
  EXPECT_EQ(toFloat16(65519), 0x7bff);
  EXPECT_EQ(toFloat16(65520), 0x7c00);
  EXPECT_EQ(toFloat16(1e300), 0x7c00);
  EXPECT_EQ(toBFloat16(1 + 0x3p-8), 0x3f82);
}

TEST(ShortFloats, EveryValueSurvivesARoundTrip) {
  for (int bits = 0; bits <= 0xffff; ++bits) {
    ASSERT_TRUE(std::isnan(fromFloat16(bits)) || toFloat16(fromFloat16(bits)) == bits) << bits;
    ASSERT_TRUE(std::isnan(fromBFloat16(bits)) || toBFloat16(fromBFloat16(bits)) == bits) << bits;
  }
}

TEST(Shapes, ImpossibleOnesAreRejected) {
  EXPECT_THAT(rejectionOf([] { elementCount({1 << 30, 1 << 30, 1 << 30}); }), HasSubstr("not a possible shape"));
  EXPECT_THAT(rejectionOf([] { elementCount({3, -1}); }), HasSubstr("not a possible shape"));
}

TEST(Text, PrintsWhatItParsed) {
  const std::string text = R"(%0 = input {name="a \"b\""} : f32[2,3]
%1 = state {name="w"} : f32[2,3]
%2 = constant {value=f32[1,3](0.1, -inf, 1e+20)} : f32[1,3]
%3, %4, %5 = layer_norm %0, %2, %2 {epsilon=1e-05} : f32[2,3], f32[2,1], f32[2,1]
%6 = fused %3, %1 {body={
  %0 = input {name="0"} : f32[2,3]
  %1 = input {name="1"} : f32[2,3]
  %2 = add %0, %1 : f32[2,3]
  output "0" = %2
}} : f32[2,3]
%7 = reduce_sum %6 {axes=[0,1]} : f32[1,1]
output "y" = %7
update "w" = %6
)";
  EXPECT_EQ(toText(parseGraph(text)), text);
}

TEST(Text, ErrorsGiveTheLine) {
  EXPECT_THAT(rejectionOf([] { parseGraph("%a = input {name=\"a\"} : f32[2]\n%b = neg %c"); }), HasSubstr("line 2"));
  EXPECT_THAT(rejectionOf([] { parseGraph("%a = input {name=\"a\"} : f32[2]\n%b = neg %a : f32[3]"); }),
              HasSubstr("expected the type f32[2]"));
}

TEST(ShapeRules, NameThePrimitiveAndTheActualTypes) {
  TestGraph t;
  const Values operands = {t.in({2, 3}), t.in({4, 5})};
  EXPECT_THAT(rejectionOf([&] { apply(Op::MatMul, operands); }), HasSubstr("matmul needs [..., M, K] and [..., K, N]"));
  EXPECT_THAT(rejectionOf([&] { apply(Op::Add, operands); }), HasSubstr("but got f32[2,3], f32[4,5]"));
  EXPECT_THAT(rejectionOf([&] { sliceAxis(operands[0], 1, 2, 2); }), HasSubstr("a range inside the tensor"));
}

TEST(Verifier, CatchesWhatShapeRulesCannot) {
  EXPECT_THROW(verify(parseGraph(R"(%w = state {name="w"} : f32[2]
                                    %s = reduce_sum %w {axes=[0]}
                                    update "w" = %s)")),
               Error);
  EXPECT_THROW(verify(parseGraph(R"(%a = input {name="x"} : f32[2]
                                    %b = input {name="x"} : f32[3])")),
               Error);
  TestGraph t;
  TestGraph other;
  t.out(other.in({2}));
  EXPECT_THROW(verify(t.graph), Error);
}

TEST(Graph, EqualNodesAreOne) {
  TestGraph t;
  const Value x = t.in({2, 3});
  EXPECT_EQ(exp(x) + 1.0, exp(x) + 1.0);
  EXPECT_NE(sum(x, {0}), sum(x, {1}));
  EXPECT_EQ(transposeMatrix(transposeMatrix(x)), x);
}

std::vector<double> valuesOf(const std::string& nodes) {
  return reference::run(parseGraph(nodes + "\noutput \"y\" = %y"), {}).at("y").reals();
}

TEST(Oracle, AgreesWithArithmeticByHand) {
  const std::string matrix = "%m = constant {value=f32[2,2](1, 2, 3, 4)}\n";
  EXPECT_THAT(valuesOf(matrix + "%y = matmul %m, %m"), ElementsAre(7, 10, 15, 22));
  EXPECT_THAT(valuesOf(matrix + "%y = cum_sum %m {axis=0}"), ElementsAre(1, 2, 4, 6));
  EXPECT_THAT(valuesOf(matrix + "%y = slice %m {start=[0,1], step=[1,-1]} : f32[2,2]"), ElementsAre(2, 1, 4, 3));
  const std::string indices = "%i = constant {value=i64[3](1, 7, 1)}\n%g = gather %m, %i {axis=0}\n";
  EXPECT_THAT(valuesOf(matrix + indices + "%y = copy %g"), ElementsAre(3, 4, 0, 0, 3, 4));
  EXPECT_THAT(valuesOf(matrix + indices + "%y = scatter_add %m, %i, %g {axis=0}"), ElementsAre(1, 2, 9, 12));
  EXPECT_THAT(valuesOf(R"(%x = constant {value=f32[1,1,4](1, 2, 3, 4)}
                          %w = constant {value=f32[1,1,2](10, 1)}
                          %y = conv %x, %w {strides=[2], dilations=[1], padding=[1], groups=1} : f32[1,1,3])"),
              ElementsAre(1, 23, 40));
}

}  // namespace
}  // namespace onnxfit::test
