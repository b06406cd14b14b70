#pragma once

#include "runtime/backend.h"

namespace onnxfit {

/// All that is decided about a graph before any memory is taken: its layouts, its order, its arena and its kernels.
struct Program {
  struct Step {
    enum class Kind { Kernel, Start, Finish };

    Kind kind;
    const Node* node;
    std::unique_ptr<Kernel> kernel;  ///< Null for the two steps of a collective.
  };

  Program(const Graph& source, Backend& backend, bool offloads = false);

  const Graph& graph() const { return laidOut.graph; }
  KernelSpec specOf(const Node& node) const;
  /// What a step's kernel could prepare of a State once, for as long as that does not change.
  struct StateForm {
    std::string state;
    std::string name;
    int64_t bytes;
  };
  std::optional<StateForm> stateFormOf(const Step& step) const;
  /// In the order in which they start.
  std::vector<const Node*> collectives() const;

  LaidOutGraph laidOut;
  MemoryPlan memory;
  std::vector<Step> steps;
  std::vector<size_t> stepAt;  ///< For each place in the schedule, the first step that is not before it.
  int64_t scratchBytes = 0;    ///< For the kernel that needs the most. It lies after the arena.
};

/// Whether a kernel only puts elements in another place.
constexpr bool onlyCopies(Op op) { return op == Op::Copy || op == Op::Concat || op == Op::Pad; }

}  // namespace onnxfit
