#include "compile/memory_search.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/notice.h"
#include "base/pages.h"
#include "comm/job.h"
#include "comm/launch.h"
#include "compile/available_memory.h"
#include "compile/footprint.h"

namespace onnxfit {
namespace {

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
    reject("--memory-limit must be a size such as 800MB or 1.5GiB, or auto, not \"{}\"", text);
  }
  return static_cast<int64_t>(amount);
}

int64_t withMargin(int64_t bytes) {
  // Page tables, huge pages that are partly used, and the executables of other batch shapes.
  constexpr double kMargin = 1.03;
  return static_cast<int64_t>(kMargin * static_cast<double>(bytes));
}

/// The fastest first: paging costs next to nothing, and micro-batches repeat no arithmetic.
std::vector<MemoryChoice> choicesFor(const StepPlan& plan, const Dataset& data, bool mayMicroBatch) {
  constexpr int64_t kLeastWorthPaging = 32 << 20;
  const TrainOptions& options = plan.options;
  const auto isWorthPaging = [&](StateKind kind) {
    int64_t bytes = 0;
    for (const auto& [name, type] : plan.states.ofKinds({kind})) bytes += type.bytes();
    return options.device == "cpu" && bytes >= kLeastWorthPaging;
  };
  std::vector<MemoryChoice> choices;
  MemoryChoice next = MemoryChoice::of(options);
  const auto offer = [&] {
    if (std::ranges::count(choices, next) == 0) choices.push_back(next);
  };
  offer();
  next.pagesWeights |= isWorthPaging(StateKind::FrozenWeight);
  const int64_t most = mayMicroBatch ? ceilDiv(plan.stepSize(data), plan.mesh().replicas) : 1;
  const auto offerMicroBatches = [&] {
    for (next.accumulate = options.accumulate, offer(); next.accumulate < most; offer())
      next.accumulate = std::min(2 * next.accumulate, most);
  };
  offerMicroBatches();
  next.recompute = "all";
  offerMicroBatches();
  if (next.offload.empty() && (isWorthPaging(StateKind::Moment) || next.pagesWeights)) next.offload = folderOnDisk();
  offerMicroBatches();
  return choices;
}

std::string describe(const MemoryChoice& choice) {
  return formatMessage("--accumulate {} --recompute {}", choice.accumulate, choice.recompute) +
         (choice.pagesWeights ? formatMessage(" --page-weights") : "") +
         (choice.offload.empty() ? "" : formatMessage(" --offload {}", choice.offload));
}

/// More than this process is likely to need, told without compiling: every value of the forward pass with its gradient,
/// and the optimizer's state. Should a batch need still more, that is found when it is compiled.
int64_t generousNeed(const StepPlan& plan, const Dataset& data) {
  constexpr double kTimesEachValue = 2;
  constexpr double kScratchBytes = 256 << 20;
  constexpr double kLargest = 1e15;
  const int64_t atOnce = plan.batching.isPipelined ? std::ssize(plan.batching.microBatchesOf(plan.stepSize(data))) : 1;
  const auto copies = static_cast<double>((findLaunch() ? 1 : plan.mesh().ranks()) * atOnce);
  double bytes = kTimesEachValue * plan.forwardBytes;
  for (const auto& [name, type] : plan.states.ofKinds({StateKind::Moment, StateKind::BestWeight, StateKind::Gradient}))
    bytes += static_cast<double>(type.bytes());
  return static_cast<int64_t>(std::min(kScratchBytes + copies * bytes, kLargest));
}

/// The fastest choice that fits with memory to spare, or else the one that fits best.
std::optional<MemoryChoice> findChoiceThatFits(const StepPlan& plan, const Dataset& data,
                                               const std::vector<MemoryPool>& pools, const Selection& step,
                                               bool mayMicroBatch) {
  // For the threads' stacks and heaps, and the end of the last block of States.
  constexpr int64_t kSpareBytes = 160 << 20;
  std::optional<MemoryChoice> best;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (const MemoryChoice& choice : choicesFor(plan, data, mayMicroBatch)) {
    const int64_t need = withMargin(measureOwnNeed(plan.with(choice, data), step).more);
    if (findShortage(pools, need + kSpareBytes).empty()) return choice;
    const int64_t largest = largestOnAnyRank(need);
    if (largest >= least || !findShortage(pools, need).empty()) continue;
    best = choice;
    least = largest;
  }
  return best;
}

/// The plan itself if nothing fits, since `requireMemoryForRun` then explains.
StepPlan fitInAvailableMemory(const StepPlan& plan, const Dataset& data, const Observer& observer) {
  if (plan.shapesVary || !usesHostMemory(*makeBackend(plan.options, plan.options.threads))) return plan;
  const std::vector<MemoryPool> pools = memoryPools();
  if (findShortage(pools, generousNeed(plan, data)).empty()) return plan;
  const std::optional<MemoryChoice> choice = findChoiceThatFits(
      withSureSavings(plan, data), data, pools, fullestStep(plan, data), plan.canMicroBatchFreely(data));
  if (!choice || choice == MemoryChoice::of(plan.options)) return plan;
  notify(observer, "To fit the available memory, this run uses {}.", describe(*choice));
  return plan.with(*choice, data);
}

/// Packed for the forward and the backward product, int16 weights take as much again as they do in float32.
bool canSpareMemoryForPacking(const StepPlan& plan, const Dataset& data) {
  const TrainOptions& options = plan.options;
  const bool isFrugal = options.page_weights || (!options.memory_limit.empty() && options.memory_limit != "auto");
  if (options.precision != "int16" || options.device != "cpu" || isFrugal) return false;
  int64_t bytes = 0;
  for (const auto& [name, type] : plan.states.ofKinds({StateKind::FrozenWeight})) bytes += type.bytes();
  const int64_t copies = findLaunch() ? 1 : plan.mesh().ranks();
  return findShortage(memoryPools(), generousNeed(plan, data) + 2 * copies * bytes).empty();
}

}  // namespace

StepPlan fitInMemory(const StepPlan& plan, const Dataset& data, const Observer& observer) {
  if (canSpareMemoryForPacking(plan, data)) {
    StepPlan ample = plan;
    ample.packsFrozenWeights = true;
    return ample;
  }
  if (plan.options.memory_limit.empty()) return plan;
  if (plan.options.memory_limit == "auto") return fitInAvailableMemory(plan, data, observer);
  if (plan.shapesVary)
    reject("--memory-limit cannot plan for batches that come one by one. Use --accumulate and --recompute.");
  const int64_t limit = parseSize(plan.options.memory_limit);
  const std::vector<MemoryChoice> choices = choicesFor(plan, data, plan.canMicroBatchFreely(data));
  const Selection step = fullestStep(plan, data);
  Ints needs;
  for (const MemoryChoice& choice : choices) {
    StepPlan variant = plan.with(choice, data);
    const auto [held, more] = measureOwnNeed(withSureSavings(variant, data), step);
    needs.push_back(largestOnAnyRank(withMargin(held + more)));
    if (needs.back() > limit) continue;
    if (needs.size() > 1) notify(observer, "To fit --memory-limit, this run uses {}.", describe(choice));
    return variant;
  }
  const auto least = std::ranges::min_element(needs);
  // What the process holds varies a little from run to run.
  const int64_t megabytes = ceilDiv(*least + *least / 100, 1'000'000) + 2;
  reject(
      "the run does not fit --memory-limit {}. The least that would do is {}MB, with {}. To need less, use a smaller "
      "--batch-size or shorter examples, --freeze some layers, or spread it over several machines with --shard, "
      "--tensor-parallel or --pipeline.",
      plan.options.memory_limit, megabytes, describe(choices[least - needs.begin()]));
}

void requireMemoryForRun(const StepPlan& plan, const Dataset& data, int64_t steps) {
  if (steps <= 0 || !usesHostMemory(*makeBackend(plan.options, plan.options.threads))) return;
  const std::vector<MemoryPool> pools = memoryPools();
  if (findShortage(pools, generousNeed(plan, data)).empty()) return;
  // The longest examples hardly ever meet, so only a run that cannot take an ordinary step is refused.
  const Selection step = Selection::of(data, range(0, plan.stepSize(data)));
  const std::string shortage = findShortage(pools, measureOwnNeed(plan, step).more);
  if (shortage.empty()) return;

  if (const std::optional<MemoryChoice> choice =
          findChoiceThatFits(plan, data, pools, step, !plan.batching.fixedSize)) {
    const bool changesResult = choice->accumulate != plan.options.accumulate && !plan.canMicroBatchFreely(data);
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
