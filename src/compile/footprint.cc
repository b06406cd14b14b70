#include "compile/footprint.h"

#include <algorithm>

#include "base/system.h"
#include "comm/launch.h"
#include "plan/paging.h"
#include "runtime/workspace.h"

namespace onnxfit {
namespace {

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

/// A split model is written a tensor at a time, which then exists in parts and whole.
int64_t bytesForWriting(const StepPlan& plan) {
  int64_t all = 0;
  int64_t largest = 0;
  for (const TrainedWeight& weight : plan.weights) {
    all += weight.type.bytes();
    largest = std::max(largest, weight.type.bytes());
  }
  return plan.mesh().splitsModel() ? 2 * largest : all;
}

}  // namespace

StepPlan withSureSavings(StepPlan plan, const Dataset& data) {
  const Objective& objective = *plan.module->objective;
  const auto hasTokens = [&](const auto& input) {
    return input.second.lengthAxis && data.arrays().contains(input.first);
  };
  plan.options.keep_padding |=
      objective.maskIn(data).name.empty() && std::ranges::any_of(objective.inputs().roles, hasTokens);
  return plan;
}

Selection fullestStep(const StepPlan& plan, const Dataset& data) {
  constexpr int64_t kExamplesAtOnce = 4096;
  const MaskArray mask = plan.module->objective->maskIn(data);
  const int64_t size = plan.stepSize(data);
  if (mask.name.empty()) return Selection::of(data, range(0, size));
  std::set<std::pair<int64_t, int64_t>> longest;  // Minus the tokens, and the example.
  for (int64_t first = 0; first < data.size(); first += kExamplesAtOnce) {
    const Ints counts = mask.countTokens(data, range(first, std::min(first + kExamplesAtOnce, data.size())));
    for (int64_t i = 0; i < std::ssize(counts); ++i) {
      longest.emplace(-counts[i], first + i);
      if (std::ssize(longest) > size) longest.erase(std::prev(longest.end()));
    }
  }
  Ints examples;
  for (const auto& [tokens, example] : longest) examples.push_back(example);
  return Selection::of(data, examples);
}

StepPrograms::StepPrograms(const StepPlan& plan, const Selection& step, int64_t stage)
    : rank(plan.mesh().rankAt({.stage = stage})), backend(makeBackend(plan.options, plan.options.threads)) {
  Compiler compiler(rank, *backend, plan.options.threads);
  const std::vector<Chunk> runs = plan.batching.runsOf(step.size());
  std::map<std::pair<StepPhase, int64_t>, size_t> places;
  for (size_t i = 0; i < runs.size(); ++i) {
    const GraphSpec spec = GraphSpec::ofStep(i, runs.size());
    const auto [place, isNew] = places.try_emplace({spec.phase, runs[i].count}, programs.size());
    if (isNew) {
      // Any micro-batch may be the one with the longest examples.
      Batch batch = Batcher(plan.batching).batch(step, {0, runs[i].count});
      const Variant variant = compiler.prepare(plan, spec, batch);
      programs.emplace_back(
          Program(compiler.compile(plan, spec, batch, variant), *backend, !plan.options.offload.empty()), 0);
    }
    ++programs[place->second].second;
  }
}

Plan::Memory measureMemory(const StepPlan& plan, const StepPrograms& step) {
  using enum StateKind;
  Plan::Memory memory;
  std::set<std::string> inPlace;
  for (const StoredTensor& tensor : plan.module->tensors) {
    if (tensor.isState() && plan.readsInPlace(tensor, step.rank)) inPlace.insert(tensor.name);
  }
  const auto heldBytes = [&](const std::string& name) {
    return plan.states.specOf(name, step.rank).chunk.count * byteSize(plan.states.at(name).type.dtype);
  };
  const auto isPaged = [&](const std::string& name) {
    return inPlace.contains(name) ? plan.options.page_weights
                                  : plan.offloads(name) && heldBytes(name) >= Workspace::kSmallestOffloaded;
  };
  std::map<std::string, int64_t> updated;
  std::set<std::pair<std::string, std::string>> packed;
  for (const auto& [program, runs] : step.programs) {
    for (const auto& [name, value] : program.graph().updates) updated[name] = isPaged(name) ? 0 : value.type().bytes();
    for (const Program::Step& each : program.steps) {
      const std::optional<Program::StateForm> form = program.stateFormOf(each);
      if (form && plan.keepsPacked(form->state) && packed.emplace(form->state, form->name).second)
        memory.weights += form->bytes;
    }
    memory.constants += program.memory.constantBytes;
    memory.paged = std::max(memory.paged, peakResidentBytes(program.memory, planResidences(program.memory, isPaged)));
    const int64_t arena = program.memory.arenaBytes + program.scratchBytes;
    if (arena <= memory.activations + memory.in_transit) continue;
    memory.in_transit = bytesInTransit(program.memory);
    memory.activations = arena - memory.in_transit;
  }
  for (const auto& [name, bytes] : updated) {
    const StateKind kind = plan.states.at(name).kind;
    if (kind == Moment || kind == TouchedRows) memory.optimizer += bytes;
    if (kind == Gradient || kind == GradientRows || kind == Total) memory.gradients += bytes;
  }
  for (const auto& [name, type] : plan.states.ofKinds({TrainedWeight, FrozenWeight, Statistic}))
    memory.weights += isPaged(name) ? 0 : heldBytes(name);
  for (const std::string& name : plan.options.keep_best ? plan.states.namesOf(BestWeight) : onnx::Names())
    memory.optimizer += isPaged(name) ? 0 : heldBytes(name);
  plan.module->releasePages();
  memory.process = residentBytes();
  return memory;
}

ProcessNeed measureOwnNeed(const StepPlan& plan, const Selection& step) {
  const Mesh& mesh = plan.mesh();
  const std::optional<Launch> launch = findLaunch();
  const int64_t copies = launch ? 1 : mesh.devices * mesh.replicas;
  int64_t training = 0;
  int64_t writing = rank() == 0 ? bytesForWriting(plan) : 0;
  int64_t process = 0;
  for (int64_t stage : launch ? Ints{mesh.positionOf(launch->rank).stage} : range(0, mesh.stages)) {
    const Plan::Memory memory = measureMemory(plan, {plan, step, stage});
    training += copies * (memory.total() - memory.process);
    writing += copies * memory.weights;
    process = memory.process;
  }
  return {process, std::max(training, writing)};
}

}  // namespace onnxfit
