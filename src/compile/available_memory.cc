#include "compile/available_memory.h"

#include <algorithm>
#include <sstream>

#include "backends/reference/backend.h"
#include "base/error.h"
#include "comm/job.h"

namespace onnxfit {
namespace {

std::string describeShortage(const MemoryPool& pool, int64_t bytes) {
  constexpr int64_t kMegabyte = 1'000'000;
  return fmt::format("needs {} MB more memory, but {} has {} MB left", ceilDiv(bytes, kMegabyte), pool.name,
                     std::max<int64_t>(pool.freeBytes, 0) / kMegabyte);
}

}  // namespace

bool usesHostMemory(const Backend& backend) { return dynamic_cast<const HostBackend*>(&backend) != nullptr; }

std::string findShortage(const std::vector<MemoryPool>& pools, int64_t bytes) {
  std::string claim = std::to_string(bytes);
  for (const MemoryPool& pool : pools) claim += " " + pool.identity;
  std::map<std::string, int64_t> claimed;
  for (const std::string& text : fromAllRanks(claim)) {
    std::istringstream words(text);
    int64_t theirs = 0;
    words >> theirs;
    for (std::string identity; words >> identity;) claimed[identity] += theirs;
  }
  const MemoryPool* tightest = nullptr;
  const auto left = [&](const MemoryPool& pool) { return pool.freeBytes - claimed[pool.identity]; };
  for (const MemoryPool& pool : pools) {
    if (left(pool) < (tightest != nullptr ? left(*tightest) : 0)) tightest = &pool;
  }
  const auto shortages =
      fromAllRanks(tightest != nullptr ? describeShortage(*tightest, claimed[tightest->identity]) : "");
  for (size_t rank = 0; rank < shortages.size(); ++rank) {
    if (!shortages[rank].empty()) return shortages[rank] + (rank > 0 ? fmt::format(" for rank {}", rank) : "");
  }
  return "";
}

void requireMemoryForBatch(const Backend& backend, int64_t arenaBytes) {
  constexpr int64_t kSmallestWorthAsking = 32 << 20;
  if (arenaBytes < kSmallestWorthAsking || !usesHostMemory(backend)) return;
  for (const MemoryPool& pool : memoryPools()) {
    if (pool.countsUnusedPages || arenaBytes <= pool.freeBytes) continue;
    reject("a batch {}. Use a smaller --batch-size or, in training, --accumulate.", describeShortage(pool, arenaBytes));
  }
}

}  // namespace onnxfit
