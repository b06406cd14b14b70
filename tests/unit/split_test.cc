#include <gmock/gmock.h>

#include "ir/builder.h"
#include "ir/text.h"
#include "parallel/choose_splits.h"
#include "parallel/take_stage.h"
#include "parallel/timetable.h"
#include "support.h"

namespace onnxfit::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr const char* kMlp = R"(
    %x = input {name="x"} : f32[2,4]
    %up = state {name="up"} : f32[4,5]
    %down = state {name="down"} : f32[5,4]
    %h = matmul %x, %up
    %a = tanh %h
    %y = matmul %a, %down
    output "y" = %y)";

TEST(SplitTensors, TakesAnMlpByColumnsThenRows) {
  const Graph graph = parseGraph(kMlp);
  EXPECT_EQ(toText(splitTensors(graph, chooseSplits(graph, 2, {}).splits, {.devices = 2}, 1)), toText(parseGraph(R"(
    %x = input {name="x"} : f32[2,4]
    %up = state {name="up"} : f32[4,2]
    %down = state {name="down"} : f32[2,4]
    %h = matmul %x, %up
    %a = tanh %h
    %y = matmul %a, %down
    %s = all_reduce %y {grouping=[2,1,2], reduction="add"}
    %g = straight_through %s, %y
    output "y" = %g)")));
}

TEST(ChooseSplits, LeavesABlockWholeIfAnotherReaderNeedsAllOfIt) {
  Graph graph = parseGraph(kMlp);
  graph.setOrigin("the softmax");
  graph.outputs.push_back({"p", apply(Op::Softmax, {graph.outputs[0].value.operand(0)})});
  const SplitChoice choice = chooseSplits(graph, 2, {});
  EXPECT_TRUE(choice.splits.empty());
  EXPECT_THAT(choice.reasons.at("down"), HasSubstr("the softmax needs all"));
}

TEST(Split, TakesADevicesUnitsFromEachUnequalRun) {
  const Split split = Split::balanced(3, 2).withInners({2, 1});
  const Tensor whole = Tensor::ofInts({DType::I64, {9}}, range(0, 9));
  EXPECT_THAT(split.takePart(whole, 0).integers(), ElementsAre(0, 1, 2, 3, 6, 7));
  EXPECT_THAT(split.takePart(whole, 1).integers(), ElementsAre(4, 5, 8));
}

TEST(TakeStage, ReceivesWhatCrossesAndSendsTheOutputsBack) {
  const StagePlan plan{{{"up", 0}, {"down", 1}}};
  const Graph last = takeStage(markStages(parseGraph(kMlp), plan), std::bind_front(&StagePlan::homeOf, &plan),
                               {.stages = 2}, {.stage = 1});
  std::vector<Op> ops;
  for (const Node* node : last.nodes()) ops.push_back(node->op);
  EXPECT_THAT(ops, ElementsAre(Op::State, Op::Receive, Op::MatMul, Op::Send));
}

TEST(Timetable, AlternatesAndRespectsEveryDependency) {
  constexpr int64_t kStages = 4;
  constexpr int64_t kMicroBatches = 9;
  const Timetable table(kStages, kMicroBatches);
  for (int64_t stage = 0; stage < kStages; ++stage) {
    for (int64_t i = 0; i < kMicroBatches; ++i) {
      const int64_t forward = table.slotOf(stage, i, false);
      const int64_t backward = table.slotOf(stage, i, true);
      const int64_t inFlight = kStages - stage;
      EXPECT_TRUE(stage == 0 || table.slotOf(stage - 1, i, false) < forward);
      EXPECT_TRUE(stage == 0 || table.slotOf(stage - 1, i, true) > backward);
      EXPECT_LT(table.slotOf(stage, std::min(i + inFlight, kMicroBatches) - 1, false), backward);
      EXPECT_TRUE(i + inFlight >= kMicroBatches || backward < table.slotOf(stage, i + inFlight, false));
    }
  }
}

TEST(Mesh, GivesALayerNeighbouringRanks) {
  const Mesh mesh{.devices = 2, .replicas = 3, .stages = 2};
  EXPECT_EQ(mesh.tensorGroups().peerOf(9, 0), 8);
  const Grouping replicas = mesh.amongRanks(Grouping::all(3));
  EXPECT_THAT((Ints{replicas.peerOf(9, 0), replicas.peerOf(9, 1), replicas.peerOf(9, 2)}), ElementsAre(7, 9, 11));
}

}  // namespace
}  // namespace onnxfit::test
