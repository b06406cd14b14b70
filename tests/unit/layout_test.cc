// Regions, unwinding, and the layouts that creators choose.
#include <gmock/gmock.h>

#include <algorithm>
#include <set>

#include "backends/cpu/backend.h"
#include "backends/cpu/fused_convolution.h"
#include "backends/cpu/kernels.h"
#include "graph_grower.h"
#include "layout/unwind.h"
#include "phases.h"
#include "reference/oracle.h"
#include "runtime/program.h"

namespace onnxfit::test {
namespace {

using Kind = Creator::Kind;
using Points = std::multiset<Ints>;
using ::testing::ElementsAre;
using ::testing::UnorderedElementsAre;

Points pointsOf(const Region& region) {
  Points points;
  for (const Box& box : region.boxes()) {
    EXPECT_GT(box.size(), 0);
    Ints index(box.rank());
    do {
      Ints point = box.start;
      std::ranges::transform(point, index, point.begin(), std::plus());
      points.insert(point);
    } while (advance(index, box.shape()));
  }
  return points;
}

Box randomBox(Random& random, int64_t rank) {
  Box box;
  for (int64_t axis = 0; axis < rank; ++axis) {
    box.start.push_back(between(random, 0, 3));
    box.end.push_back(between(random, box.start.back(), 6));
  }
  return box;
}

TEST(Region, AgreesWithSetsOfPoints) {
  Random random(1);
  for (int round = 0; round < 300; ++round) {
    std::vector<Region> regions = {Region(randomBox(random, round % 4)), Region(randomBox(random, round % 4))};
    for (int step = 0; step < 6; ++step) {
      const Region a = regions[between(random, 0, std::ssize(regions) - 1)];
      const Region b = step % 2 == 0 ? Region(randomBox(random, round % 4)) : regions.back();
      std::array<Points, 3> expected;
      std::ranges::set_intersection(pointsOf(a), pointsOf(b), std::inserter(expected[0], expected[0].end()));
      std::ranges::set_difference(pointsOf(a), pointsOf(b), std::inserter(expected[1], expected[1].end()));
      std::ranges::set_union(pointsOf(a), pointsOf(b), std::inserter(expected[2], expected[2].end()));
      const std::array<Region, 3> actual = {a & b, a - b, a | b};
      for (size_t i = 0; i < 3; ++i) {
        ASSERT_EQ(pointsOf(actual[i]), expected[i]);
        ASSERT_EQ(actual[i].size(), std::ssize(expected[i]));
      }
      regions.push_back(actual[between(random, 0, 2)]);
    }
  }
}

int64_t randomDivisor(Random& random, int64_t number) {
  int64_t divisor = between(random, 1, number);
  while (number % divisor != 0) --divisor;
  return divisor;
}

Packing randomPacking(Random& random, const Shape& shape) {
  std::vector<Packing::Digit> digits;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    const int64_t block = between(random, 0, 1) == 0 ? 1 : randomDivisor(random, shape[axis]);
    digits.insert(digits.end(), {{axis, shape[axis] / block, block}, {axis, block, 1}});
  }
  for (int64_t i = std::ssize(digits) - 1; i > 0; --i) std::swap(digits[i], digits[between(random, 0, i)]);
  return {Box::whole(shape), digits};
}

Value randomView(Random& random, Value x) {
  const int64_t axis = between(random, 0, x.rank() - 1);
  const int64_t part = randomDivisor(random, x.dim(axis));
  switch (between(random, 0, 4)) {
    case 0: return moveAxis(x, axis, between(random, 0, x.rank() - 1));
    case 1: return reverse(x, axis);
    case 2: return sliceAxis(x, axis, between(random, 0, x.dim(axis) - part), part);
    case 3: return flatten(x, axis);
    default:
      return reshape(x, joined(joined(sublist(x.shape(), 0, axis), {x.dim(axis) / part, part}),
                               sublist(x.shape(), axis + 1, x.rank())));
  }
}

TEST(Unwind, AChainOfViewsKeepsTheOrderOfTheElements) {
  Random random(2);
  int unwound = 0;
  for (int round = 0; round < 1000; ++round) {
    Graph graph;
    const Shape shape = {2 * between(random, 1, 3), between(random, 1, 6), 4};
    const Value source = constant(graph, Tensor::ofInts({DType::I64, shape}, range(0, elementCount(shape))));
    Value view = source;
    for (int64_t views = between(random, 1, 5); views > 0; --views) view = randomView(random, view);
    const Packing wanted = randomPacking(random, view.shape());
    std::optional<Packing> packing = wanted;
    for (Value x = view; packing && x != source; x = x.operand(0)) packing = unwind(x.node(), 0, *packing);
    if (!packing) continue;
    ++unwound;
    const Value box = slice(source, packing->box().start, Ints(3, 1), packing->box().shape());
    reference::Evaluator evaluate(nullptr);
    ASSERT_EQ(evaluate(packing->pack(box)).integers(), evaluate(wanted.pack(view)).integers()) << toText(graph);
    ASSERT_EQ(evaluate(packing->unpack(packing->pack(box))), evaluate(box));
  }
  EXPECT_GT(unwound, 700);
}

/// A graph in which any value can be given a creator.
class Consumers {
 public:
  Value weight(const std::string& name, const Shape& shape) {
    names_.insert(name);
    return state(t.graph, name, {DType::F32, shape});
  }

  void want(const std::string& name, Value x, const Packing& packing, Kind kind = Kind::Convolution) {
    t.graph.setOrigin(name);
    t.out(apply(Op::Copy, {x}, {{"for", name}}));
    wishes_.insert({name, {kind, packing}});
  }
  void want(const std::string& name, Value x, const Ints& order, Kind kind = Kind::Convolution) {
    want(name, x, Packing::inOrder(Box::whole(x.shape()), order), kind);
  }

  /// Also checks that the graph computes the same on weights that are stored so.
  WeightLayouts choose() const {
    WeightLayouts layouts = chooseLayouts(t.graph, names_, [&](const Node& node, size_t /*operand*/) {
      return node.attributes.has("for") ? std::optional(wishes_.at(node.attributes.text("for"))) : std::nullopt;
    });
    const NamedTensors leaves = randomLeaves(t.graph);
    NamedTensors stored = leaves;
    for (const auto& [name, layout] : layouts) {
      stored[name] = layout.pack(leaves.at(name));
      EXPECT_EQ(layout.unpack(stored[name]), leaves.at(name));
    }
    expectClose(reference::run(storeInLayouts(t.graph, layouts), stored), reference::run(t.graph, leaves), 0);
    return layouts;
  }

  /// "[0:2, 0:3] 1 0 by NAME" for each part.
  std::vector<std::string> chosenFor(const std::string& name) const {
    std::vector<std::string> parts;
    const WeightLayout layout = choose().at(name);
    for (const auto& [packing, creator, path] : layout.parts) {
      const std::string winner = creator.starts_with("copy of ") ? creator.substr(8) : creator;
      parts.push_back(toString(packing.box()) + " " + toString(packing) + (winner.empty() ? "" : " by " + winner));
    }
    return parts;
  }

  TestGraph t;

 private:
  std::set<std::string> names_;
  std::map<std::string, Creator> wishes_;
};

TEST(Creators, ReachThroughATransposeACastAndAMask) {
  Consumers c;
  c.want("product", cast(transposeMatrix(c.weight("w", {4, 6})) * c.t.in({6, 4}), DType::F64), Ints{0, 1});
  EXPECT_THAT(c.chosenFor("w"), ElementsAre("[0:4, 0:6] 1 0 by product"));
  EXPECT_THAT(c.choose().at("w").parts[0].path, ElementsAre("transpose", "mul", "cast"));
}

TEST(Creators, StopAtABroadcastAPadOrAStridedSliceAndSkipEmptyTensors) {
  Consumers c;
  const Value w = c.weight("w", {1, 4, 6});
  c.want("a", broadcast(w, {2, 4, 6}), Ints{2, 1, 0});
  c.want("b", pad(w, {0, 0, 0}, {1, 1, 1}, {1, 4, 8}), Ints{2, 1, 0});
  c.want("c", sliceAxis(w, 2, 0, 3, 2), Ints{2, 1, 0});
  c.want("d", c.weight("empty", {0, 3}), Ints{1, 0});
  EXPECT_THAT(c.chosenFor("w"), ElementsAre("[0:1, 0:4, 0:6] 1 2"));
  EXPECT_FALSE(c.choose().contains("empty"));
}

TEST(Creators, EachSliceGetsItsOwnAndReadsItWithoutACopy) {
  Consumers c;
  const Value qkv = c.weight("qkv", {4, 12});
  c.want("q", sliceAxis(qkv, 1, 0, 4), Ints{0, 1});
  c.want("k", sliceAxis(transposeMatrix(qkv), 0, 4, 4), Ints{0, 1});
  c.want("v", squeeze(sliceAxis(reshape(qkv, {4, 3, 4}), 1, 2, 1), 1),
         Packing(Box::whole({4, 4}), {{1, 2, 2}, {0, 4, 1}, {1, 2, 1}}));
  EXPECT_THAT(c.chosenFor("qkv"),
              ElementsAre("[0:4, 0:4] 0 1 by q", "[0:4, 4:8] 1 0 by k", "[0:4, 8:12] 1 0 1:2 by v"));
  EXPECT_EQ(countNodes(storeInLayouts(c.t.graph, c.choose()), Op::Concat), 0);
}

TEST(Creators, AConcatHandsEachOperandItsPart) {
  Consumers c;
  c.want("both", concat({c.weight("a", {2, 3}), reverse(c.weight("b", {4, 3}), 0)}, 0), Ints{1, 0});
  EXPECT_THAT(c.chosenFor("a"), ElementsAre("[0:2, 0:3] 1 0 by both"));
  EXPECT_THAT(c.chosenFor("b"), ElementsAre("[0:4, 0:3] 1 -0 by both"));
}

TEST(Creators, RankByPriorityThenCoverThenPlace) {
  Consumers c;
  const Value w = c.weight("w", {6, 4});
  c.want("small", sliceAxis(w, 0, 0, 5), Ints{0, 1});
  c.want("first", w, Ints{1, 0});
  c.want("second", w, Ints{0, 1});
  EXPECT_THAT(c.chosenFor("w"), ElementsAre("[0:6, 0:4] 1 0 by first"));
  c.want("lookup", sliceAxis(w, 0, 2, 2), Ints{0, 1}, Kind::Lookup);
  EXPECT_THAT(c.chosenFor("w"),
              ElementsAre("[2:4, 0:4] 0 1 by lookup", "[0:2, 0:4] 1 0 by first", "[4:6, 0:4] 1 0 by first"));
}

TEST(Creators, ATiedTableIsTheProductsUnlessThatReadsItBothWays) {
  Consumers c;
  const Value table = c.weight("table", {9, 4});
  c.want("lookup", table, Ints{0, 1}, Kind::Lookup);
  c.want("forward", transposeMatrix(table), Ints{0, 1}, Kind::Product);
  EXPECT_THAT(c.chosenFor("table"), ElementsAre("[0:9, 0:4] 1 0 by forward"));
  c.want("backward", table, Ints{0, 1}, Kind::Product);
  EXPECT_THAT(c.chosenFor("table"), ElementsAre("[0:9, 0:4] 0 1 by lookup"));
}

TEST(Creators, WhatNobodyClaimsIsRowMajor) {
  Consumers c;
  c.want("corner", slice(c.weight("w", {5, 6}), {2, 3}, {1, 1}, {3, 3}), Ints{1, 0});
  EXPECT_THAT(c.chosenFor("w"), UnorderedElementsAre("[2:5, 3:6] 1 0 by corner", "[0:2, 0:6] 0 1", "[2:5, 0:3] 0 1"));
}

TEST(Creators, AFollowerWaitsForAnyOneOfItsLeaders) {
  Consumers c;
  const Value last = c.weight("last", {2, 3});
  const Value middle = c.weight("middle", {2, 3});
  const Value leader = c.weight("leader", {2, 3});
  c.t.out(last * middle + middle * leader);
  c.want("product", leader, Ints{1, 0});
  EXPECT_THAT(c.chosenFor("middle"), ElementsAre("[0:2, 0:3] 1 0 by follows \"leader\""));
  EXPECT_THAT(c.chosenFor("last"), ElementsAre("[0:2, 0:3] 1 0 by follows \"middle\""));
}

TEST(Creators, ACycleIsBrokenByTheBestThatWaitsForNothing) {
  Consumers c;
  const Value a = c.weight("a", {6, 2});
  const Value b = c.weight("b", {6, 2});
  c.t.out(a * b);
  c.want("small", sliceAxis(a, 0, 4, 2), Ints{1, 0});
  c.want("large", sliceAxis(b, 0, 0, 4), Ints{1, 0});
  EXPECT_THAT(c.chosenFor("b"), ElementsAre("[0:4, 0:2] 1 0 by large", "[4:6, 0:2] 0 1"));
  EXPECT_THAT(c.chosenFor("a"), ElementsAre("[4:6, 0:2] 1 0 by small", "[0:4, 0:2] 1 0 by follows \"b\""));
}

TEST(Creators, RandomOnesChangeNoResultOnTheCpu) {
  Random random(3);
  for (int round = 0; round < 150; ++round) {
    Consumers c;
    const Value w = c.weight("w", {4, 6, 4});
    for (int64_t consumer = between(random, 1, 4); consumer > 0; --consumer) {
      Value view = between(random, 0, 3) == 0 ? w * c.weight("mask", w.shape()) : w;
      for (int64_t views = between(random, 0, 3); views > 0; --views) view = randomView(random, view);
      c.want(std::to_string(consumer), view, randomPacking(random, view.shape()));
    }
    Graph stored = storeInLayouts(c.t.graph, c.choose());
    const Value loss = total(square(stored.outputs[0].value)) + total(exp(stored.outputs.back().value));
    const Value storedWeight = state(stored, "w", {DType::F32, c.choose().at("w").storedShape()});
    stored.updates.push_back({"w", storedWeight - gradients(loss, {storedWeight})[0]});
    const NamedTensors leaves = randomLeaves(stored);
    expectClose(runOnCpu(stored, leaves), reference::run(stored, leaves), 1e-5);
  }
}

TEST(Layouts, AFirstConvolutionWritesWhatTheNextOneReads) {
  TestGraph t;
  const auto convolve = [&](Value x, int64_t groups) {
    return apply(Op::Conv, {x, t.in({16, x.dim(1) / groups, 1, 1})},
                 {{"strides", Ints{1, 1}}, {"dilations", Ints{1, 1}}, {"padding", Ints{0, 0}}, {"groups", groups}},
                 {{DType::F32, {2, 16, 30, 30}}});
  };
  const Value first = convolve(t.in({2, 3, 30, 30}), 1);
  ASSERT_EQ(cpu::familyOf(first.node()), &cpu::kDirectKernels);
  t.out(convolve(tanh(exp(first)), 16));
  const LaidOutGraph laidOut = assignLayouts(t.graph, makeCpuBackend(1)->layoutRules());
  const Node* placed = *std::ranges::find(laidOut.graph.nodes(), Op::Conv, &Node::op);
  EXPECT_EQ(laidOut.viewOf(placed->result()).strides[1], 1);
}

TEST(Creators, AConvolutionsMaskedWeightIsRepackedOnlyForTheOtherDirections) {
  TestGraph t;
  const TensorType type{DType::F32, {32, 32, 3, 3}};
  const Attributes window = {
      {"strides", Ints{1, 1}}, {"dilations", Ints{1, 1}}, {"padding", Ints{1, 1}}, {"groups", int64_t{1}}};
  const Value x = t.in({2, 32, 6, 6});
  t.out(total(
      square(apply(Op::Conv, {x, state(t.graph, "w", type) * state(t.graph, "mask", type)}, window, {x.type()}))));
  const std::unique_ptr<Backend> backend = makeCpuBackend(1);
  const WeightLayouts layouts = chooseLayouts(t.graph, {"w", "mask"}, backend->layoutRules().creator);
  Graph step = storeInLayouts(t.graph, layouts);
  const Value w = state(step, "w", {DType::F32, layouts.at("w").storedShape()});
  const Values grads = gradients(step.outputs[0].value, {w, input(step, "x0", x.type())});
  step.updates.push_back({"w", w - grads[0]});
  step.outputs.push_back({"dx", grads[1]});
  expectCpuMatchesOracle(step);
  const Program program(optimiseStep(std::move(step), *backend), *backend);
  const auto repacks = [&](const Program::Step& each) {
    return onlyCopies(each.node->op) && each.node->types[0].size() == type.size();
  };
  // At most one each for the input's gradient and the weight's, and none before the forward convolution.
  EXPECT_LE(std::ranges::count_if(program.steps, repacks), 2);
  const auto convolves = [](const Program::Step& each) { return cpu::convolutionOf(*each.node).op == Op::Conv; };
  EXPECT_GT(std::ranges::find_if(program.steps, repacks), std::ranges::find_if(program.steps, convolves));
}

}  // namespace
}  // namespace onnxfit::test
