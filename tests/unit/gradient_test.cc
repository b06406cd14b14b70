// Every gradient rule against central differences, in float64 on the oracle.
#include <gtest/gtest.h>

#include <set>

#include "autodiff/gradients.h"
#include "ir/collective.h"
#include "ir/composites.h"
#include "ir/loop.h"
#include "ir/place.h"
#include "reference/collectives.h"
#include "reference/oracle.h"
#include "support.h"

namespace onnxfit::test {
namespace {

/// Draws float64 Inputs for a case.
struct Inputs {
  TestGraph& t;

  Value operator()(const Shape& shape = {2, 3}) const { return t.in(shape, DType::F64); }
  Value positive() const { return square((*this)()) + 0.5; }
  Value indices(const Ints& values) const { return constant(t.graph, values); }
};

struct Case {
  std::string name;
  std::function<Value(Inputs)> build;
};

Value convolve(Op op, Value a, Value b, const Shape& result) {
  return apply(op, {a, b}, {{"strides", Ints{2, 1}}, {"dilations", Ints{1, 2}}, {"padding", Ints{1, 0}}, {"groups", 2}},
               {{DType::F64, result}});
}

Value pool(Op op, Value x) {
  return apply(op, {x}, {{"strides", Ints{2}}, {"dilations", Ints{1}}, {"padding", Ints{1}}, {"window", Ints{3}}},
               {{DType::F64, {2, 2, 3}}});
}

Value attend(Inputs in, bool masksARow) {
  Value bias = in({1, 2, 3, 4});
  if (masksARow) bias = select(equal(iota(in.t.graph, {1, 1, 3, 1}, 2), 1.0), -INFINITY, bias);
  const Values operands = {in({1, 2, 3, 2}), in({1, 2, 4, 2}), in({1, 2, 4, 3}), bias};
  return apply(Op::Attention, operands, {{"scale", 0.7}, {"guarded", masksARow ? 1 : 0}});
}

/// Two sequences share their first row, and the last row is spare.
Value attendPacked(Inputs in) {
  const auto places = [&](const Ints& values) { return reshape(constant(in.t.graph, values), {2, 3}); };
  const Value bias = broadcast(constant(in.t.graph, Tensor::ofReals({DType::F64, {3}}, {0.5, 0, -1})), {2, 2, 3, 3});
  return apply(Op::PackedAttention,
               {in({1, 2, 6, 2}), in({1, 2, 6, 2}), in({1, 2, 6, 3}), places({0, 1, 2, -1, 3, 4}),
                places({0, 1, 2, 0, 3, 4}), bias},
               {{"scale", 0.7}, {"guarded", 0}, {"shared", 1}});
}

/// Three tensors in one node, of which the loss reads the last two.
Value communicate(Inputs in, const Collective& collective) {
  const Values operands = {in({2}), in({5}), in({2, 2})};
  const int64_t members = collective.grouping.size;
  Types declared;
  for (Value x : operands) {
    // Both have padding to spare.
    if (collective.op == Op::ReduceScatter) declared.push_back({DType::F64, {ceilDiv(x.size(), members) + 1}});
    if (collective.op == Op::AllGather) declared.push_back({DType::F64, {x.size() * members - 1}});
  }
  const Node& node = in.t.graph.add(collective.op, operands, collective.attributes(), declared);
  return sin(concat({node.result(1), reshape(node.result(2), {node.result(2).size()})}, 0));
}

/// It reads a weight and a bias in every turn, and the loss reads the last state as well as all the turns' results.
Value recur(Inputs in, bool isReversed) {
  const Values shared = {in({3, 3}), in({3})};
  const Turn turn = [&](const ScanValues& now) {
    const Value next = tanh(matmul(now.carried[0], shared[0]) + now.scanned[0] * shared[1]);
    return ScanValues{{next, now.carried[1] * next}, {sin(next)}};
  };
  const ScanValues results = traceScan(in.t.graph, {{in(), in()}, {in({4, 2, 3})}}, {4, isReversed}, turn).value();
  return results.scanned[0] + results.carried[1];
}

std::vector<Case> cases() {
  const Shape x = {2, 4, 4, 4};
  const Shape w = {2, 2, 3, 2};
  const Shape y = {2, 2, 2, 2};
  std::vector<Case> all = {
      {"constant_power", [](Inputs in) { return pow(in(), 3.0) + pow(in(), 0.0) + pow(in.positive(), -0.5); }},
      {"bounds", [](Inputs in) { return minimum(maximum(in(), -0.3), 0.4); }},
      {"select", [](Inputs in) { return select(less(in(), 0.0), in(), in()); }},
      {"scan", [](Inputs in) { return recur(in, false) + recur(in, true); }},
      {"softplus", [](Inputs in) { return softplus(in() * 3.0); }},
      {"gelu", [](Inputs in) { return gelu(in(), false) + gelu(in(), true); }},
      {"views",
       [](Inputs in) {
         return broadcast(transpose(reshape(in({6}), {2, 1, 3}), {2, 0, 1}), {3, 2, 4});
       }},
      {"slice",
       [](Inputs in) {
         return apply(Op::Copy, {slice(in({4, 5}), {3, 1}, {-1, 2}, {3, 2})});
       }},
      {"pad",
       [](Inputs in) {
         return pad(in(), {1, 0}, {2, 1}, {5, 4});
       }},
      {"concat",
       [](Inputs in) {
         return concat({in({2, 1}), in({2, 0}), in()}, 1);
       }},
      {"gather",
       [](Inputs in) {
         return gather(in({2, 3, 2}), in.indices({2, 0, 2, 9}), 1);
       }},
      {"scatter_add",
       [](Inputs in) {
         return scatterAdd(in({3, 2}), in.indices({1, 1, -4}), in({3, 2}), 0);
       }},
      {"product_with_zero",
       [](Inputs in) {
         return reduce(Op::ReduceProd, in() * cast(in.indices({1, 0, 1}), DType::F64) + in({1}) * 0.0, {1});
       }},
      {"cum_sum", [](Inputs in) { return cumSum(in(), 1); }},
      {"matmul",
       [](Inputs in) {
         return matmul(matmul(in({2, 1, 3, 2}), in({2, 2, 4})), in({4, 2}));
       }},
      {"conv", [=](Inputs in) { return convolve(Op::Conv, in(x), in(w), y); }},
      {"conv_input_grad", [=](Inputs in) { return convolve(Op::ConvInputGrad, in(y), in(w), x); }},
      {"conv_weight_grad", [=](Inputs in) { return convolve(Op::ConvWeightGrad, in(x), in(y), w); }},
      {"max_pool",
       [](Inputs in) {
         return pool(Op::MaxPool, in({2, 2, 6}));
       }},
      {"sum_pool",
       [](Inputs in) {
         return pool(Op::SumPool, in({2, 2, 6}));
       }},
      {"softmax",
       [](Inputs in) {
         return softmax(in({2, 3, 2}), 1) + logSoftmax(in({2, 3, 2}), 1);
       }},
      {"cross_entropy",
       [](Inputs in) {
         return crossEntropy(in({3, 4}), in.indices({2, -100, 0}));
       }},
      {"ctc",
       [](Inputs in) {
         const Value labels = reshape(in.indices({2, 2, 1, 3, -100, -100}), {2, 3});
         return apply(Op::Ctc, {in({2, 6, 4}), labels, reshape(in.indices({6, 3}), {2, 1})});
       }},
      {"log_sum_exp",
       [](Inputs in) {
         const Node& node = apply(Op::CrossEntropy, {in({3, 4}), reshape(in.indices({2, -100, 0}), {3, 1})}).node();
         return node.result(0) * node.result(1);
       }},
      // Differences see the value, so this carrier has the value's gradient.
      {"straight_through",
       [](Inputs in) {
         const Value x = in();
         return straightThrough(sin(x), sin(x) + 1.0);
       }},
      {"staged", [](Inputs in) { return staged(in(), 0, 1); }},
      {"layer_norm",
       [](Inputs in) {
         return layerNorm(in({2, 2, 5}), in({5}), in({5}), 2, 1e-3);
       }},
      {"batch_norm",
       [](Inputs in) {
         return apply(Op::BatchNorm, {in({3, 2, 2}), in({1, 2, 1}), in({1, 2, 1})}, {{"epsilon", 1e-3}});
       }},
      {"attention", [](Inputs in) { return attend(in, false); }},
      {"guarded_attention", [](Inputs in) { return attend(in, true); }},
      {"packed_attention", attendPacked},
      {"gather_along",
       [](Inputs in) {
         return apply(Op::GatherAlong, {in({2, 3}), reshape(constant(in.t.graph, Ints{2, 2, 0, 1}), {2, 2})});
       }},
  };
  for (const char* combine : {"last", "mul", "max", "min"}) {
    const auto scatter = [=](Inputs in) {
      return apply(Op::Scatter, {in({3, 2}), in.indices({1, 1, 2}), in({3, 2})}, {{"axis", 0}, {"combine", combine}});
    };
    all.push_back({std::string("scatter_") + combine, scatter});
  }
  using enum Op;
  const auto addEach = [&](std::initializer_list<Op> ops, const std::function<Value(Op, Inputs)>& build) {
    for (const Op op : ops) all.push_back({std::string(nameOf(op)), std::bind_front(build, op)});
  };
  addEach({Neg, Abs, Exp, Tanh, Sigmoid, Erf, Sin, Cos, Floor, Round},
          [](Op op, Inputs in) { return apply(op, {in()}); });
  addEach({Log, Log1p, Sqrt}, [](Op op, Inputs in) { return apply(op, {in.positive()}); });
  addEach({Add, Sub, Mul, Max, Min}, [](Op op, Inputs in) { return elementwise(op, in(), in({3})); });
  addEach({Div, Rem}, [](Op op, Inputs in) { return elementwise(op, in() * 3.0, in.positive()); });
  addEach({Pow}, [](Op op, Inputs in) { return elementwise(op, in.positive(), in()); });
  addEach({ReduceSum, ReduceMax, ReduceMin, ReduceProd}, [](Op op, Inputs in) {
    return reduce(op, in({2, 3, 2}), {0, 2});
  });
  addEach({AllReduce, ReduceScatter, AllGather}, [](Op op, Inputs in) { return communicate(in, {op, Grouping()}); });
  return all;
}

class Gradient : public testing::TestWithParam<Case> {};

TEST_P(Gradient, MatchesCentralDifferences) {
  TestGraph t;
  const Value y = GetParam().build({t});
  Values inputs;
  for (const Node* node : t.graph.nodes()) {
    if (node->op == Op::Input) inputs.push_back(node->result());
  }
  Random random(1);
  const Value loss = total(y * constant(t.graph, randomTensor(random, y.type())));
  const Values grads = gradients(loss, inputs);

  NamedTensors leaves = randomLeaves(t.graph);
  const auto valueOf = [&](Value value) {
    return reference::Evaluator([&](const Node& leaf) { return leaves.at(leaf.attributes.text("name")); })(value);
  };
  constexpr double kStep = 1e-6;
  for (size_t which = 0; which < inputs.size(); ++which) {
    const std::vector<double> gradient = (grads[which] ? valueOf(grads[which]) : Tensor(inputs[which].type())).reals();
    Tensor& x = leaves.at(inputs[which].node().attributes.text("name"));
    for (int64_t i = 0; i < x.size(); ++i) {
      const double at = x.real(i);
      const auto lossAt = [&](double moved) {
        x.setReal(i, moved);
        return valueOf(loss).real(0);
      };
      const double difference = (lossAt(at + kStep) - lossAt(at - kStep)) / (2 * kStep);
      x.setReal(i, at);
      ASSERT_NEAR(gradient[i], difference, 1e-7 * (1 + std::abs(difference))) << "input " << which << " at " << i;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Rules, Gradient, testing::ValuesIn(cases()), [](const auto& info) { return info.param.name; });

/// Each replica's `value`, with every node run on all replicas before the next.
reference::Tensors onEveryReplica(Value value, const std::vector<NamedTensors>& leaves) {
  std::vector<reference::Tensors> known(leaves.size());  // By replica, then by the value's id.
  const auto operandsOf = [&](const Node& node, int64_t replica) {
    reference::Tensors operands;
    for (Value operand : node.operands) operands.push_back(known[replica][operand.id()]);
    return operands;
  };
  const auto evaluate = [&](const Node& node, int64_t replica) -> reference::Tensors {
    if (node.op == Op::Input) return {leaves[replica].at(node.attributes.text("name"))};
    if (!isCollective(node.op)) return reference::evaluate(node, operandsOf(node, replica));
    const Grouping grouping = Collective::of(node).grouping;
    std::vector<reference::Tensors> members;
    for (int64_t i = 0; i < grouping.size; ++i) members.push_back(operandsOf(node, grouping.peerOf(replica, i)));
    return reference::evaluateCollective(node, members, grouping.memberOf(replica));
  };
  for (const Node* node : std::span(value.graph().nodes()).first(value.node().id + 1)) {
    for (int64_t replica = 0; replica < std::ssize(leaves); ++replica) {
      std::ranges::copy(evaluate(*node, replica), back_inserter(known[replica]));
    }
  }
  reference::Tensors results;
  for (const reference::Tensors& each : known) results.push_back(each[value.id()]);
  return results;
}

TEST(CollectiveGradients, AreThoseOfTheLossSummedOverReplicas) {
  const Grouping grouping = {6, 2, 3};
  for (const Collective& collective : std::vector<Collective>{{Op::AllReduce, grouping},
                                                              {Op::AllReduce, grouping, Reduction::Mean},
                                                              {Op::ReduceScatter, grouping},
                                                              {Op::AllGather, grouping}}) {
    TestGraph t;
    const Value y = communicate({t}, collective);
    const Value loss = total(y * t.in(y.shape(), DType::F64));
    const Value x = t.graph.nodes()[1]->result();
    std::vector<NamedTensors> leaves;
    for (int64_t replica = 0; replica < grouping.replicas; ++replica) leaves.push_back(randomLeaves(t.graph, replica));
    const reference::Tensors grads = onEveryReplica(gradients(loss, {x})[0], leaves);

    constexpr double kStep = 1e-6;
    for (int64_t place = 0; place < grouping.replicas * x.size(); ++place) {
      const auto [replica, i] = std::div(place, x.size());
      Tensor& own = leaves[replica].at("x1");
      const auto lossAfter = [&, i = i](double step) {
        own.setReal(i, own.real(i) + step);
        double sum = 0;
        for (const Tensor& each : onEveryReplica(loss, leaves)) sum += each.real(0);
        own.setReal(i, own.real(i) - step);
        return sum;
      };
      ASSERT_NEAR(grads[replica].real(i), (lossAfter(kStep) - lossAfter(-kStep)) / (2 * kStep), 1e-7)
          << nameOf(collective.op) << " at " << place;
    }
  }
}

TEST(CollectiveGradients, AreRefusedByNameForOtherOperators) {
  TestGraph t;
  const Value loss = total(communicate({t}, {Op::AllReduce, Grouping::all(2), Reduction::Max}));
  EXPECT_NE(rejectionOf([&] { gradients(loss, {t.graph.nodes()[1]->result()}); }).find("\"max\" has no gradient"),
            std::string::npos);
}

// A round trip through float32 is too coarse for differences, and its gradient is plainly 1.
TEST(CastGradient, ComesBackInTheOperandsDType) {
  TestGraph t;
  const Value x = t.in({2}, DType::F64);
  t.out(gradients(total(cast(x, DType::F32) * 3.0), {x})[0]);
  EXPECT_EQ(reference::run(t.graph, randomLeaves(t.graph)).at("y0"), Tensor::ofReals({DType::F64, {2}}, {3, 3}));
}

TEST(DequantiseGradient, IsItsDecompositions) {
  TestGraph t;
  const Values settings = {t.in({3, 1}), t.in({3, 1})};
  const Value y = dequantised(t.in({3, 4}, DType::U8), settings[0], settings[1], {{"bits", 4}, {"signed", 0}});
  for (Value each : {y, decompose(y.node(), y.node().operands)[0]})
    t.out(concat(gradients(total(sin(each)), settings), 1));
  const NamedTensors results = reference::run(t.graph, randomLeaves(t.graph));
  expectClose({{"y", results.at("y0")}}, {{"y", results.at("y1")}}, 1e-6);
}

TEST(GradientCases, CoverEveryPrimitiveThatHasARule) {
  using enum Op;
  std::set<Op> seen = {Cast, Dequantise, Custom, CustomGrad,
                       // These have no float operand or no float result.
                       State, And, Or, Xor, LessEqual, CheckIndex, Unique, ArgMax, ArgSort, Random,
                       // These appear only after autodiff.
                       GeluGrad, MaxPoolGrad, SumPoolGrad, SoftmaxGrad, CrossEntropyGrad, LayerNormGrad, AttentionGrad,
                       PackedAttentionGrad, StochasticRound, Send, Receive, BagSum, GatherConcat, ScatterFused, Fused};
  for (const Case& each : cases()) {
    TestGraph t;
    each.build({t});
    for (const Node* node : t.graph.nodes()) seen.insert(node->op);
  }
  for (int op = 0; op < kOpCount; ++op) EXPECT_TRUE(seen.contains(static_cast<Op>(op))) << nameOf(static_cast<Op>(op));
}

TEST(Gradients, AddNoWorkForWhatIsNotAskedFor) {
  TestGraph t;
  const Value x = t.in({2, 3});
  const Value w = t.in({3, 4});
  gradients(total(matmul(x, w)), {w});
  EXPECT_EQ(countNodes(t.graph, Op::MatMul), 2);
}

}  // namespace
}  // namespace onnxfit::test
