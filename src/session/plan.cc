// The `plan` command.
#include <algorithm>

#include "base/error.h"
#include "runtime/program.h"
#include "session/job.h"
#include "session/setup.h"

namespace onnxfit {
namespace {

/// The programs of one full step, each with the number of times that it runs.
std::vector<std::pair<Program, int64_t>> compileStep(const TrainingSetup& setup, const Compiler& compiler) {
  Dataset data = setup.data().share();
  std::vector<std::pair<Program, int64_t>> programs;
  std::map<std::pair<const Recipe*, int64_t>, size_t> places;
  for (const auto& [recipe, first, count] : setup.microBatches(setup.fullBatchSize())) {
    const auto [place, isNew] = places.try_emplace({&recipe, count}, programs.size());
    if (isNew) {
      const Batch batch = setup.batcher(0).batch(data, range(first, first + count));
      programs.emplace_back(Program(compiler.compile(recipe, batch), compiler.backend()), 0);
    }
    ++programs[place->second].second;
  }
  return programs;
}

/// What collectives hold of the arena at the step where it is fullest.
int64_t bytesInTransit(const MemoryPlan& memory) {
  std::map<int, std::pair<int64_t, int64_t>> changes;
  for (const Buffer& buffer : memory.buffers) {
    if (buffer.space != Buffer::Space::Arena) continue;
    for (const auto& [step, bytes] :
         {std::pair(buffer.firstStep, buffer.bytes), {buffer.lastStep + 1, -buffer.bytes}}) {
      changes[step].first += bytes;
      changes[step].second += buffer.isCommunicated ? bytes : 0;
    }
  }
  std::pair<int64_t, int64_t> live;
  std::pair<int64_t, int64_t> fullest;
  for (const auto& [step, change] : changes) {
    live = {live.first + change.first, live.second + change.second};
    fullest = std::max(fullest, live);
  }
  return fullest.second;
}

Plan::Memory measureMemory(const std::vector<std::pair<Program, int64_t>>& programs, const Compiler& compiler) {
  Plan::Memory memory;
  std::map<std::string, int64_t> states;
  for (const auto& [program, runs] : programs) {
    for (const auto& [name, value] : program.graph().updates) states[name] = value.type().bytes();
    memory.constants += program.memory.constantBytes;
    const int64_t arena = program.memory.arenaBytes + program.scratchBytes;
    if (arena <= memory.activations + memory.in_transit) continue;
    memory.in_transit = bytesInTransit(program.memory);
    memory.activations = arena - memory.in_transit;
  }
  for (const StoredTensor& tensor : compiler.tensors()) {
    if (!tensor.isState()) continue;
    memory.weights += compiler.placeState(tensor.name, stateType(tensor)).localType(stateType(tensor), 0).bytes();
    states.erase(tensor.name);
  }
  for (const auto& [name, bytes] : states) {
    (isGradientAccumulator(name) || isOutputAccumulator(name) ? memory.gradients : memory.optimizer) += bytes;
  }
  return memory;
}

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
            .memory = measureMemory(programs, compiler)};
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
    result = describePlan(setup);
  });
  return result;
}

}  // namespace onnxfit
