#pragma once

#include <map>

#include "runtime/backend.h"

namespace onnxfit {

/// The device memory that all executables of one model share: its States, and one arena.
class Workspace {
 public:
  explicit Workspace(Backend& backend) : backend_(backend) {}

  static constexpr int64_t kSmallestOffloaded = 64 << 10;

  /// What lies in files, and is in memory only around its uses. This needs a back end in host memory.
  struct Paging {
    bool pagesBorrowed = false;
    std::string folder;  ///< Without one, nothing is offloaded.
    std::function<bool(const std::string& state)> isOffloaded;
  };

  /// It holds for the States and executables that are made from now on.
  void setPaging(Paging paging) { paging_ = std::move(paging); }
  bool offloads() const { return !paging_.folder.empty(); }
  bool isPaged(const std::string& name) const;

  /// A form of a State that a kernel has prepared.
  struct Prepared {
    DeviceMemory memory;
    bool isCurrent = false;
  };
  /// Chooses the States whose forms are kept from run to run. No executable may update them.
  void keepPrepared(std::function<bool(const std::string& state)> test) { keepsPrepared_ = std::move(test); }
  /// Null unless it is kept.
  std::shared_ptr<Prepared> prepared(const std::string& state, const std::string& form, int64_t bytes);

  Backend& backend() const { return backend_; }

  /// The memory of a State, which starts as zeros.
  std::byte* state(const std::string& name, const TensorType& type);
  bool hasState(const std::string& name) const { return states_.contains(name); }
  void write(const std::string& name, const Tensor& value);
  /// Makes a tensor in a mapped file a State, where it lies. Nothing may write to it.
  void borrow(const std::string& name, const Tensor& mapped);
  Bytes memoryOf(const std::string& name) const {
    return {states_.at(name).memory.get(), static_cast<size_t>(states_.at(name).type.bytes())};
  }
  bool isBorrowed(const std::string& name) const { return hasState(name) && states_.at(name).home == Home::Borrowed; }
  Tensor read(const std::string& name) const;

  /// Makes the arena at least this large. It may move, and keeps nothing between runs.
  void reserveArena(int64_t bytes, int64_t offloadedBytes = 0);
  /// Only when no executable is left.
  void releaseArena();
  /// No executable that is left may use these.
  void releaseStates(const std::function<bool(const std::string& name)>& test);
  std::byte* arena() const { return arena_.get(); }
  std::byte* offloadedArena() const { return offloaded_.get(); }

 private:
  enum class Home { Device, Borrowed, Offloaded };

  struct State {
    TensorType type;
    DeviceMemory memory;  ///< It keeps its whole block alive.
    Home home = Home::Device;
    std::map<std::string, std::weak_ptr<Prepared>> forms;
  };

  DeviceMemory carve(int64_t bytes);

  Backend& backend_;
  std::map<std::string, State> states_;
  DeviceMemory block_;
  std::span<std::byte> unused_;  // Of that block.
  DeviceMemory arena_;
  int64_t arenaBytes_ = -1;
  DeviceMemory offloaded_;
  int64_t offloadedBytes_ = 0;
  Paging paging_;
  std::function<bool(const std::string&)> keepsPrepared_;
};

}  // namespace onnxfit
