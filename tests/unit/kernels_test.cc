// The CPU's kernels against the oracle, at sizes that cross their tile and block edges.
#include <gmock/gmock.h>

#include "autodiff/gradients.h"
#include "ir/composites.h"
#include "support.h"

namespace onnxfit::test {
namespace {

/// Outputs `y`, and the gradients of a random projection of it with respect to all float Inputs so far.
void outWithGradients(TestGraph& t, Value y) {
  Values inputs;
  for (const Node* node : t.graph.nodes()) {
    if (node->op == Op::Input && isFloat(node->types[0].dtype)) inputs.push_back(node->result());
  }
  t.out(y);
  for (Value gradient : gradients(total(y * t.in(y.shape())), inputs)) {
    if (gradient) t.out(gradient);
  }
}

TEST(MatMulKernel, AnySizeTranspositionAndEpilogue) {
  Random random(0);
  const Ints sizes = {1, 2, 7, 16, 33, 49, 100};
  for (int round = 0; round < 48; ++round) {
    Ints mnk;
    for (int axis = 0; axis < 3; ++axis) mnk.push_back(sizes[between(random, 0, 6)]);
    mnk[round % 3] += round % 8 < 3 ? 800 : 0;
    TestGraph t;
    const auto operand = [&](int64_t rows, int64_t columns) {
      const int64_t kind = between(random, 0, 4);
      if (kind == 0) return sliceAxis(t.in({rows, 2 * columns}), 1, 2 * columns - 1, columns, -2);
      return kind < 3 ? t.in({rows, columns}) : transposeMatrix(t.in({columns, rows}));
    };
    const Value product = matmul(operand(mnk[0], mnk[2]), operand(mnk[2], mnk[1]));
    t.out(round % 2 == 0 ? product : maximum(product + t.in({mnk[1]}), operand(mnk[0], mnk[1])) * t.in({mnk[0], 1}));
    SCOPED_TRACE(toText(t.graph));
    expectCpuMatchesOracle(t.graph);
  }
}

// Threads cut a narrow block by its columns, and its epilogue then takes several rows that are not contiguous.
TEST(MatMulKernel, NarrowResultsThatThreadsShare) {
  for (const int64_t rows : {40, 97, 160}) {
    for (int64_t columns = 32; columns <= 256; columns += 32) {
      TestGraph t;
      const int64_t depth = ceilDiv(int64_t{1} << 18, rows * columns);
      t.out(maximum(matmul(t.in({rows, depth}), t.in({depth, columns})), t.in({columns})));
      SCOPED_TRACE(toText(t.graph));
      expectCpuMatchesOracle(t.graph);
    }
  }
}

TEST(CtcKernel, RepeatedShortAndEmptyRows) {
  TestGraph t;
  const Value labels = reshape(constant(t.graph, Ints{4, 4, 1, 4, 2, 3, -1, -1, -1, -1, -1, -1, 5, 5, 5, 5}), {4, 4});
  const Value frames = reshape(constant(t.graph, Ints{40, 2, 9, 7}), {4, 1});
  outWithGradients(t, apply(Op::Ctc, {t.in({4, 40, 5}), labels, frames}));
  expectCpuMatchesOracle(t.graph);
}

TEST(MatMulKernel, BatchesThatBroadcastAndTallMatrices) {
  TestGraph t;
  outWithGradients(t, matmul(t.in({3, 1, 20, 50}), transpose(t.in({50, 4, 30}), {1, 0, 2})));
  t.out(tanh(matmul(t.in({4500, 3}), t.in({3, 5}))));
  t.out(matmul(t.in({4, 0}), t.in({0, 5})));
  expectCpuMatchesOracle(t.graph);
}

TEST(AttentionKernel, ForwardAndBackwardWithMaskedRows) {
  for (const Ints& sizes : {Ints{1, 1, 1, 1}, Ints{70, 53, 20, 9}, Ints{9, 130, 64, 64}}) {
    for (const int64_t biasKeys : {sizes[1], int64_t{1}}) {
      TestGraph t;
      const auto heads = [&](int64_t tokens, int64_t depth) {
        return transpose(t.in({2, tokens, 3, depth}), {0, 2, 1, 3});
      };
      const Value bias = select(t.in({2, 1, sizes[0], 1}, DType::Bool), t.in({1, 3, 1, biasKeys}), -INFINITY);
      const Values operands = {heads(sizes[0], sizes[2]), heads(sizes[1], sizes[2]), heads(sizes[1], sizes[3]),
                               broadcast(bias, {2, 3, sizes[0], sizes[1]})};
      const Value y = apply(Op::Attention, operands, {{"scale", 0.3}, {"guarded", 1}});
      t.out(y);
      for (Value gradient : gradients(total(y * t.in(y.shape())), {operands[0], operands[1], operands[2]}))
        t.out(gradient + 1.0);
      expectCpuMatchesOracle(t.graph);
    }
  }
}

TEST(AttentionKernel, HeadsOfOneFeatureAtAnyStride) {
  TestGraph t;
  const auto heads = [&] { return transpose(t.in({1, 1, 9, 2}), {0, 3, 2, 1}); };
  const Values operands = {heads(), heads(), heads(), t.in({1, 2, 9, 9})};
  outWithGradients(t, transpose(apply(Op::Attention, operands, {{"scale", 1.0}, {"guarded", 0}}), {0, 3, 2, 1}));
  expectCpuMatchesOracle(t.graph);
}

TEST(RowKernels, SoftmaxNormAndCrossEntropy) {
  for (const Shape& shape : {Shape{3, 5}, Shape{700, 67}, Shape{2, 3001}}) {
    for (int kind = 0; kind < 4; ++kind) {
      TestGraph t;
      const Value x = t.in(shape)*3.0;
      if (kind == 0) outWithGradients(t, softmax(x, 1));
      if (kind == 1) outWithGradients(t, layerNorm(x + 10.0, t.in({shape[1]}), t.in({shape[1]}), 1, 1e-5));
      if (kind == 2) outWithGradients(t, crossEntropy(x, t.in({shape[0]}, DType::I64)));
      if (kind == 3) outWithGradients(t, gelu(x, false) + gelu(-x, true));
      expectCpuMatchesOracle(t.graph);
    }
  }
}

TEST(WindowKernels, ConvolutionsPoolsAndBatchNorm) {
  Random random(0);
  for (int round = 0; round < 18; ++round) {
    const int64_t groups = Ints{1, 2, 6}[round / 3 % 3];
    Shape x = {2, 6};
    Shape y = {2, 18};
    Shape window;
    Ints strides;
    Ints dilations;
    Ints padding;
    for (int axis = 0; axis <= round % 3; ++axis) {
      window.push_back(between(random, 1, 3));
      strides.push_back(between(random, 1, 2));
      dilations.push_back(between(random, 1, 2));
      padding.push_back(between(random, 0, window.back() - 1));
      x.push_back(between(random, 5, 7));
      y.push_back((x.back() + 2 * padding.back() - (window.back() - 1) * dilations.back() - 1) / strides.back() + 1);
    }
    Attributes attributes = {{"strides", strides}, {"dilations", dilations}, {"padding", padding}, {"groups", groups}};
    TestGraph t;
    const Value image = t.in(x);
    const Value convolved =
        apply(Op::Conv, {image, t.in(joined({18, 6 / groups}, window))}, attributes, {{DType::F32, y}});
    const Shape channel = replaced(Shape(y.size(), 1), 1, 18);
    const Value normalised = apply(Op::BatchNorm, {convolved, t.in(channel), t.in(channel)}, {{"epsilon", 1e-3}});
    attributes.set("window", window);
    const Value pooled =
        apply(round % 2 == 0 ? Op::MaxPool : Op::SumPool, {image}, attributes, {{DType::F32, replaced(y, 1, 6)}});
    outWithGradients(t, concat({normalised, pooled}, 1));
    SCOPED_TRACE(toText(t.graph));
    expectCpuMatchesOracle(t.graph, 1e-4);
  }
}

TEST(GatherKernels, EveryAxisWithRepeatsAndIndicesOutOfRange) {
  for (int64_t axis = 0; axis < 3; ++axis) {
    TestGraph t;
    outWithGradients(t, gather(t.in({5, 6, 40}), t.in({30, 9}, DType::I64), axis));
    t.out(gather(t.in({5, 6, 3}, DType::Bool), t.in({}, DType::I64), axis));
    expectCpuMatchesOracle(t.graph);
  }
}

TEST(GatherKernels, ACheckedIndexOutOfRangeIsAnError) {
  TestGraph t;
  t.graph.setOrigin("the table");
  t.out(wrapIndices(t.in({2}, DType::I64), 5));
  const NamedTensors leaves = {{"x0", Tensor::ofInts({DType::I64, {2}}, {-5, 5})}};
  EXPECT_THAT(rejectionOf([&] { runOnCpu(t.graph, leaves); }),
              testing::HasSubstr("index 5 is outside the 5 rows of the table"));
}

TEST(AxisKernels, ReductionsOverEverySetOfAxes) {
  for (const DType dtype : {DType::F32, DType::I64}) {
    TestGraph t;
    const Value x = t.in({9, 130, 70}, dtype);
    for (const Ints& axes : {Ints{0}, Ints{1}, Ints{2}, Ints{0, 1}, Ints{0, 2}, Ints{1, 2}, Ints{0, 1, 2}}) {
      t.out(sum(x, axes));
      t.out(sum(abs(transpose(x, {2, 0, 1})), axes));
      t.out(reduce(axes.size() == 1 ? Op::ReduceMin : Op::ReduceMax, x, axes));
    }
    t.out(reduce(Op::ReduceProd, x, {0}));
    t.out(argMax(x, 1));
    t.out(cumSum(x, 1));
    expectCpuMatchesOracle(t.graph);
  }
}

TEST(ElementwiseKernels, IntegersComparisonsAndCasts) {
  using enum Op;
  for (const DType dtype : {DType::I32, DType::I64, DType::F32}) {
    TestGraph t;
    const Value a = t.in({37}, dtype);
    const Value b = t.in({37}, dtype);
    for (const Op op : {Add, Sub, Mul, Div, Rem, Max, Min, Pow, Equal, Less, LessEqual}) t.out(elementwise(op, a, b));
    for (const DType to : {DType::Bool, DType::I8, DType::U8, DType::I32, DType::I64, DType::F32})
      t.out(cast(a * 3.0, to));
    t.out(select(logicalNot(less(a, b)) | t.in({37}, DType::Bool), -a, abs(b)));
    expectCpuMatchesOracle(t.graph);
  }
}

TEST(RandomKernel, DrawsWhatTheOracleDraws) {
  TestGraph t;
  t.out(apply(Op::Random, {t.in({2}, DType::I64)}, {{"stream", 7}, {"per_example", 1000}}, {{DType::F32, {50, 1000}}}));
  expectCpuMatchesOracle(t.graph, 0);
}

}  // namespace
}  // namespace onnxfit::test
