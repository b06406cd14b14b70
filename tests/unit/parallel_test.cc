// The partitioner, the merging of collectives and their place in the schedule.
#include <gmock/gmock.h>

#include "backends/cpu/backend.h"
#include "graph_grower.h"
#include "ir/rewrite.h"
#include "parallel/merge.h"
#include "phases.h"
#include "reference/oracle.h"
#include "replicas.h"
#include "runtime/executable.h"
#include "train/step.h"

namespace onnxfit::test {
namespace {

using ::testing::ElementsAre;

/// Every Input of at least two rows is split by its rows. States are whole, or all sharded.
PartitionSpec specFor(int64_t replica, int64_t replicas, bool shardsStates = false) {
  const Grouping all = Grouping::all(replicas);
  return {replica, all, [=](Op leaf, const std::string& name, const TensorType& type) {
            if (leaf == Op::State) return shardsStates ? Placement::shard(all) : Placement::whole();
            const bool isSplit = type.rank() > 0 && type.shape[0] > 1 && !name.starts_with("onnxfit::");
            return isSplit ? Placement::split(Split::balanced(type.shape[0], replicas)) : Placement::whole();
          }};
}

TEST(Partition, AddsUpAProductOverTheSplitAxisOnlyWhereItMust) {
  const Graph graph = parseGraph(R"(
    %x = input {name="x"} : f32[5,3]
    %w = state {name="w"} : f32[3,2]
    %y = matmul %x, %w
    %t = transpose %x {order=[1,0]}
    %g = matmul %t, %y
    %n = neg %g
    %e = exp %n
    update "w" = %e)");
  EXPECT_EQ(toText(mergeCollectives(partition(graph, specFor(1, 2)), 0)), toText(parseGraph(R"(
    %x = input {name="x"} : f32[2,3]
    %w = state {name="w"} : f32[3,2]
    %y = matmul %x, %w
    %t = transpose %x {order=[1,0]}
    %g = matmul %t, %y
    %n = neg %g
    %s = all_reduce %n {grouping=[2,1,2], reduction="add", turn=0}
    %e = exp %s
    update "w" = %e)")));
}

TEST(Partition, FollowsTheBatchWhereAReshapeMergesItUnderAnotherAxis) {
  TestGraph t;
  const Value timeFirst = transpose(t.in({6, 4, 3}), {1, 0, 2});
  const Value hidden = matmul(timeFirst, state(t.graph, "w", {DType::F32, {3, 10}}));
  t.out(total(softmax(reshape(hidden, {4, 12, 5}), 2)));
  const Graph local = partition(t.graph, specFor(0, 3));
  EXPECT_EQ(countNodes(local, Op::AllGather), 0);
  EXPECT_EQ(wholeBytes(local.outputs[0].value.node()), 4);
}

TEST(Partition, ComputesOnlyItsOwnPartOfAMask) {
  TestGraph t;
  const Value key = input(t.graph, "onnxfit::key", {DType::I64, {2}});
  const Value random =
      apply(Op::Random, {key}, {{"stream", int64_t{1}}, {"per_example", int64_t{50}}}, {{DType::F32, {8, 50}}});
  t.out(total(select(less(random, 0.5), t.in({8, 50}), 0.0)));
  const Graph local = partition(t.graph, specFor(1, 4));
  for (const Node* node : local.nodes()) EXPECT_LE(node->types[0].size(), 100) << nameOf(node->op);
}

void expectReplicaMatches(const Graph& graph, const NamedTensors& leaves, const NamedTensors& expected,
                          bool shardsStates, int64_t bucketBytes, Communicator& communicator) {
  const PartitionSpec spec = specFor(communicator.rank(), communicator.size(), shardsStates);
  const auto ownPart = [&](Op leaf, const std::string& name, const Tensor& whole) {
    const Placement placement = spec.placeLeaf(leaf, name, whole.type());
    const TensorType type = placement.localType(whole.type(), spec.replica);
    int64_t first = 0;
    if (placement.kind == Placement::Kind::Split)
      first = placement.parts.bounds[spec.replica] * whole.size() / whole.shape()[0];
    if (placement.kind == Placement::Kind::Shard)
      first = chunkOf(whole.size(), communicator.size(), spec.replica).first;
    return chunkOf(whole, {first, type.size()}).reshaped(type.shape);
  };
  const std::unique_ptr<Backend> backend = makeCpuBackend(1);
  Workspace workspace(*backend);
  NamedTensors inputs;
  for (const auto& [name, value] : leaves) inputs[name] = ownPart(Op::Input, name, value);
  for (const char* name : {"a", "b"}) workspace.write(name, ownPart(Op::State, name, leaves.at(name)));
  Executable executable(optimiseStep(mergeCollectives(partition(graph, spec), bucketBytes), *backend), workspace,
                        &communicator);
  NamedTensors actual = executable(inputs);
  for (const char* name : {"a", "b"}) {
    actual[name] = workspace.read(name);
    if (shardsStates) actual[name] = communicator.gatherChunks(actual[name], expected.at(name).type(), spec.shardGroup);
  }
  if (spec.replica + 1 == communicator.size()) expectClose(actual, expected, 2e-4);
}

TEST(Partition, RandomGraphsMatchTheOracle) {
  for (uint64_t seed = 0; seed < 120; ++seed) {
    SCOPED_TRACE(seed);
    TestGraph t;
    GraphGrower(t, seed).grow();
    const NamedTensors leaves = randomLeaves(t.graph);
    const NamedTensors expected = reference::run(t.graph, leaves);
    runReplicas(2 + static_cast<int64_t>(seed % 3), 1, [&](Communicator& communicator, int /*threads*/) {
      expectReplicaMatches(t.graph, leaves, expected, seed % 2 == 0, seed % 5 == 0 ? 0 : 1 << 20, communicator);
    });
  }
}

Ints bucketSizes(const Graph& graph) {
  Ints sizes;
  for (const Node* node : graph.nodes()) {
    if (isCollective(node->op)) sizes.push_back(std::ssize(node->operands));
  }
  return sizes;
}

TEST(Merge, JoinsOnlyWhatAgreesAndIsIndependent) {
  TestGraph t;
  const auto reduced = [](Value x, Reduction reduction = Reduction::Add, int64_t size = 4) {
    return apply(Op::AllReduce, {x}, Collective{Op::AllReduce, {4, 1, size}, reduction}.attributes());
  };
  for (int i = 0; i < 3; ++i) t.out(reduced(exp(reduced(t.in({10})))));
  t.out(reduced(t.in({10}), Reduction::Max));
  t.out(reduced(t.in({10}), Reduction::Add, 2));
  t.out(reduced(t.in({10}, DType::I32)));
  EXPECT_THAT(bucketSizes(mergeCollectives(t.graph, 1000)), ElementsAre(3, 3, 1, 1, 1));
  EXPECT_THAT(bucketSizes(mergeCollectives(t.graph, 80)), ElementsAre(2, 2, 1, 1, 1, 1, 1));
  EXPECT_EQ(bucketSizes(mergeCollectives(t.graph, 0)), Ints(9, 1));
}

/// A letter for each product (m), start (S) and finish (F) of a reduce-scatter, in a step of four layers.
std::string scheduleOfShardedStep() {
  Graph graph;
  Value x = input(graph, "x", {DType::F32, {8, 32}});
  std::vector<TrainedWeight> weights;
  for (const char* name : {"a", "b", "c", "d"}) {
    weights.push_back({.name = name, .type = {DType::F32, {32, 32}}, .shardsUpdate = true});
    x = tanh(matmul(x, state(graph, name, weights.back().type)));
  }
  graph.outputs = {{kLossSumOutput, total(x)}, {kCountOutput, full(graph, {DType::F32, {}}, 8)}};
  appendTrainingStep(graph, StepPhase::Whole, weights, Optimizer({.optimizer = "sgd"}), LossScope::AllReplicas);
  const std::unique_ptr<Backend> backend = makeCpuBackend(1);
  // Fused, as in a real step: the pieces of a guarded update would each take memory, and so be put off.
  const Program program(optimiseStep(mergeCollectives(partition(graph, specFor(0, 2)), 4096), *backend), *backend);
  std::string letters;
  for (const auto& [kind, node, kernel] : program.steps) {
    const auto& work = node->op == Op::Fused ? node->attributes.graph("body").nodes() : std::vector{node};
    letters.append(std::ranges::count(work, Op::MatMul, &Node::op), 'm');
    if (node->op == Op::ReduceScatter) letters += kind == Program::Step::Kind::Start ? 'S' : 'F';
  }
  return letters;
}

TEST(Schedule, ABucketTravelsWhileTheNextLayersGradientsAreComputed) {
  EXPECT_THAT(scheduleOfShardedStep(), ::testing::MatchesRegex("m+(Sm+F){3}SF"));
}

}  // namespace
}  // namespace onnxfit::test
