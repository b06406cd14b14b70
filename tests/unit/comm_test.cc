// The communicator on in-process replicas, against the oracle and against arithmetic done by hand.
// tests/CMakeLists.txt runs some of these again under mpirun, where each process is one of the replicas.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <set>

#include "base/cores.h"
#include "base/error.h"
#include "parallel/merge.h"
#include "passes/passes.h"
#include "reference/collectives.h"
#include "replicas.h"
#include "support.h"

namespace onnxfit::test {
namespace {

using reference::Tensors;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

void onReplicas(int64_t replicas, const std::function<void(Communicator&)>& work) {
  runReplicas(replicas, 0, [&](Communicator& communicator, int /*threads*/) { work(communicator); });
}

/// A collective over vectors whose whole lengths are `sizes`.
const Node& addCollective(TestGraph& t, const Collective& collective, DType dtype, const Ints& sizes) {
  Values operands;
  Types declared;
  for (int64_t size : sizes) {
    const int64_t chunk = ceilDiv(size, collective.grouping.size);
    operands.push_back(t.in({collective.op == Op::AllGather ? chunk : size}, dtype));
    if (collective.op != Op::AllReduce) declared.push_back({dtype, {collective.op == Op::AllGather ? size : chunk}});
  }
  return t.graph.add(collective.op, operands, collective.attributes(), declared);
}

/// Any replica can draw any other's.
Tensors operandsOf(const Node& node, int64_t replica) {
  Random random(1000 * node.id + replica);
  Tensors operands;
  for (Value operand : node.operands) operands.push_back(randomTensor(random, operand.type()));
  return operands;
}

Tensors oracleResults(const Node& node, int64_t replica) {
  const Grouping grouping = Collective::of(node).grouping;
  std::vector<Tensors> members;
  for (int64_t i = 0; i < grouping.size; ++i) members.push_back(operandsOf(node, grouping.peerOf(replica, i)));
  return reference::evaluateCollective(node, members, grouping.memberOf(replica));
}

/// A collective that has been started.
class Running {
 public:
  Running(Communicator& communicator, const Node& node, Tensors operands, bool inPlace = false)
      : communicator_(communicator),
        transfer_(communicator.prepare(node)),
        operands_(std::move(operands)),
        staging_(stagingBytes(node)) {
    for (Tensor& operand : operands_) addresses_.push_back(operand.data());
    for (const TensorType& type : node.types) {
      // Ones, so that padding has to be written.
      results_.push_back(inPlace ? operands_[results_.size()] : Tensor::scalar(type.dtype, 1).strided(type.shape, {0}));
      addresses_.push_back(results_.back().data());
    }
    transfer_->connect();
    communicator.start(*transfer_, addresses_.data(), staging_.data());
  }

  Tensors finish() {
    communicator_.finish(*transfer_);
    return results_;
  }

 private:
  Communicator& communicator_;
  std::unique_ptr<Transfer> transfer_;
  Tensors operands_;
  Tensors results_;
  std::vector<std::byte*> addresses_;
  std::vector<std::byte> staging_;
};

void expectMatchesOracle(const Tensors& results, const Node& node, int64_t replica) {
  const Tensors expected = oracleResults(node, replica);
  const Collective collective = Collective::of(node);
  const bool addsFloats = node.types[0].dtype == DType::F32 && collective.reduction <= Reduction::Mean;
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i] == expected[i]) continue;
    SCOPED_TRACE(fmt::format("{} {} of {} on replica {}", nameOf(node.op), nameOf(collective.reduction),
                             toString(wholeType(node, i)), replica));
    // A fused multiply-add may round a sum of squares differently.
    const double tolerance = addsFloats ? 1e-5 : isFloat(results[i].dtype()) ? 1e-14 : 0;
    EXPECT_THAT(results[i].reals(), testing::Pointwise(testing::DoubleNear(tolerance), expected[i].reals()));
  }
}

void expectAllMatchOracle(const Graph& graph, int64_t replicas) {
  onReplicas(replicas, [&](Communicator& communicator) {
    const int64_t self = communicator.rank();
    for (const Node* node : graph.nodes()) {
      if (!isCollective(node->op)) continue;
      expectMatchesOracle(Running(communicator, *node, operandsOf(*node, self)).finish(), *node, self);
    }
  });
}

void addEveryKind(TestGraph& t, const Grouping& grouping, DType dtype, const Ints& sizes) {
  addCollective(t, {Op::AllGather, grouping}, dtype, sizes);
  for (int reduction = 0; reduction <= static_cast<int>(Reduction::Local); ++reduction) {
    for (const Op op : {Op::AllReduce, Op::ReduceScatter}) {
      addCollective(t, {op, grouping, static_cast<Reduction>(reduction)}, dtype, sizes);
    }
  }
}

TEST(Collectives, ByTheLibraryInEveryGroupAndForUnevenChunks) {
  TestGraph t;
  for (const Grouping& grouping : {Grouping{4, 1, 4}, Grouping{4, 1, 2}, Grouping{4, 2, 2}}) {
    for (const DType dtype : {DType::F32, DType::I64, DType::U8}) addEveryKind(t, grouping, dtype, {1, 0, 9, 20000});
  }
  for (const Node* node : t.graph.nodes()) {
    if (isCollective(node->op)) t.out(node->result());
  }
  const Graph graph = handToLibrary(t.graph);
  EXPECT_EQ(std::ranges::count_if(graph.nodes(), [](const Node* node) { return goesToLibrary(*node); }), 3 * 7);
  expectAllMatchOracle(graph, 4);
}

using RowsByReplica = std::vector<std::vector<double>>;

/// Each replica's result, for one operand each.
RowsByReplica resultsFor(Op op, Reduction reduction, DType dtype, const RowsByReplica& operands) {
  const int64_t replicas = std::ssize(operands);
  const int64_t whole = std::ssize(operands[0]) * (op == Op::AllGather ? replicas : 1);
  TestGraph t;
  const Node& node = addCollective(t, {op, Grouping::all(replicas), reduction}, dtype, {whole});
  RowsByReplica results(replicas);
  onReplicas(replicas, [&](Communicator& communicator) {
    const Tensor own = Tensor::ofReals(node.operands[0].type(), operands[communicator.rank()]);
    results[communicator.rank()] = Running(communicator, node, {own}).finish()[0].reals();
  });
  return results;
}

TEST(Groupings, HaveTheDocumentedMembers) {
  const Grouping grouping = {8, 2, 2};
  std::set<Ints> groups;
  for (int64_t replica = 0; replica < 8; ++replica) {
    groups.insert({grouping.peerOf(replica, 0), grouping.peerOf(replica, 1)});
    EXPECT_EQ(grouping.peerOf(replica, grouping.memberOf(replica)), replica);
  }
  EXPECT_THAT(groups, ElementsAre(Ints{0, 2}, Ints{1, 3}, Ints{4, 6}, Ints{5, 7}));
  EXPECT_EQ((Grouping{8, 1, 2}.complement()), (Grouping{8, 2, 4}));
  EXPECT_EQ((Grouping{8, 2, 4}.complement()), (Grouping{8, 1, 2}));
  EXPECT_FALSE((Grouping{8, 3, 2}.isPossible()));
}

TEST(Collectives, ReduceAsByHand) {
  using enum Reduction;
  const RowsByReplica operands = {{1, -2, 0, 0}, {2, -3, 5, 0}, {4, 0, -1, 0}};
  const auto reduced = [&](Reduction reduction) { return resultsFor(Op::AllReduce, reduction, DType::I32, operands); };
  EXPECT_THAT(reduced(Add), Each(ElementsAre(7, -5, 4, 0)));
  EXPECT_THAT(reduced(Mean), Each(ElementsAre(2, -1, 1, 0)));
  EXPECT_THAT(reduced(Multiply), Each(ElementsAre(8, 0, 0, 0)));
  EXPECT_THAT(reduced(Min), Each(ElementsAre(1, -3, -1, 0)));
  EXPECT_THAT(reduced(Max), Each(ElementsAre(4, 0, 5, 0)));
  EXPECT_THAT(reduced(And), Each(ElementsAre(1, 0, 0, 0)));
  EXPECT_THAT(reduced(Or), Each(ElementsAre(1, 1, 1, 0)));
  EXPECT_THAT(reduced(SumOfSquares), Each(ElementsAre(21, 13, 26, 0)));
  EXPECT_EQ(reduced(Local), operands);
}

TEST(Collectives, ScatterAndGatherAsByHand) {
  const RowsByReplica operands = {{1, 2, 3}, {10, 20, 30}};
  EXPECT_EQ(resultsFor(Op::ReduceScatter, Reduction::Add, DType::F32, operands), (RowsByReplica{{11, 22}, {33, 0}}));
  EXPECT_EQ(resultsFor(Op::ReduceScatter, Reduction::Local, DType::F32, operands), (RowsByReplica{{1, 2}, {30, 0}}));
  EXPECT_THAT(resultsFor(Op::AllGather, Reduction::Add, DType::F32, operands), Each(ElementsAre(1, 2, 3, 10, 20, 30)));
}

TEST(Collectives, KeepNaNInAMinimumOrMaximum) {
  for (const Reduction reduction : {Reduction::Min, Reduction::Max}) {
    EXPECT_THAT(resultsFor(Op::AllReduce, reduction, DType::F32, {{NAN, 1}, {1, NAN}}), Each(Each(testing::IsNan())));
  }
}

TEST(Collectives, MatchTheOracleInEveryGrouping) {
  for (const Grouping& grouping :
       std::vector<Grouping>{{1, 1, 1}, {2, 1, 2}, {2, 2, 1}, {3, 1, 3}, {6, 2, 3}, {8, 2, 2}, {8, 1, 4}, {8, 1, 8}}) {
    TestGraph t;
    addEveryKind(t, grouping, DType::F32, {0});
    addEveryKind(t, grouping, DType::F32, {1, 0, 7, 2, 16});
    addEveryKind(t, grouping, DType::F64, {3, 521, 0, 1});  // Too large for one round.
    expectAllMatchOracle(t.graph, grouping.replicas);
  }
}

TEST(Collectives, MatchTheOracleInEveryDType) {
  TestGraph t;
  for (int dtype = 0; dtype <= static_cast<int>(DType::F64); ++dtype) {
    addEveryKind(t, Grouping::all(3), static_cast<DType>(dtype), {1, 29});
  }
  addCollective(t, {Op::AllReduce, Grouping::all(3), Reduction::Mean}, DType::F32, {20011});  // Several tiles.
  expectAllMatchOracle(t.graph, 3);
}

// MPI cuts a long piece up, and bundles short ones.
TEST(Collectives, CarryLongAndShortPiecesInOneMessage) {
  Ints sizes(140, 93'000);
  sizes.insert(sizes.begin() + 1, {13'000'001, 2, 100'000});
  TestGraph t;
  const Node& node = addCollective(t, {Op::AllGather, Grouping::all(3)}, DType::U8, sizes);
  // Each tensor is a stretch of one text that has no short period, so a misplaced byte shows.
  Tensor text({DType::U8, {13'001'000}});
  for (uint32_t i = 0; i < 4099; ++i) text.setInteger(i, i * i * 2654435761U >> 24);
  for (int64_t i = 4099; i < text.size(); i *= 2)
    std::memcpy(text.data() + i, text.data(), std::min(i, text.size() - i));
  const auto stretch = [&](int64_t first, int64_t count) { return text.strided({count}, {1}, first); };
  onReplicas(3, [&](Communicator& communicator) {
    Tensors chunks;
    for (int64_t i = 0; i < std::ssize(sizes); ++i) {
      chunks.push_back(stretch(i + chunkOf(sizes[i], 3, communicator.rank()).first, node.operands[i].size()));
    }
    const Tensors results = Running(communicator, node, chunks).finish();
    for (int64_t i = 0; i < std::ssize(sizes); ++i) EXPECT_TRUE(results[i] == stretch(i, sizes[i])) << i;
  });
}

TEST(Collectives, TakeChunksWithoutPadding) {
  onReplicas(4, [](Communicator& communicator) {
    const Grouping all = Grouping::all(4);
    const TensorType whole = {DType::I64, {5}};
    const TensorType own = {DType::I64, {chunkOf(5, 4, communicator.rank()).count}};  // 2, 2, 1 and 0.
    TestGraph t;
    const Node& node =
        t.graph.add(Op::ReduceScatter, {t.in({5}, DType::I64)}, Collective{Op::ReduceScatter, all}.attributes(), {own});
    const Tensor chunk = Running(communicator, node, {Tensor::ofInts(whole, {1, 2, 3, 4, 5})}).finish()[0];
    EXPECT_THAT(communicator.gatherChunks(chunk, whole, all).integers(), ElementsAre(4, 8, 12, 16, 20));
  });
}

TEST(Collectives, GiveTheSameBitsMergedOrApart) {
  const Ints sizes = {5, 1, 0, 1031, 64};
  onReplicas(3, [&](Communicator& communicator) {
    for (const Op op : {Op::AllReduce, Op::ReduceScatter, Op::AllGather}) {
      TestGraph t;
      const Node& merged = addCollective(t, {op, Grouping::all(3)}, DType::F32, sizes);
      const Tensors operands = operandsOf(merged, communicator.rank());
      const Tensors results = Running(communicator, merged, operands).finish();
      for (size_t i = 0; i < sizes.size(); ++i) {
        const Node& alone = addCollective(t, {op, Grouping::all(3)}, DType::F32, {sizes[i]});
        EXPECT_EQ(Running(communicator, alone, {operands[i]}).finish()[0], results[i]);
      }
    }
  });
}

TEST(Collectives, AllReduceInPlaceGivesEveryMemberTheSameBits) {
  for (const int64_t size : {7, 9001}) {
    TestGraph t;
    const Node& node = addCollective(t, {Op::AllReduce, Grouping::all(4)}, DType::F32, {size, 3});
    std::vector<Tensors> results(4);
    onReplicas(4, [&](Communicator& communicator) {
      const int64_t self = communicator.rank();
      results[self] = Running(communicator, node, operandsOf(node, self), /*inPlace=*/true).finish();
    });
    expectMatchesOracle(results[0], node, 0);
    EXPECT_THAT(results, Each(results[0]));
  }
}

TEST(Collectives, OverlapAndFinishInAnyOrder) {
  TestGraph t;
  std::vector<const Node*> nodes;
  for (const Grouping& grouping : {Grouping::all(4), Grouping{4, 1, 2}, Grouping{4, 2, 2}}) {
    for (const Op op : {Op::AllReduce, Op::ReduceScatter, Op::AllGather}) {
      nodes.push_back(&addCollective(t, {op, grouping}, DType::I64, {3, 600}));
    }
  }
  onReplicas(4, [&](Communicator& communicator) {
    const int64_t self = communicator.rank();
    Random random(self);
    for (int repeat = 0; repeat < 5; ++repeat) {
      std::vector<Running> running;
      running.reserve(nodes.size());
      for (const Node* node : nodes) running.emplace_back(communicator, *node, operandsOf(*node, self));
      Ints order = range(0, std::ssize(nodes));
      std::ranges::shuffle(order, random);
      for (int64_t i : order) expectMatchesOracle(running[i].finish(), *nodes[i], self);
    }
  });
}

TEST(Collectives, AreNeverConstant) {
  TestGraph t;
  t.out(
      apply(Op::AllReduce, {constant(t.graph, Ints{1, 2})}, Collective{Op::AllReduce, Grouping::all(2)}.attributes()));
  EXPECT_EQ(countNodes(simplify(t.graph), Op::AllReduce), 1);
  EXPECT_THAT(rejectionOf([&] { reference::run(t.graph, {}); }), HasSubstr("depends on other replicas"));
}

TEST(Communicators, GatherTextsOfAnyLength) {
  onReplicas(3, [](Communicator& communicator) {
    EXPECT_THAT(communicator.gatherText(std::string(2 * communicator.rank(), 'a')), ElementsAre("", "aa", "aaaa"));
    EXPECT_THAT(communicator.gatherText(""), ElementsAre("", "", ""));
  });
}

/// What `together` throws on each replica. They must be able to go on afterwards.
std::vector<std::string> errorsOf(int64_t replicas, const std::function<void(Communicator&)>& work) {
  std::vector<std::string> errors(replicas);
  onReplicas(replicas, [&](Communicator& communicator) {
    std::string& error = errors[communicator.rank()];
    try {
      communicator.together([&] { work(communicator); });
    } catch (const UserError& fault) {
      error = std::string("user: ") + fault.what();
    } catch (const Error& fault) {
      error = std::string("error: ") + fault.what();
    } catch (const std::bad_alloc&) {
      error = "memory";
    }
  });
  return errors;
}

TEST(Failures, ReachReplicasThatCheckInOrHaveFinished) {
  for (const int checkIns : {0, 2}) {
    const auto errors = errorsOf(5, [&](Communicator& communicator) {
      if (communicator.rank() >= 3) reject("bad example {}", communicator.rank());
      for (int i = 0; i < checkIns; ++i) communicator.checkIn(7);
    });
    const std::string told = "user: rank 3: bad example 3";
    EXPECT_THAT(errors, ElementsAre(told, told, told, "user: bad example 3", told));
  }
}

TEST(Failures, KeepTheirKind) {
  const auto thrownByRank = [](int64_t rank, const auto& error) {
    return errorsOf(2, [&](Communicator& communicator) {
      if (communicator.rank() == rank) throw error;
    });
  };
  EXPECT_THAT(thrownByRank(0, Error("disk full")), Each("error: disk full"));
  EXPECT_THAT(thrownByRank(1, std::bad_alloc()), Each("memory"));
}

TEST(Failures, ThatAllShareNameNoRank) {
  EXPECT_THAT(errorsOf(3, [](Communicator& /*communicator*/) { reject("no such file"); }), Each("user: no such file"));
}

TEST(Failures, AreAgreedOnceAtAnyDepth) {
  const auto errors = errorsOf(3, [](Communicator& communicator) {
    if (communicator.rank() == 0) reject("early");
    communicator.together([&] { communicator.together([&] { communicator.checkIn(1); }); });
  });
  EXPECT_THAT(errors, Each("user: early"));
}

TEST(Failures, IncludeFingerprintsThatDiffer) {
  const auto errors = errorsOf(6, [](Communicator& communicator) { communicator.checkIn(communicator.rank() / 5); });
  EXPECT_THAT(errors, Each(HasSubstr("different things")));
}

TEST(Failures, ReachTheCallerOfRunReplicas) {
  const auto failOnLast = [](Communicator& communicator) {
    if (communicator.rank() == 2) reject("late");
  };
  EXPECT_EQ(rejectionOf([&] { onReplicas(3, failOnLast); }), "rank 2: late");
}

TEST(Replicas, ShareTheCoresAndGiveThemBack) {
  const std::vector<int> before = allowedCores();
  std::vector<std::vector<int>> shares(2);
  runReplicas(2, 5, [&](Communicator& communicator, int threads) {
    EXPECT_EQ(threads, 2);
    shares[communicator.rank()] = allowedCores();
  });
  EXPECT_EQ(allowedCores(), before);
  if (before.size() < 2) return;
  shares[0].insert(shares[0].end(), shares[1].begin(), shares[1].end());
  EXPECT_EQ(shares[0], before);
}

TEST(Replicas, MustBeAPossibleNumber) {
  for (const int64_t replicas : {0, -1, 1025}) {
    EXPECT_THAT(rejectionOf([&] { onReplicas(replicas, nullptr); }), HasSubstr("between 1 and 1024"));
  }
}

/// Sets variables for as long as it lives.
class Environment {
 public:
  Environment(std::initializer_list<std::pair<const char*, const char*>> variables) : variables_(variables) {
    for (const auto& [name, value] : variables_) setenv(name, value, 1);
  }
  ~Environment() {
    for (const auto& variable : variables_) unsetenv(variable.first);
  }

 private:
  std::vector<std::pair<const char*, const char*>> variables_;
};

TEST(Launches, NeedSeveralProcesses) {
  const Environment batchScript = {{"SLURM_PROCID", "2"}, {"SLURM_NTASKS", "4"}};
  EXPECT_FALSE(findLaunch());
  const Environment step = {{"SLURM_STEP_NUM_TASKS", "4"}};
  EXPECT_THAT(findLaunch(), testing::Optional(testing::FieldsAre(2, 4, false)));
  const Environment pmix = {{"PMIX_RANK", "7"}};
  EXPECT_THAT(findLaunch(), testing::Optional(testing::FieldsAre(7, std::nullopt, false)));
  const Environment mpirunOfOne = {{"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "1"}};
  EXPECT_FALSE(findLaunch());
}

TEST(Launches, AreRefusedWithoutTheModule) {
  const Environment job = {{"PMI_RANK", "0"}, {"PMI_SIZE", "2"}, {"ONNXFIT_MPI_MODULE", "no/such/module.so"}};
  EXPECT_THAT(rejectionOf([] { onReplicas(2, nullptr); }), HasSubstr("the MPI module did not load"));
}

}  // namespace
}  // namespace onnxfit::test
