// Sums and gatherings go to NCCL's collectives. The rest, and all with `--collectives direct`, are the host's direct
// exchange: each member gets its chunk from every other, and combines them in the members' order.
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

  /// NCCL's calls come after the routines, which then pad the tensors that the members cannot share evenly.
  struct Call {
    Word from;
    Word to;
    int64_t count;
  };
  std::vector<Call> calls;
  Routine unpadding;
};

CollectivePlan planCollective(const KernelSpec& spec, int64_t rank);

}  // namespace onnxfit::cuda
