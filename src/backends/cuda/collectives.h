// The algorithm is that of the host's collectives: each member gets its chunk from every other, and combines them in
// the members' order. So a result does not depend on which rings or trees NCCL would choose.
#pragma once

#include "backends/cuda/routine.h"

namespace onnxfit::cuda {

/// One rank's part in a collective. The node's staging buffer is the slot after its results.
struct CollectivePlan {
  struct Message {
    bool isSent;
    int64_t peer;
    Word start;
    int64_t bytes;
  };

  std::vector<Message> before;
  std::vector<Routine> routines;  ///< They need no scratch memory of their own.
  std::vector<Message> after;
};

CollectivePlan planCollective(const KernelSpec& spec, int64_t rank);

}  // namespace onnxfit::cuda
