// Giving up and taking the GIL, in ways that also hold for a daemon thread while the interpreter exits.
#pragma once

#include <Python.h>
#include <cxxabi.h>
#include <unistd.h>

#include "fork.h"

namespace onnxfit::python {

/// Before 3.14, Python ends such a thread by unwinding it, which aborts in a destructor. So it waits here instead.
template <class Work>
auto parkedAtExit(const Work& work) {
  try {
    return work();
  } catch (const abi::__forced_unwind&) {
    while (true) pause();
  }
}

/// Runs `work`, which must not touch Python but through `withGil`.
template <class Work>
auto withoutGil(const Work& work) {
  const LibraryCall call;
  struct Released {
    ~Released() {
      parkedAtExit([&] { PyEval_RestoreThread(state); });
    }
    PyThreadState* state;
  };
  const Released released{PyEval_SaveThread()};
  return work();
}

template <class Work>
auto withGil(const Work& work) {
  struct Held {
    ~Held() { PyGILState_Release(state); }
    PyGILState_STATE state;
  };
  const Held held{parkedAtExit(PyGILState_Ensure)};
  return parkedAtExit(work);
}

}  // namespace onnxfit::python
