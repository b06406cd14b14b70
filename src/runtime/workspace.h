#pragma once

#include <map>
#include <set>

#include "runtime/backend.h"

namespace onnxfit {

/// The device memory that all executables of one model share: its States, and one arena.
class Workspace {
 public:
  explicit Workspace(Backend& backend) : backend_(backend) {}

  Backend& backend() const { return backend_; }

  /// The memory of a State, which starts as zeros.
  std::byte* state(const std::string& name, const TensorType& type);
  bool hasState(const std::string& name) const { return states_.contains(name); }
  void write(const std::string& name, const Tensor& value);
  Tensor read(const std::string& name) const;

  /// Makes the arena at least this large. It may move, and keeps nothing between runs.
  void reserveArena(int64_t bytes);
  /// Call these two only when no executable is left.
  void releaseArena();
  void releaseStatesExcept(const std::set<std::string>& kept);
  std::byte* arena() const { return arena_.get(); }

 private:
  struct State {
    TensorType type;
    DeviceMemory memory;  ///< Keeps the whole block that it was cut from alive.
  };

  DeviceMemory carve(int64_t bytes);

  Backend& backend_;
  std::map<std::string, State> states_;
  DeviceMemory block_;
  std::span<std::byte> unused_;  // The free end of `block_`.
  DeviceMemory arena_;
  int64_t arenaBytes_ = -1;
};

}  // namespace onnxfit
