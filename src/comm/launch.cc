#include "comm/launch.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <future>
#include <thread>

#include "base/cores.h"
#include "base/error.h"
#include "comm/in_process.h"
#include "comm/mpi_module.h"

namespace onnxfit {
namespace {

constexpr int64_t kMostReplicasInProcess = 1024;

std::optional<int64_t> numberInEnvironment(const char* name) {
  const char* text = std::getenv(name);
  int64_t number = 0;
  if (text == nullptr || std::from_chars(text, text + std::strlen(text), number).ec != std::errc()) return std::nullopt;
  return number;
}

struct Membership {
  explicit Membership(Job job) : ranksOnThisMachine(job.ranksOnThisMachine), communicator(std::move(job.transport)) {}

  int64_t ranksOnThisMachine;
  Communicator communicator;
};

Membership& membership() {
  const std::optional<Launch> launch = findLaunch();
  if (!launch) fail("no launcher started this process");
  static Membership joined(joinMpiJob(launch->speaksPmi));
  const int64_t size = joined.communicator.size();
  if (size != launch->announcedSize.value_or(size) || launch->rank >= size) {
    reject(
        "the launcher started {} processes, but MPI connects {}. Use the mpirun of the MPI that onnxfit was built "
        "with, or srun --mpi=pmix (for MPICH, pmi2)",
        launch->announcedSize ? std::to_string(*launch->announcedSize) : "more", size);
  }
  return joined;
}

/// All the cores are shared out, even if the threads need fewer, so that the system can still keep clear of other
/// processes.
std::vector<int> shareOf(const std::vector<int>& cores, int64_t replicas, int64_t replica) {
  const int64_t count = std::ssize(cores);
  if (count == 0) return {};
  if (count < replicas) return {cores[replica % count]};
  return {cores.begin() + count * replica / replicas, cores.begin() + count * (replica + 1) / replicas};
}

/// What rank 0 tells the threads that wait for it.
enum Order : int64_t { kEnd, kWait, kWork };

}  // namespace

// The innermost launcher comes first, since mpirun may run inside a Slurm step. A batch script has SLURM_PROCID too,
// but only srun sets the size of a step.
std::optional<Launch> findLaunch() {
  const std::optional<int64_t> ofStep = numberInEnvironment("SLURM_STEP_NUM_TASKS");
  const char* space = std::getenv("PMIX_NAMESPACE");
  const bool isSlurms = space != nullptr && std::string_view(space).starts_with("slurm");
  std::optional<Launch> launch;
  if (const auto rank = numberInEnvironment("OMPI_COMM_WORLD_RANK")) {
    launch = Launch{*rank, numberInEnvironment("OMPI_COMM_WORLD_SIZE")};
  } else if (const auto ofPmi = numberInEnvironment("PMI_RANK")) {
    launch = Launch{*ofPmi, numberInEnvironment("PMI_SIZE"), /*speaksPmi=*/true};
  } else if (const auto ofPmix = numberInEnvironment("PMIX_RANK")) {
    launch = Launch{*ofPmix, isSlurms ? ofStep : std::nullopt};
  } else if (const auto ofSlurm = numberInEnvironment("SLURM_PROCID"); ofSlurm && ofStep) {
    launch = Launch{*ofSlurm, ofStep};
  }
  return launch && launch->announcedSize != 1 ? launch : std::nullopt;
}

bool jobSpansMachines() { return membership().ranksOnThisMachine < jobCommunicator().size(); }

Communicator& jobCommunicator() { return membership().communicator; }

Team::Team(int64_t ranks, int threads, Timeout timeout) : timeout_(std::move(timeout)) {
  if (findLaunch()) {
    Membership& job = membership();
    if (ranks != job.communicator.size()) {
      reject("--replicas is {}, but the launcher started {} processes. Leave --replicas out", ranks,
             job.communicator.size());
    }
    members_ = {&job.communicator};
    const int64_t share = std::clamp<int64_t>(machineCores() / job.ranksOnThisMachine, 1, usableCores());
    threadsPerRank_ = threads > 0 ? threads : static_cast<int>(share);
    return;
  }
  if (ranks < 1 || ranks > kMostReplicasInProcess) {
    reject("--replicas must be between 1 and {} in one process, counting each part of a split model, not {}",
           kMostReplicasInProcess, ranks);
  }
  for (auto& transport : connectInProcess(ranks)) members_.push_back(&inProcess_.emplace_back(std::move(transport)));
  threadsPerRank_ = static_cast<int>(std::max<int64_t>((threads > 0 ? threads : usableCores()) / ranks, 1));
}

void Team::run(const Work& work) {
  Communicator& own = *members_[0];
  if (members_.size() == 1) return own.together([&] { work(own); });
  if (work_ != nullptr) reject("a model with several ranks cannot be used from a callback in the middle of a batch");
  const auto reset = [](const Work** current) { *current = nullptr; };
  const std::unique_ptr<const Work*, decltype(reset)> scope(&(work_ = &work), reset);
  if (!isRunning_) return runOnThreads(work);
  own.greatest(kWork);
  try {
    own.together([&] { work(own); });
  } catch (...) {
    own.greatest(kWait);  // The other threads may still be unwinding through what `work` refers to.
    throw;
  }
}

void Team::keepRunning(const std::function<void()>& body) {
  if (isRunning_ || members_.size() == 1) return body();
  std::exception_ptr error;
  runOnThreads([&](Communicator& own) {
    for (int64_t order = 0; own.rank() > 0 && (order = own.greatest(kEnd)) != kEnd;) {
      try {
        if (order == kWork) own.together([&] { (*work_)(own); });
      } catch (...) {
        // Rank 0 throws the same error to `body`.
      }
    }
    if (own.rank() > 0) return;
    isRunning_ = true;
    try {
      body();
    } catch (...) {
      error = std::current_exception();
    }
    isRunning_ = false;
    own.greatest(kEnd);
  });
  if (error) std::rethrow_exception(error);
}

void Team::runOnThreads(const Work& work) {
  const std::vector<int> cores = allowedCores();
  const auto run = [&](Communicator& own) {
    const auto runPinned = [&] {
      const AffinityScope pinned(shareOf(cores, own.size(), own.rank()));
      work(own);
    };
    timeout_.onStall ? own.watched(timeout_, runPinned) : own.together(runPinned);
  };
  // No rank begins before all exist, or it would wait for ever for one whose thread the system refused. Unwinding
  // breaks the promise before it joins the threads.
  std::vector<std::jthread> others;
  std::promise<void> allExist;
  const std::shared_future<void> go = allExist.get_future();
  for (Communicator* member : std::span(members_).subspan(1)) {
    others.emplace_back([&run, go, member] {
      try {
        go.get();
        run(*member);
      } catch (...) {
        // Rank 0 throws the same error to the caller.
      }
    });
  }
  allExist.set_value();
  run(*members_[0]);
}

}  // namespace onnxfit
