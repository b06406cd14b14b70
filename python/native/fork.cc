#include "fork.h"

#include <pthread.h>

#include <atomic>

#include "base/cores.h"
#include "base/error.h"

namespace onnxfit::python {
namespace {

// NOLINTBEGIN(*-avoid-non-const-global-variables): a fork's handler can reach nothing else.
std::atomic<int> calls = 0;
std::atomic<bool> wasForkedInCall = false;
// NOLINTEND(*-avoid-non-const-global-variables)

}  // namespace

void prepareForForks() {
  pthread_atfork(endWorkerThreads, nullptr, [] { wasForkedInCall = wasForkedInCall || calls > 0; });
}

LibraryCall::LibraryCall() {
  if (wasForkedInCall) {
    fail(
        "this process was forked while onnxfit was at work, so it cannot use onnxfit. Start it with multiprocessing's "
        "\"spawn\" method.");
  }
  ++calls;
}

LibraryCall::~LibraryCall() { --calls; }

}  // namespace onnxfit::python
