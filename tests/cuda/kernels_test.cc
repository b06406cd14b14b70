// The CUDA back end against the oracle, at sizes that reach every path of its kernels. A test is one graph with many
// outputs, because each graph is a call of the compiler.
#include <gmock/gmock.h>

#include <cfloat>
#include <cmath>

#include "backends/cuda/backend.h"
#include "backends/cuda/lowering.h"
#include "graph_grower.h"
#include "ir/attention.h"
#include "ir/rewrite.h"
#include "passes/passes.h"
#include "phases.h"
#include "reference/oracle.h"
#include "runtime/executable.h"

namespace onnxfit::test {
namespace {

constexpr std::array kAllDTypes = {DType::Bool, DType::I8,  DType::I16, DType::I32,  DType::I64, DType::U8, DType::U16,
                                   DType::U32,  DType::U64, DType::F16, DType::BF16, DType::F32, DType::F64};

/// The second run is a replay, and finds the first one's leavings in the arena.
NamedTensors runTwice(const Graph& step, Backend& backend, const NamedTensors& leaves) {
  Workspace workspace(backend);
  Executable executable(step, workspace);
  std::array<NamedTensors, 2> results;
  for (NamedTensors& result : results) {
    for (const Node* node : step.nodes()) {
      if (node->op == Op::State)
        workspace.write(node->attributes.text("name"), leaves.at(node->attributes.text("name")));
    }
    result = executable(leaves);
    for (const NamedValue& update : step.updates) result[update.name] = workspace.read(update.name);
  }
  EXPECT_TRUE(results[0] == results[1]) << "two runs differ in their bits";
  return results[1];
}

void expectMatchesOracle(const Graph& graph, double tolerance = 2e-5, NamedTensors leaves = {}) {
  leaves.merge(randomLeaves(graph));
  const std::unique_ptr<Backend> backend = makeCudaBackend();
  const Graph step = optimiseStep(optimiseForward(withoutDeadNodes(graph), *backend), *backend);
  expectClose(runTwice(step, *backend, leaves), reference::run(graph, leaves), tolerance);
}

/// Returns how many nodes were left to the libraries in bfloat16.
int expectMatchesOracleInBFloat16(const Graph& graph, const char* mark = "rounded", int64_t mostBytes = 1 << 30) {
  const NamedTensors leaves = randomLeaves(graph);
  const std::unique_ptr<Backend> backend = makeCudaBackend(true, mostBytes);
  const Graph step = optimiseStep(withoutDeadNodes(graph), *backend, Factors::BFloat16);
  expectClose(runTwice(step, *backend, leaves), reference::run(graph, leaves), 2e-2);
  return static_cast<int>(
      std::ranges::count_if(step.nodes(), [&](const Node* node) { return cuda::coreOf(*node).attributes.has(mark); }));
}

/// Adds an output, and its gradient in each of these along a random direction.
void addWithGradients(TestGraph& t, Value y, const Values& operands) {
  t.out(y);
  for (Value gradient : gradients(total(y * t.in(y.shape(), y.dtype())), operands)) t.out(gradient);
}

Value listed(TestGraph& t, NamedTensors& leaves, const Tensor& values) {
  const Value x = t.in(values.shape(), values.dtype());
  leaves[x.node().attributes.text("name")] = values;
  return x;
}

/// Zeros, halves, the ends of the integers' ranges and what lies beyond them.
Tensor edgeValues(DType dtype) {
  const std::vector<double> values = {0,   -0.0, 1,   -1,   0.5,  2.5,   -3.5,     7,         -128, 255,
                                      3e4, 7e4,  3e9, -3e9, 1e19, -1e19, INFINITY, -INFINITY, NAN,  1e-6};
  return Tensor::ofReals({dtype, {std::ssize(values)}}, values);
}

/// The same value, from a node that all its readers fuse with. That spares the compiler hundreds of kernels.
Value shared(TestGraph& t, NamedTensors& leaves, Value x, Value unused) {
  return select(broadcast(listed(t, leaves, Tensor::scalar(DType::Bool, 1)), x.shape()), x, unused);
}

/// Element by element, since edge values would hide the others behind the largest.
void expectEachMatchesOracle(const Graph& graph, const NamedTensors& leaves) {
  const std::unique_ptr<Backend> backend = makeCudaBackend();
  const NamedTensors actual = runTwice(optimiseStep(withoutDeadNodes(graph), *backend), *backend, leaves);
  for (const auto& [name, wanted] : reference::run(graph, leaves)) {
    const Node& node = std::ranges::find(graph.outputs, name, &NamedValue::name)->value.node();
    SCOPED_TRACE(std::string(nameOf(node.op)) + " of " + toString(node.operands[0].type()) + " to " +
                 toString(wanted.type()));
    if (!isFloat(wanted.dtype())) {
      EXPECT_EQ(actual.at(name).integers(), wanted.integers());
      continue;
    }
    const double precision = byteSize(wanted.dtype()) == 8 ? 1e-12 : byteSize(wanted.dtype()) == 4 ? 1e-5 : 1e-2;
    for (int64_t i = 0; i < wanted.size(); ++i) {
      const double allowed = std::isfinite(wanted.real(i)) ? precision * (std::abs(wanted.real(i)) + 0.1) : 0;
      EXPECT_THAT(actual.at(name).real(i), testing::NanSensitiveDoubleNear(wanted.real(i), allowed)) << "at " << i;
    }
  }
}

TEST(Cuda, ArithmeticInEveryDType) {
  TestGraph t;
  NamedTensors leaves;
  for (const DType dtype : kAllDTypes) {
    const Value row = listed(t, leaves, edgeValues(dtype));
    const Shape square = {row.size(), row.size()};
    const Value b = broadcast(unsqueeze(row, 0), square);
    const Value a = shared(t, leaves, broadcast(unsqueeze(row, 1), square), b);
    for (int number = static_cast<int>(Op::Neg); number <= static_cast<int>(Op::LessEqual); ++number) {
      const auto op = static_cast<Op>(number);
      const bool isMeaningless = isFloat(dtype) ? op >= Op::And && op <= Op::Xor : op >= Op::Exp && op <= Op::Round;
      if (!isMeaningless) t.out(op < Op::Add ? apply(op, {a}) : apply(op, {a, b}));
    }
    t.out(select(less(a, b), a, b));
  }
  expectEachMatchesOracle(t.graph, leaves);
}

TEST(Cuda, CastsBetweenAllDTypes) {
  TestGraph t;
  NamedTensors leaves;
  for (const DType from : kAllDTypes) {
    const Value values = listed(t, leaves, edgeValues(from));
    const Value x = shared(t, leaves, values, reverse(values, 0));
    for (const DType to : kAllDTypes) t.out(apply(Op::Cast, {x}, {}, {{to, x.shape()}}));
  }
  expectEachMatchesOracle(t.graph, leaves);
}

TEST(Cuda, SumsOverAnyAxes) {
  TestGraph t;
  for (const Shape& shape : {Shape{1, 1, 1}, {3, 70, 12}, {2, 4100, 3}, {700, 2, 36}, {2, 3, 9000}, {5, 0, 4}}) {
    const Value x = t.in(shape);
    for (const Ints& axes : {Ints{0}, {1}, {2}, {0, 2}, {0, 1}, {0, 1, 2}}) t.out(sum(x, axes));
  }
  const Value view = transpose(sliceAxis(t.in({9, 5001}), 1, 1, 5000), {1, 0});
  t.out(sum(square(view), {0}));
  t.out(square(view));
  expectMatchesOracle(t.graph, 1e-4);
}

TEST(Cuda, ExtremaAndOrders) {
  TestGraph t;
  NamedTensors leaves;
  Values lines = {t.in({3, 300, 2}), t.in({2, 131, 3}, DType::I8), t.in({1, 9, 4}, DType::U32),
                  t.in({2, 5, 1}, DType::Bool)};
  lines.push_back(reshape(listed(t, leaves, edgeValues(DType::F64)), {2, 10, 1}));
  for (Value x : lines) {
    for (const Op op : {Op::ReduceMax, Op::ReduceMin}) t.out(reduce(op, x, {1}));
    t.out(reduce(Op::ReduceProd, x, {0}));
    t.out(argMax(x, 1));
    for (const bool descending : {false, true}) t.out(argSort(x, 1, descending));
    t.out(cumSum(x, 1));
  }
  t.out(cumSum(t.in({5000}), 0));
  t.out(argMax(t.in({20000}, DType::I32), 0));
  for (const DType dtype : {DType::F16, DType::I16, DType::U8}) t.out(reduce(Op::ReduceMax, t.in({0, 2}, dtype), {0}));
  expectMatchesOracle(t.graph, 2e-5, leaves);
}

// Random indices run from -2 to 6, so rows are popular, and some indices are outside.
TEST(Cuda, GathersAndScatters) {
  TestGraph t;
  for (const int64_t count : {0, 5, 700}) {
    const Value indices = t.in({count}, DType::I64);
    const Value table = t.in({2, 6, 3});
    const Value updates = t.in({2, count, 3});
    t.out(gather(table, indices, 1));
    t.out(scatterAdd(tanh(table), indices, updates, 1));
    for (const char* combine : {"last", "max", "min", "mul"})
      t.out(scatter(table, indices, tanh(updates * 9.0), 1, combine));
    const Attributes list = {{"size", int64_t{6}}, {"capacity", int64_t{8}}};
    for (Value result : t.graph.add(Op::Unique, {indices}, list).results()) t.out(result);
  }
  t.out(scatterAdd(t.in({4}, DType::I32), t.in({9, 9}, DType::I64), t.in({9, 9}, DType::I32), 0));
  expectMatchesOracle(t.graph);
}

TEST(Cuda, AnIndexOutOfRangeIsReportedAndChangesNoState) {
  TestGraph t;
  const Value table = state(t.graph, "table", {DType::F32, {7}});
  const Value rows = wrapIndices(t.in({9000}, DType::I64), 7);
  t.graph.updates.push_back({"table", scatterAdd(table, rows, t.in({9000}), 0)});
  t.out(total(gather(table, rows, 0)));
  const std::unique_ptr<Backend> backend = makeCudaBackend();
  Workspace workspace(*backend);
  Executable executable(optimiseStep(withoutDeadNodes(t.graph), *backend), workspace);
  const NamedTensors good = randomLeaves(t.graph);
  NamedTensors bad = randomLeaves(t.graph);
  bad["x0"].setInteger(8000, 77);
  bad["x0"].setInteger(8999, -88);
  for (int run = 0; run < 2; ++run) {
    const Tensor before = workspace.read("table");
    EXPECT_THAT(rejectionOf([&] { executable(bad); }), testing::HasSubstr("index 77 is outside the 7 rows"));
    EXPECT_TRUE(workspace.read("table") == before);
    executable(good);
    EXPECT_FALSE(workspace.read("table") == before);
  }
}

TEST(Cuda, RowKernels) {
  TestGraph t;
  for (const int64_t columns : {1, 37, 768, 5003}) {
    const Value x = t.in({3, columns});
    const Values factors = {t.in({columns}), t.in({columns})};
    addWithGradients(t, softmax(x * 3.0, 1), {x});
    addWithGradients(t, crossEntropy(x, t.in({3}, DType::I64)), {x});
    addWithGradients(t, layerNorm(x, factors[0], factors[1], 1, 1e-3), {x, factors[0], factors[1]});
  }
  const Value x = t.in({50});
  for (const bool tanhForm : {false, true}) addWithGradients(t, gelu(x * 2.0, tanhForm), {x});
  t.out(apply(Op::Random, {t.in({2}, DType::I64)}, {{"stream", int64_t{5}}, {"per_example", int64_t{99}}},
              {{DType::F32, {3, 99}}}));
  expectMatchesOracle(t.graph);
}

TEST(Cuda, MatMulsAtAnyStrides) {
  TestGraph t;
  const auto forms = [&](int64_t rows, int64_t columns) {
    return Values{t.in({2, 3, rows, columns}),
                  transposeMatrix(t.in({2, 3, columns, rows})),
                  transpose(t.in({2, rows, 3, columns}), {0, 2, 1, 3}),
                  sliceAxis(t.in({2, 3, rows, columns + 3}), 3, 1, columns),
                  reverse(t.in({2, 3, rows, columns}), 2),
                  broadcast(t.in({1, 1, rows, columns}), {2, 3, rows, columns}),
                  broadcast(t.in({2, 3, 1, columns}), {2, 3, rows, columns})};
  };
  for (const auto& [m, k, n] : {std::array{5, 7, 4}, {1, 6, 1}, {3, 1, 2}}) {
    const Values left = forms(m, k);
    const Values right = forms(k, n);
    for (size_t i = 0; i < left.size(); ++i) {
      for (const size_t j : {i, (i + 1) % right.size()}) t.out(apply(Op::MatMul, {left[i], right[j]}));
    }
  }
  for (const DType dtype : {DType::I32, DType::BF16, DType::F64})
    t.out(matmul(t.in({3, 9}, dtype), t.in({9, 4}, dtype)));
  t.out(matmul(t.in({3, 0}), t.in({0, 4})));
  expectMatchesOracle(t.graph);
}

struct Windows {
  Shape input, window, output;
  Ints strides, dilations, padding;
  int64_t groups = 1;

  Attributes with(const std::string& name, Attribute value) const {
    return {{"strides", strides}, {"dilations", dilations}, {"padding", padding}, {name, std::move(value)}};
  }
};

std::vector<Windows> someWindows() {
  return {{{7, 6}, {3, 3}, {7, 6}, {1, 1}, {1, 1}, {1, 1}},
          {{8, 8}, {3, 3}, {4, 4}, {2, 2}, {1, 1}, {0, 0}, 2},  // Padded at the ends alone.
          {{9, 8}, {3, 2}, {2, 3}, {2, 3}, {2, 1}, {2, 0}, 4},  // Stops short of the end.
          {{11}, {4}, {5}, {2}, {1}, {1}},
          {{3, 4, 3}, {2, 2, 1}, {2, 3, 3}, {1, 1, 1}, {1, 1, 1}, {0, 0, 0}},
          {{2, 3, 2, 2}, {1, 2, 2, 1}, {2, 2, 1, 2}, {1, 1, 1, 1}, {1, 1, 1, 1}, {0, 0, 0, 0}}};
}

void addConvolutions(TestGraph& t) {
  for (const Windows& each : someWindows()) {
    const Value x = t.in(joined({2, 4}, each.input));
    const Value w = t.in(joined({8, 4 / each.groups}, each.window));
    const TensorType result{DType::F32, joined({2, 8}, each.output)};
    addWithGradients(t, apply(Op::Conv, {tanh(x), w}, each.with("groups", each.groups), {result}), {x, w});
  }
}

TEST(Cuda, Convolutions) {
  TestGraph t;
  addConvolutions(t);
  expectMatchesOracle(t.graph);
}

TEST(Cuda, ConvolutionsInBFloat16) {
  TestGraph t;
  addConvolutions(t);
  EXPECT_EQ(expectMatchesOracleInBFloat16(t.graph), 3 * std::ssize(someWindows()));
}

TEST(Cuda, Pools) {
  TestGraph t;
  for (const Windows& each : someWindows()) {
    const Value x = t.in(joined({2, 3}, each.input));
    for (const Op op : {Op::MaxPool, Op::SumPool}) {
      const TensorType result{DType::F32, joined({2, 3}, each.output)};
      addWithGradients(t, apply(op, {x}, each.with("window", each.window), {result}), {x});
    }
  }
  expectMatchesOracle(t.graph);
}

/// Two query heads share their keys. The first queries of the second example see no key at all.
Graph attention(int64_t queries, int64_t keys, double fill, bool isGuarded, bool hasLearnedBias) {
  TestGraph t;
  const Values sources = {t.in({2, queries, 2, 16}), t.in({2, keys, 1, 16}), t.in({2, keys, 1, 8}),
                          t.in({1, 2, 1, keys})};
  const auto heads = [&](size_t i) { return repeatHeads(transpose(sources[i], {0, 2, 1, 3}), 2); };
  const Shape scores = {2, 2, queries, keys};
  const auto index = [&](int64_t axis) { return iota(t.graph, scores, axis); };
  const Value sees = lessEqual(index(3), index(2)) & lessEqual(index(0) * 3.0, index(3));
  Value bias = select(sees, full(t.graph, {DType::F32, {}}, 0), fill);
  if (hasLearnedBias) bias = bias + sources[3];
  const Value y = apply(Op::Attention, {heads(0), heads(1), heads(2), broadcast(bias, scores)},
                        {{"scale", 0.25}, {"guarded", int64_t{isGuarded}}});
  // No loss reads a padded token, unless its result is zero.
  const Value counts = isGuarded ? y : select(lessEqual(3.0, iota(t.graph, y.shape(), 2)), y, 0.0);
  t.out(queries == keys ? counts : y);
  const Values trained(sources.begin(), sources.end() - (hasLearnedBias ? 0 : 1));
  for (Value gradient : gradients(total(counts * t.in(y.shape())), trained)) t.out(gradient);
  return std::move(t.graph);
}

TEST(Cuda, AttentionInBFloat16GoesToCudnn) {
  for (const Graph& graph : {attention(128, 128, -FLT_MAX, false, false), attention(20, 33, -INFINITY, true, true)}) {
    EXPECT_EQ(expectMatchesOracleInBFloat16(graph), 2);
  }
}

/// Four query heads share two of keys. The mask hides keys that are more than `sight` ahead, and some by an input.
Graph attentionWithDropout(int64_t length, double sight) {
  TestGraph t;
  const Values sources = {t.in({3, 4, length, 8}), t.in({3, 2, length, 8}), t.in({3, 2, length, 8})};
  const Shape scores = {3, 4, length, length};
  const auto index = [&](int64_t axis) { return iota(t.graph, {1, 1, length, length}, axis); };
  const Value sees =
      lessEqual(index(3), index(2) + sight) & (t.in({3, 1, 1, length}, DType::Bool) | equal(index(3), 0.0));
  const Value bias = broadcast(select(sees, full(t.graph, {DType::F32, {}}, 0), -FLT_MAX), scores);
  const Attributes keyed = {{"stream", INT64_MIN + 12345678901}, {"per_example", 4 * length * length}};
  const Value kept = lessEqual(0.25, apply(Op::Random, {t.in({2}, DType::I64)}, keyed, {{DType::F32, scores}}));
  const Values operands = {sources[0], repeatHeads(sources[1], 4), repeatHeads(sources[2], 4), bias, kept};
  addWithGradients(t, apply(Op::Attention, operands, {{"scale", 0.25}, {"guarded", 0}, {"boost", 4.0 / 3}}), sources);
  return std::move(t.graph);
}

TEST(Cuda, FusedAttentionDropsWhatTheOracleDropsAndIsCausalOnlyIfItsMaskIs) {
  EXPECT_EQ(expectMatchesOracleInBFloat16(attentionWithDropout(20, 0), "causal"), 2);
  EXPECT_EQ(expectMatchesOracleInBFloat16(attentionWithDropout(20, 1), "causal"), 0);
}

TEST(Cuda, FusedAttentionGoesInPartsOfExamplesHeadsOrQueries) {
  constexpr int64_t kTileBytes = int64_t{6} * 128 * 128;
  EXPECT_EQ(expectMatchesOracleInBFloat16(attentionWithDropout(20, 0), "rounded", 8 * kTileBytes), 2);
  EXPECT_EQ(expectMatchesOracleInBFloat16(attentionWithDropout(20, 0), "rounded", 3 * kTileBytes), 2);
  EXPECT_EQ(expectMatchesOracleInBFloat16(attentionWithDropout(130, 0), "rounded", 2 * kTileBytes), 2);
}

TEST(Cuda, MatMulsAddToTheirResultAndTakeOddWidths) {
  TestGraph t;
  const Value sum = t.in({65, 67});
  const Value product = matmul(t.in({65, 69}), transposeMatrix(t.in({67, 69})));
  t.graph.updates.push_back({"sum", state(t.graph, "sum", sum.type()) + matmul(t.in({65, 69}), t.in({69, 67}))});
  t.out(sum + product);
  const Graph step = optimiseStep(withoutDeadNodes(t.graph), *makeCudaBackend(), Factors::BFloat16);
  EXPECT_EQ(std::ranges::count_if(step.nodes(), [](const Node* node) { return isAccumulation(*node); }), 2);
  expectMatchesOracle(t.graph);
  expectMatchesOracleInBFloat16(t.graph);
}

TEST(Cuda, StochasticRoundingHasTheOraclesBits) {
  TestGraph t;
  t.out(elementwise(Op::StochasticRound, t.in({1000}), t.in({})));
  expectMatchesOracle(t.graph, 0);
}

TEST(Cuda, AttentionInFloat32IsDecomposed) { expectMatchesOracle(attention(20, 33, -INFINITY, true, true)); }

TEST(Cuda, RandomGraphs) {
  for (uint64_t seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE(seed);
    TestGraph t;
    GraphGrower(t, seed).grow();
    expectMatchesOracle(t.graph, 2e-4);
  }
}

}  // namespace
}  // namespace onnxfit::test
