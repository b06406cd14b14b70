#include "engine/frozen_cache.h"

#include <algorithm>
#include <utility>

#include "base/notice.h"
#include "comm/job.h"
#include "data/streaming.h"

namespace onnxfit {
namespace {

constexpr int64_t kMostCachedBytes = int64_t{16} << 30;

class Stopped : public std::exception {};

/// The results for some examples, side by side.
Tensor computeRows(Engine& engine, const Selection& examples, const BatchRules& rules) {
  const FrozenPart& part = engine.plan().frozenPart;
  const NamedTensors outputs = engine.fromFirstRank([&](Rank& rank) {
    const int64_t replica = rules.replicas > 1 ? rank.plan().mesh().positionOf(rank.communicator().rank()).replica : 0;
    return rank.run({GraphSpec::Kind::Frozen}, Batcher(rules, replica).batch(examples, {0, examples.size()}),
                    examples.data->path());
  });
  const int64_t computed = rules.fixedSize.value_or(examples.size());
  int64_t elements = 0;
  for (const auto& [name, output] : outputs) elements += output.size() / computed * examples.size();
  Tensor rows({part.row.dtype, {elements}});
  std::byte* next = rows.data();
  for (int64_t example = 0; example < examples.size(); ++example) {
    for (const std::string& name : part.tensors) {
      const Bytes all = outputs.at(GraphSpec::frozenOutput(name)).bytes();
      const size_t width = all.size() / computed;
      next = copyBytes(all.subspan(example * width, width), next);
    }
  }
  return rows;
}

}  // namespace

std::string findCacheObstacle(const StepPlan& plan, const Loader& data) {
  const FrozenPart& part = plan.frozenPart;
  if (part.tensors.empty()) return part.obstacle;
  if (plan.options.keep_padding) return spellOptions("--keep-padding is given");
  if (!data.variation().empty()) return data.variation();
  const int64_t bytes = data.size() * part.row.bytes();
  const bool fits = bytes <= kLargestHeldBytes || bytes <= std::min(kMostCachedBytes, temporarySpace() / 2);
  if (largestOnAnyRank(fits ? 0 : 1) == 0) return "";
  return fmt::format("they would take {} MB, and the limit is {} MB or half of what is free in TMPDIR",
                     bytes / 1'000'000, kMostCachedBytes / 1'000'000);
}

bool FrozenCache::fill(const std::function<bool()>& goesOn) {
  const StepPlan& plan = run_.engine.plan();
  if (plan.frozenPart.tensors.empty() || run_.data.isStream() || run_.isDone()) return true;
  // By the whole run's steps, so that a resumed one computes the same.
  const int64_t steps = run_.lastStep - run_.origin.step;
  const int64_t stepsPerEpoch = run_.data.stepsAfter(0).value();
  if (2 * steps >= 3 * stepsPerEpoch && !fill(run_.data, goesOn)) return false;
  const bool evaluatesAgain =
      run_.heldOut && !run_.heldOut->isStream() && steps > run_.options.eval_every.value_or(stepsPerEpoch);
  return !evaluatesAgain || fill(*run_.heldOut, goesOn);
}

bool FrozenCache::fill(Loader& loader, const std::function<bool()>& goesOn) {
  Engine& engine = run_.engine;
  const StepPlan& plan = engine.plan();
  if (!findCacheObstacle(plan, loader).empty()) return true;
  const BatchRules rules{.replicas = plan.batching.isPerReplica ? 1 : plan.batching.replicas,
                         .fixedSize = plan.batching.fixedSize};
  const int64_t size = rules.fixedSize.value_or(ceilDiv(plan.options.batch_size, plan.batching.microBatches));
  notify(engine.observer(), "Computing the model's frozen part once, for the {} examples of {}.", loader.size(),
         loader.name());

  // Held-out examples may be padded to another length, so the first batch shows a row's width.
  int64_t done = std::min(size, loader.size());
  Tensor pending = computeRows(engine, loader.slice(0, size), rules);
  const TensorType type{pending.dtype(), {loader.size(), pending.size() / done}};
  const auto nextElements = [&](int64_t /*first*/, int64_t count) {
    std::vector<Tensor> parts;
    for (int64_t missing = count; missing > 0; missing -= parts.back().size()) {
      if (pending.size() == 0 && !goesOn()) throw Stopped();
      if (pending.size() == 0) {
        const int64_t first = std::exchange(done, std::min(done + size, loader.size()));
        pending = computeRows(engine, loader.slice(first, size), rules);
      }
      const int64_t taken = parts.emplace_back(chunkOf(pending, {0, std::min(missing, pending.size())})).size();
      pending = chunkOf(pending, {taken, pending.size() - taken});
    }
    return joinRows(parts);
  };
  try {
    loader.setDerived(kFrozenInput,
                      type.bytes() <= kLargestHeldBytes ? nextElements(0, type.size()).reshaped(type.shape)
                                                        : makeStreamed(type, nextElements),
                      plan.frozenPart.takesAllInputs);
  } catch (const Stopped&) {
    return false;
  }
  engine.onEachRank([](Rank& rank) { rank.dropExecutables(GraphSpec::Kind::Frozen); });
  return true;
}

void FrozenCache::beforeStep(StepRequest& /*request*/) {
  if (frozenWrites_ == run_.engine.frozenWrites()) return;
  frozenWrites_ = run_.engine.frozenWrites();
  run_.data.setDerived(kFrozenInput, std::nullopt);
  if (run_.heldOut) run_.heldOut->setDerived(kFrozenInput, std::nullopt);
  run_.engine.onEachRank([](Rank& rank) { rank.ahead.reset(); });
}

}  // namespace onnxfit
