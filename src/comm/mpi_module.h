// MPI lives in a module that is loaded on demand, so that a run without a launcher does not need MPI.
#pragma once

#include "comm/transport.h"

namespace onnxfit {

/// The processes that a launcher started.
struct Job {
  std::unique_ptr<Transport> transport;
  int64_t ranksOnThisMachine = 1;
};

/// Loads the module and joins the job. Call it at most once in a process.
Job joinMpiJob(bool prefersMpich);

}  // namespace onnxfit

/// The module's only symbol. Its number changes with this header and with transport.h.
extern "C" [[gnu::visibility("default")]] void onnxfitJoinMpiJob3(onnxfit::Job& job);
