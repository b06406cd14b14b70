#include "comm/launch.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <future>
#include <thread>

#include "base/cores.h"
#include "base/error.h"
#include "comm/in_process.h"
#include "comm/mpi_module.h"

namespace onnxfit {
namespace {

using Work = std::function<void(Communicator&, int threads)>;

constexpr int64_t kMostReplicasInProcess = 1024;

/// The variables that hold a process's rank and its job's size. The innermost launcher comes first, since mpirun may
/// run inside a Slurm step. A batch script has SLURM_PROCID too, but only srun sets the size of a step.
constexpr std::array<std::array<const char*, 2>, 4> kLauncherVariables = {{
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"PMI_RANK", "PMI_SIZE"},
    {"PMIX_RANK", "PMIX_SIZE"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
}};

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
  static Membership joined(joinMpiJob());
  if (joined.communicator.size() != launch->size) {
    reject(
        "the launcher started {} processes, but MPI connects {}. Use the mpirun of the MPI that onnxfit was built "
        "with, or srun --mpi=pmix",
        launch->size, joined.communicator.size());
  }
  return joined;
}

void runInJob(int64_t replicas, int threads, const Work& work) {
  Membership& job = membership();
  Communicator& communicator = job.communicator;
  const auto share = static_cast<int>(std::clamp<int64_t>(machineCores() / job.ranksOnThisMachine, 1, usableCores()));
  communicator.together([&] {
    if (replicas != communicator.size()) {
      reject("--replicas is {}, but the launcher started {} processes. Leave --replicas out", replicas,
             communicator.size());
    }
    work(communicator, threads > 0 ? threads : share);
  });
}

/// All the cores are shared out, even if the threads need fewer, so that the system can still keep clear of other
/// processes.
std::vector<int> shareOf(const std::vector<int>& cores, int64_t replicas, int64_t replica) {
  const int64_t count = std::ssize(cores);
  if (count == 0) return {};
  if (count < replicas) return {cores[replica % count]};
  return {cores.begin() + count * replica / replicas, cores.begin() + count * (replica + 1) / replicas};
}

void runOnThreads(int64_t replicas, int threads, const Work& work, const Timeout& timeout) {
  const auto threadsEach = static_cast<int>(std::max<int64_t>((threads > 0 ? threads : usableCores()) / replicas, 1));
  const std::vector<int> cores = replicas > 1 ? allowedCores() : std::vector<int>();
  std::deque<Communicator> communicators;
  for (std::unique_ptr<Transport>& transport : connectInProcess(replicas)) {
    communicators.emplace_back(std::move(transport));
  }
  const auto run = [&](int64_t replica) {
    const auto runPinned = [&] {
      const AffinityScope pinned(shareOf(cores, replicas, replica));
      work(communicators[replica], threadsEach);
    };
    timeout.onStall ? communicators[replica].watched(timeout, runPinned) : communicators[replica].together(runPinned);
  };

  // No replica begins before all exist, or it would wait for ever for one whose thread the system refused. Unwinding
  // breaks the promise before it joins the threads.
  std::vector<std::jthread> others;
  std::promise<void> allExist;
  const std::shared_future<void> go = allExist.get_future();
  for (int64_t replica = 1; replica < replicas; ++replica) {
    others.emplace_back([&run, go, replica] {
      try {
        go.get();
        run(replica);
      } catch (...) {
        // Replica 0 throws the same error to the caller.
      }
    });
  }
  allExist.set_value();
  run(0);
}

}  // namespace

std::optional<Launch> findLaunch() {
  for (const auto& [rankName, sizeName] : kLauncherVariables) {
    const std::optional<int64_t> rank = numberInEnvironment(rankName);
    const std::optional<int64_t> size = numberInEnvironment(sizeName);
    if (rank && size) return *size > 1 ? std::optional(Launch{*rank, *size}) : std::nullopt;
  }
  return std::nullopt;
}

Communicator& jobCommunicator() { return membership().communicator; }

void runReplicas(int64_t replicas, int threads, const Work& work, const Timeout& timeout) {
  if (findLaunch()) return runInJob(replicas, threads, work);
  if (replicas < 1 || replicas > kMostReplicasInProcess) {
    reject("--replicas must be between 1 and {} in one process, counting each part of a split model, not {}",
           kMostReplicasInProcess, replicas);
  }
  runOnThreads(replicas, threads, work, timeout);
}

}  // namespace onnxfit
