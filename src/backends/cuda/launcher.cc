#include "backends/cuda/launcher.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "backends/cuda/kernel_text.h"

namespace onnxfit::cuda {
namespace {

constexpr int64_t kMostWaiting = 128;
/// Each waiting routine's share of the scratch memory, enough for the slices of a few sums.
constexpr int64_t kShareBytes = 8 << 10;

bool canWait(const Routine& routine) {
  return routine.scratchBytes <= kShareBytes && std::ranges::all_of(routine.steps, [](const auto& step) {
           return std::holds_alternative<Launch>(step) && std::get<Launch>(step).isJoinable;
         });
}

int64_t asNumber(const std::byte* address) { return reinterpret_cast<int64_t>(address); }

}  // namespace

std::byte* resolve(const Word& word, const KernelArguments& arguments) {
  return (word.slot == Word::kScratch ? arguments.scratch : arguments.tensors[word.slot]) + word.offset;
}

int64_t Launcher::scratchBytes(const Routine& routine) {
  if (routine.scratchBytes == 0) return 0;
  return kScratchAlignment + (canWait(routine) ? kMostWaiting * kShareBytes : routine.scratchBytes);
}

bool Launcher::conflict(const Job& a, const Job& b) {
  for (const Routine::Access& x : a.routine->accesses) {
    for (const Routine::Access& y : b.routine->accesses) {
      const int64_t gap = asNumber(b.arguments.tensors[y.slot]) - asNumber(a.arguments.tensors[x.slot]);
      if ((x.writes || y.writes) && x.begin < gap + y.end && gap + y.begin < x.end) return true;
    }
  }
  return false;
}

void Launcher::run(const Routine& routine, const KernelArguments& arguments) {
  Job job{&routine, arguments};
  job.arguments.scratch += -asNumber(arguments.scratch) & (kScratchAlignment - 1);
  const auto conflicts = [&](const Job& earlier) { return conflict(earlier, job); };
  if (!canWait(routine) || std::ssize(waiting_) == kMostWaiting || std::ranges::any_of(waiting_, conflicts)) flush();
  if (canWait(routine)) {
    if (routine.scratchBytes > 0) job.arguments.scratch += std::ssize(waiting_) * kShareBytes;
    return waiting_.push_back(job);
  }
  for (size_t step = 0; step < routine.steps.size(); ++step) {
    if (const auto* call = std::get_if<Call>(&routine.steps[step])) {
      std::vector<std::byte*> tensors;
      for (const Word& word : call->tensors) tensors.push_back(resolve(word, job.arguments));
      call->library->run(tensors, resolve(call->scratch, job.arguments));
    } else {
      launch({&job}, step);
    }
  }
}

void Launcher::flush() {
  const std::vector<Job> jobs = std::exchange(waiting_, {});
  for (size_t step = 0;; ++step) {
    std::map<const Function*, std::vector<const Job*>> byKernel;
    for (const Job& job : jobs) {
      if (step < job.routine->steps.size())
        byKernel[std::get<Launch>(job.routine->steps[step]).function].push_back(&job);
    }
    if (byKernel.empty()) return;
    for (const auto& [function, sharing] : byKernel) launch(sharing, step);
  }
}

void Launcher::launch(const std::vector<const Job*>& jobs, size_t step) {
  std::array<int64_t, kJoinedWords> words{asNumber(fault_)};
  size_t used = 1;
  int64_t blocks = 0;
  for (const Job* job : jobs) {
    const Launch& each = std::get<Launch>(job->routine->steps[step]);
    blocks += words[used++] = each.blocks;
    for (const Word& word : each.words) {
      words[used++] = word.slot == Word::kNumber ? word.offset : asNumber(resolve(word, job->arguments));
    }
    if (job != jobs.back() && used + 1 + each.words.size() <= words.size()) continue;
    device_.launch(stream_, *each.function, std::exchange(blocks, 0), each.threads, words.data());
    used = 1;
  }
}

}  // namespace onnxfit::cuda
