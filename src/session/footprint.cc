#include "session/footprint.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "base/resident.h"
#include "comm/launch.h"
#include "session/job.h"
#include "session/room.h"
#include "session/standings.h"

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

int64_t parseSize(const std::string& text) {
  constexpr double kLargest = 1e18;
  double amount = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), amount).ptr;
  std::string unit(end, text.data() + text.size());
  std::erase(unit, ' ');
  std::ranges::transform(unit, unit.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  if (unit.ends_with('b')) unit.pop_back();
  const double base = unit.size() == 2 && unit.back() == 'i' ? 1024 : 1000;
  const size_t prefix =
      unit.size() == (base == 1024 ? 2 : 1) ? std::string_view("kmgt").find(unit[0]) : std::string::npos;
  const bool isKnown = unit.empty() || prefix != std::string::npos;
  if (!unit.empty() && isKnown) amount *= std::pow(base, prefix + 1);
  if (!isKnown || !(amount >= 1 && amount < kLargest)) {
    reject("--memory-limit must be a size such as 800MB or 1.5GiB, not \"{}\"", text);
  }
  return static_cast<int64_t>(amount);
}

/// A split model is written a tensor at a time, which then exists in parts and whole.
int64_t bytesForWriting(const TrainingSetup& setup) {
  int64_t all = 0;
  int64_t largest = 0;
  for (const TrainedWeight& weight : setup.weights()) {
    all += weight.type.bytes();
    largest = std::max(largest, weight.type.bytes());
  }
  return setup.distribution().mesh.splitsModel() ? 2 * largest : all;
}

struct ProcessNeed {
  int64_t held;  ///< Already.
  int64_t more;  ///< At its peak.
};

ProcessNeed measureOwnNeed(const TrainingSetup& setup, const PlannedCut& cut = {}) {
  const Mesh& mesh = setup.distribution().mesh;
  const std::optional<Launch> launch = findLaunch();
  const int64_t copies = launch ? 1 : mesh.devices * mesh.replicas;
  int64_t training = 0;
  int64_t writing = rank() == 0 ? bytesForWriting(setup) : 0;
  int64_t process = 0;
  for (int64_t stage : launch ? Ints{mesh.positionOf(launch->rank).stage} : range(0, mesh.stages)) {
    const Compiler compiler = compilerOfStage(setup, stage);
    const Plan::Memory memory = measureMemory(setup, compileStep(setup, compiler, cut), compiler);
    training += copies * (memory.total() - memory.process);
    writing += copies * memory.weights;
    process = memory.process;
  }
  return {process, std::max(training, writing)};
}

int64_t withMargin(int64_t bytes) {
  // Page tables, huge pages that are partly used, and the executables of other batch shapes.
  constexpr double kMargin = 1.03;
  return static_cast<int64_t>(kMargin * static_cast<double>(bytes));
}

/// The peak of the process that needs the most.
int64_t measureNeed(const TrainingSetup& setup) {
  const auto [held, more] = measureOwnNeed(setup);
  return largestOnAnyRank(withMargin(held + more));
}

/// The fastest first: micro-batches repeat no arithmetic.
std::vector<MemoryChoice> choicesFor(const TrainingSetup& setup, bool mayMicroBatch) {
  const TrainOptions& options = setup.options();
  Ints counts = {options.accumulate};
  const int64_t most = mayMicroBatch ? ceilDiv(setup.fullBatchSize(), setup.distribution().replicas()) : 1;
  while (counts.back() < most) counts.push_back(std::min(2 * counts.back(), most));
  std::vector<MemoryChoice> choices;
  for (int64_t count : counts) choices.push_back({count, options.recompute});
  for (int64_t count : options.recompute == "all" ? Ints() : counts) choices.push_back({count, "all"});
  return choices;
}

std::string describe(const MemoryChoice& choice) {
  return fmt::format("--accumulate {} --recompute {}", choice.accumulate, choice.recompute);
}

/// Far more than this process can need, told without compiling: several times every value of the forward pass.
int64_t generousNeed(const TrainingSetup& setup) {
  constexpr double kTimesEachValue = 12;
  constexpr double kScratchBytes = 256 << 20;
  constexpr double kLargest = 1e15;
  Dataset data = setup.data().share();
  const Batch batch = setup.batcher(0).batch(data, range(0, setup.microBatches(setup.fullBatchSize())[0].count));
  const Graph forward = importGraph(setup.model(), setup.tensors(), setup.task().recipe("", setup.importSettings()),
                                    batch.microBatches.empty() ? batch : batch.microBatches[0]);
  double bytes = 0;
  for (const Node* node : forward.nodes()) {
    for (const TensorType& type : isView(node->op) ? Types() : node->types) bytes += static_cast<double>(type.bytes());
  }
  const int64_t ranks = findLaunch() ? 1 : setup.distribution().mesh.ranks();
  const auto copies = static_cast<double>(ranks * std::max<int64_t>(std::ssize(batch.microBatches), 1));
  return static_cast<int64_t>(std::min(kScratchBytes + kTimesEachValue * copies * bytes, kLargest));
}

/// Down to the longest of as many examples as the run takes.
PlannedCut likelyCut(const TrainingSetup& setup, int64_t steps) {
  if (setup.options().sparse_updates) return {};
  const Padding padding = setup.task().findPadding(setup.data());
  const int64_t size = setup.data().size();
  return {padding, padding.lengthFor(range(0, std::min(size, std::min(steps, size) * setup.fullBatchSize())))};
}

/// The fastest choice that fits with room to spare, or else the one that fits best. It leaves any of them applied.
std::optional<MemoryChoice> findChoiceThatFits(TrainingSetup& setup, const std::vector<MemoryPool>& pools,
                                               const PlannedCut& cut) {
  // For the threads' stacks and heaps, and the end of the last block of States.
  constexpr int64_t kSpareBytes = 160 << 20;
  std::optional<MemoryChoice> best;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (const MemoryChoice& choice : choicesFor(setup, !setup.task().fixedBatch())) {
    setup.apply(choice);
    const int64_t need = withMargin(measureOwnNeed(setup, cut).more);
    if (findShortage(pools, need + kSpareBytes).empty()) return choice;
    const int64_t largest = largestOnAnyRank(need);
    if (largest >= least || !findShortage(pools, need).empty()) continue;
    best = choice;
    least = largest;
  }
  return best;
}

}  // namespace

Compiler compilerOfStage(const TrainingSetup& setup, int64_t stage) {
  return setup.compiler(setup.distribution().mesh.rankAt({.stage = stage}), setup.options().threads);
}

StepPrograms compileStep(const TrainingSetup& setup, const Compiler& compiler, const PlannedCut& cut) {
  Dataset data = setup.data().share();
  StepPrograms programs;
  std::map<std::pair<const Recipe*, int64_t>, size_t> places;
  for (const auto& [recipe, first, count] : setup.microBatches(setup.fullBatchSize())) {
    const auto [place, isNew] = places.try_emplace({&recipe, count}, programs.size());
    if (isNew) {
      const Batch batch = cut.padding.cut(setup.batcher(0).batch(data, range(first, first + count)), cut.length);
      programs.emplace_back(Program(compiler.compile(recipe, batch), compiler.backend()), 0);
    }
    ++programs[place->second].second;
  }
  return programs;
}

Plan::Memory measureMemory(const TrainingSetup& setup, const StepPrograms& programs, const Compiler& compiler) {
  Plan::Memory memory{.optimizer = bestWeightBytes(setup, compiler)};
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
    const Holding held = compiler.holding(tensor.name, stateType(tensor), compiler.distribution().rank);
    memory.weights += held.isHeld ? held.type.bytes() : 0;
    states.erase(tensor.name);
  }
  for (const auto& [name, bytes] : states) {
    if (isFaultRecord(name)) continue;
    (isGradientAccumulator(name) || isOutputAccumulator(name) ? memory.gradients : memory.optimizer) += bytes;
  }
  for (const auto& [path, file] : compiler.model().files) file->releasePages();
  memory.process = residentBytes();
  return memory;
}

void fitInMemory(TrainingSetup& setup, const Observer& observer) {
  if (setup.options().memory_limit.empty()) return;
  const int64_t limit = parseSize(setup.options().memory_limit);
  const std::vector<MemoryChoice> choices = choicesFor(setup, setup.canMicroBatchFreely());
  Ints needs;
  for (const MemoryChoice& choice : choices) {
    setup.apply(choice);
    needs.push_back(measureNeed(setup));
    if (needs.back() > limit) continue;
    if (needs.size() > 1) notify(observer, fmt::format("To fit --memory-limit, this run uses {}.", describe(choice)));
    return;
  }
  const auto least = std::ranges::min_element(needs);
  // What the process holds varies a little from run to run.
  const int64_t megabytes = ceilDiv(*least + *least / 100, 1'000'000) + 2;
  reject(
      "the run does not fit --memory-limit {}. The least that would do is {}MB, with {}. To need less, use a smaller "
      "--batch-size or shorter examples, --freeze some layers, or spread it over several machines with --shard, "
      "--tensor-parallel or --pipeline.",
      setup.options().memory_limit, megabytes, describe(choices[least - needs.begin()]));
}

void requireRoomForRun(TrainingSetup& setup, const RunState& start) {
  const int64_t steps = countSteps(setup, start.sinceOrigin()) - start.sinceOrigin().step;
  if (steps <= 0 || !usesHostMemory(compilerOfStage(setup, 0).backend())) return;
  const std::vector<MemoryPool> pools = memoryPools();
  if (findShortage(pools, generousNeed(setup)).empty()) return;
  const PlannedCut cut = likelyCut(setup, steps);
  const std::string shortage = findShortage(pools, measureOwnNeed(setup, cut).more);
  if (shortage.empty()) return;

  const int64_t given = setup.options().accumulate;
  if (const std::optional<MemoryChoice> choice = findChoiceThatFits(setup, pools, cut)) {
    const bool changesResult = choice->accumulate != given && !setup.canMicroBatchFreely();
    reject("the run {}. It would fit with {}{}.", shortage, describe(*choice),
           changesResult ? ", though this model couples its examples, so that micro-batches change the result" : "");
  }
  reject(
      "the run {}, and no --accumulate or --recompute would make it fit. Train less with --lora or --freeze, keep no "
      "moments with --optimizer sgd, use shorter examples, or spread it over more machines with --shard weights, "
      "--tensor-parallel or --pipeline. `onnxfit plan` shows what each needs.",
      shortage);
}

}  // namespace onnxfit
