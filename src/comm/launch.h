// Where replicas run: as threads of this process, or as the processes that mpirun or srun started.
#pragma once

#include <optional>

#include "comm/communicator.h"

namespace onnxfit {

/// This process's place in a job of several processes. It comes from the launcher's environment, and loads nothing.
struct Launch {
  int64_t rank;
  int64_t size;
};
std::optional<Launch> findLaunch();

/// The communicator of the launcher's job, which lasts as long as the process. The first call loads the MPI module,
/// and rejects a launch without it.
Communicator& jobCommunicator();

/// Runs `work(communicator, threads)` on every replica, inside `Communicator::together`.
///
/// Under a launcher this process is one replica, and `replicas` must be the size of the job. Otherwise replica 0 runs
/// on the calling thread and the others on threads of their own, each pinned to its share of the cores.
/// `threads` is for the whole process, 0 meaning its share of the machine, and each replica is told its own part.
/// `timeout` is for threads, since processes watch each other for longer than this call. A thread cannot be ended
/// from outside, so only `onStall` can do anything about one that stalls.
void runReplicas(int64_t replicas, int threads, const std::function<void(Communicator&, int threads)>& work,
                 const Timeout& timeout = {});

}  // namespace onnxfit
