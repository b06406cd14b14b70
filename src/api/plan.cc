// The `plan` command.
#include <algorithm>
#include <bit>

#include "api/savings_report.h"
#include "api/task_support.h"
#include "comm/job.h"
#include "compile/footprint.h"
#include "engine/run.h"

namespace onnxfit {
namespace {

Plan::Collective describeCollective(const Node& node, int64_t runs, const Mesh& mesh, int64_t stage) {
  Plan::Collective described{.kind = std::string(nameOf(node.op)),
                             .axis = "pipeline",
                             .stage = stage,
                             .group_size = 2,
                             .tensors = static_cast<int64_t>(tensorCount(node)),
                             .bytes = wholeBytes(node),
                             .bytes_sent = node.op == Op::Send ? wholeBytes(node) : 0,
                             .messages_sent = node.op == Op::Send ? 1 : 0,
                             .per_step = runs,
                             .origin = node.origin};
  if (isPointToPoint(node.op)) return described;
  const Collective collective = Collective::of(node);
  const int64_t members = collective.grouping.size;
  const int64_t bytes = wholeBytes(node);
  const bool isSmall = node.op == Op::AllReduce && bytes <= kLargestOneRoundBytes;
  const int64_t phases = node.op == Op::AllReduce && !isSmall ? 2 : 1;
  // A library is taken to halve and double recursively.
  const auto doublings = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(members - 1)));
  described.by_library = goesToLibrary(node);
  described.axis = mesh.devices > 1 && collective.grouping == mesh.tensorGroups() ? "tensor" : "data";
  described.reduction = node.op == Op::AllGather ? "" : nameOf(collective.reduction);
  described.group_size = members;
  if (collective.reduction == Reduction::Local) return described;
  described.messages_sent = phases * (described.by_library ? doublings : members - 1);
  described.bytes_sent = isSmall ? described.messages_sent * bytes : phases * bytes * (members - 1) / members;
  return described;
}

Plan::Placement describePlacement(const std::string& name, const Distribution& distribution) {
  const auto& [splits, reasons, savedShare] = distribution.layers;
  Plan::Placement described{name, distribution.stages.homeOf(name)};
  if (reasons.contains(name)) described.reason = reasons.at(name);
  if (!splits.contains(name)) return described;
  const Split& split = splits.at(name);
  described.split_axis = split.axis;
  for (int64_t device : range(0, split.devices()))
    described.split_sizes.push_back(split.unitsOf(device) * split.unitLength());
  return described;
}

Plan::Layout describeLayout(const std::string& name, const WeightLayout& layout) {
  Plan::Layout described{name};
  for (const auto& [packing, creator, path] : layout.parts) {
    described.parts.push_back({toString(packing.box()), toString(packing), creator, path});
  }
  return described;
}

void describeSteps(const StepPrograms& step, const Mesh& mesh, int64_t stage, Plan& plan) {
  for (const auto& [program, runs] : step.programs) {
    for (const auto& [kind, node, kernel] : program.steps) {
      if (kind == Program::Step::Kind::Start) plan.collectives.push_back(describeCollective(*node, runs, mesh, stage));
      if (!onlyCopies(node->op)) continue;
      const TensorType& type = node->types[0];
      plan.copies.push_back({std::string(nameOf(node->op)), toString(type), node->origin, type.bytes(), runs});
    }
  }
}

Plan describePlan(const StepPlan& chosen, const Loader& loader) {
  const Dataset& data = *loader.data();
  const Mesh& mesh = chosen.mesh();
  Plan plan{.replicas = mesh.replicas,
            .tensor_parallel = chosen.options.tensor_parallel,
            .pipeline = chosen.options.pipeline,
            .shard = chosen.options.shard,
            .accumulate = chosen.options.accumulate,
            .recompute = chosen.options.recompute,
            .trainable_parameters = chosen.trainedParameters()};
  plan.savings = describeSavings(chosen, loader);
  const Selection fullest = fullestStep(chosen, data);
  for (int64_t stage = 0; stage < mesh.stages; ++stage) {
    const StepPrograms step(withSureSavings(chosen, data), fullest, stage);
    plan.stages.push_back(measureMemory(chosen, step));
    describeSteps(step, mesh, stage, plan);
    std::ranges::copy(step.backend->slowPaths(), back_inserter(plan.slow_paths));
  }
  plan.memory = std::ranges::max(plan.stages, {}, &Plan::Memory::total);
  for (const StoredTensor& tensor : chosen.module->tensors) {
    if (!tensor.isState()) continue;
    WeightLayout layout = chosen.states.specOf(tensor.name, 0).layout;
    if (layout.parts.empty()) layout.parts = {{Packing::rowMajor(Box::whole(layout.shape))}};
    plan.layouts.push_back(describeLayout(tensor.name, layout));
    if (mesh.splitsModel()) plan.placements.push_back(describePlacement(tensor.name, chosen.states.distribution()));
  }
  return plan;
}

}  // namespace

Plan plan(const TrainOptions& options, const Observer& observer) { return planOn(ArrayFile::read, options, observer); }

Plan planOn(const Opener& open, const TrainOptions& options, const Observer& observer) {
  Plan result;
  runJob(options, observer, [&] {
    Engine engine(options, observer);
    const Run run(engine, open(options.data), heldOutOf(options, open));
    result = describePlan(run.plan(), run.data);
  });
  return result;
}

}  // namespace onnxfit
