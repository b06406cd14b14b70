// The `plan` command.
#include "session/footprint.h"
#include "session/job.h"
#include "session/standings.h"

namespace onnxfit {
namespace {

Plan::Collective describeCollective(const Node& node, int64_t runs) {
  const Collective collective = Collective::of(node);
  const int64_t members = collective.grouping.size;
  const int64_t bytes = wholeBytes(node);
  const int64_t rounds = node.op != Op::AllReduce ? 1 : bytes <= kLargestOneRoundBytes ? members : 2;
  return {.kind = std::string(nameOf(node.op)),
          .reduction = node.op == Op::AllGather ? "" : std::string(nameOf(collective.reduction)),
          .group_size = members,
          .tensors = std::ssize(node.operands),
          .bytes = bytes,
          .bytes_sent = collective.reduction == Reduction::Local ? 0 : rounds * bytes * (members - 1) / members,
          .per_step = runs,
          .origin = node.origin};
}

Plan::Layout describeLayout(const std::string& name, const WeightLayout& layout) {
  Plan::Layout described{name};
  for (const auto& [packing, creator, path] : layout.parts) {
    described.parts.push_back({toString(packing.box()), toString(packing), creator, path});
  }
  return described;
}

Plan describePlan(const TrainingSetup& setup) {
  const Compiler compiler = setup.compiler(0, setup.options().threads);
  const auto programs = compileStep(setup, compiler);
  Plan plan{.replicas = setup.distribution().replicas(),
            .shard = setup.options().shard,
            .accumulate = setup.options().accumulate,
            .recompute = setup.options().recompute,
            .memory = measureMemory(programs, compiler)};
  plan.memory.optimizer += bestWeightBytes(setup, compiler);
  for (const TrainedWeight& weight : setup.weights()) plan.trainable_parameters += weight.type.size();
  for (const StoredTensor& tensor : setup.tensors()) {
    if (!tensor.isState()) continue;
    WeightLayout layout = compiler.layoutOf(tensor.name, tensor.value.shape());
    if (layout.parts.empty()) layout.parts = {{Packing::rowMajor(Box::whole(layout.shape))}};
    plan.layouts.push_back(describeLayout(tensor.name, layout));
  }
  for (const auto& [program, runs] : programs) {
    for (const auto& [kind, node, kernel] : program.steps) {
      if (kind == Program::Step::Kind::Start) plan.collectives.push_back(describeCollective(*node, runs));
      if (!onlyCopies(node->op)) continue;
      const TensorType& type = node->types[0];
      plan.copies.push_back({std::string(nameOf(node->op)), toString(type), node->origin, type.bytes(), runs});
    }
  }
  return plan;
}

}  // namespace

Plan plan(const TrainOptions& options, const Observer& observer) {
  Plan result;
  together([&] {
    TrainingSetup setup(options, onRankZero(observer));
    setup.chooseLayouts();
    fitInMemory(setup, onRankZero(observer));
    result = describePlan(setup);
  });
  return result;
}

}  // namespace onnxfit
