#pragma once

#include "plan/schedule.h"

namespace onnxfit {

/// Every tensor starts on a cache line.
inline constexpr int64_t kAlignment = 64;

/// A stretch of memory that holds one tensor, or several in turn where kernels work in place.
struct Buffer {
  enum class Space { Arena, Offloaded, Constants, State };

  Space space = Space::Arena;
  std::string state;   ///< The State's name, in Space::State.
  int64_t offset = 0;  ///< In the arena, in the offloaded one, or among the constants.
  int64_t bytes = 0;
  /// The first and last step that use it. Inputs are written at -1, and outputs are read after the last step.
  int firstStep = -1;
  int lastStep = -1;
  bool isCommunicated = false;  ///< Whether a collective reads or writes it.
  std::vector<int> uses;        ///< Every step that uses it, in order.
};

struct MemoryPlan {
  std::vector<Buffer> buffers;
  std::vector<int> bufferOf;             ///< By value id. A view has its storage's.
  std::map<const Node*, int> stagingOf;  ///< Each collective's buffer for what it receives.
  int64_t arenaBytes = 0;
  int64_t offloadedBytes = 0;
  int64_t constantBytes = 0;
};

/// Whether a kernel still works if a result is written over an operand that has the same shape and strides.
using OverwriteRule = std::function<bool(const Node&, size_t operand, size_t result)>;

/// Places every tensor. Tensors share the arena when their lifetimes do not meet, a result takes over the memory of
/// an operand that dies, and an update is written straight into its State once nothing reads the old value.
/// `heldUntil` maps a step to a later one, up to which the tensors that die in that step keep their memory. With
/// `offloads`, large tensors that wait long between two uses, as saved activations do, get a second arena, for a file.
MemoryPlan planMemory(const LaidOutGraph& program, const Schedule& schedule, const OverwriteRule& canOverwrite,
                      const std::map<int, int>& heldUntil = {}, bool offloads = false);

}  // namespace onnxfit
