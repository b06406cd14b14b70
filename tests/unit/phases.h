// Stretches of the list of passes, for a graph on one device.
#pragma once

#include "compile/passes.h"

namespace onnxfit::test {

inline Graph optimiseForward(Graph graph, const Backend& backend) {
  return runPasses(std::move(graph), Phase::Reveal, Phase::Forward, {backend});
}

inline Graph optimiseStep(Graph graph, const Backend& backend, bool usesBFloat16 = false) {
  return runPasses(std::move(graph), Phase::Lower, Phase::Lower, {.backend = backend, .usesBFloat16 = usesBFloat16});
}

}  // namespace onnxfit::test
