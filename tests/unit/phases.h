// Stretches of the list of passes, for a graph on one device.
#pragma once

#include "compile/passes.h"

namespace onnxfit::test {

inline Graph optimiseForward(Graph graph, const Backend& backend) {
  return runPasses(std::move(graph), Phase::Reveal, Phase::Forward, {backend});
}

inline Graph optimiseStep(Graph graph, const Backend& backend, Factors factors = Factors::Float32) {
  return runPasses(std::move(graph), Phase::Lower, Phase::Lower, {.backend = backend, .factors = factors});
}

}  // namespace onnxfit::test
