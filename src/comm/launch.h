// Where replicas run: as threads of this process, or as the processes that mpirun or srun started.
#pragma once

#include <deque>
#include <optional>

#include "comm/communicator.h"

namespace onnxfit {

/// This process's place in a job of several processes. It comes from the launcher's environment, and loads nothing.
struct Launch {
  int64_t rank;
  /// Only to tell whether MPI has connected them all. PMIx's variables do not have it.
  std::optional<int64_t> announcedSize;
  bool speaksPmi = false;  ///< MPICH's protocol, and not Open MPI's.
};
std::optional<Launch> findLaunch();

/// The communicator of the launcher's job, which lasts as long as the process. The first call loads the MPI module,
/// and rejects a launch without it.
Communicator& jobCommunicator();
bool jobSpansMachines();

/// The ranks that this process runs: one of a launcher's job, or else all of them, as threads. The calling thread is
/// the first of them, and alone decides what they do, so the code around a Team needs no thought for threads.
class Team {
 public:
  using Work = std::function<void(Communicator&)>;

  /// `threads` is for the whole process, and 0 means its share of the machine. `timeout` is for threads, since
  /// processes watch each other for longer than a Team lives. Only `onStall` can end a thread that stalls.
  Team(int64_t ranks, int threads, Timeout timeout = {});

  const std::vector<Communicator*>& members() const { return members_; }
  int threadsPerRank() const { return threadsPerRank_; }

  /// Runs `work` on each member, inside `Communicator::together`. Threads are pinned to their shares of the cores.
  void run(const Work& work);
  /// Runs `body` on the calling thread. Meanwhile the other threads stay up between its calls of `run`, and watch it.
  void keepRunning(const std::function<void()>& body);

 private:
  void runOnThreads(const Work& work);

  std::deque<Communicator> inProcess_;
  std::vector<Communicator*> members_;
  int threadsPerRank_;
  Timeout timeout_;
  bool isRunning_ = false;
  const Work* work_ = nullptr;
};

}  // namespace onnxfit
