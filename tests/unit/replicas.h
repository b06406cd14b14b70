#pragma once

#include "comm/launch.h"

namespace onnxfit::test {

/// Runs `work` on each rank of a new team, with that rank's share of the threads.
inline void runReplicas(int64_t ranks, int threads, const std::function<void(Communicator&, int)>& work,
                        const Timeout& timeout = {}) {
  Team team(ranks, threads, timeout);
  team.run([&](Communicator& communicator) { work(communicator, team.threadsPerRank()); });
}

}  // namespace onnxfit::test
