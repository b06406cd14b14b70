#include "runtime/workspace.h"

#include "base/error.h"

namespace onnxfit {

// States are cut from large blocks, so that small ones also lie on huge pages.
DeviceMemory Workspace::carve(int64_t bytes) {
  constexpr int64_t kBlockBytes = int64_t{64} << 20;
  // A weight and its moments are read side by side. Without the stagger, they would compete for the same cache sets.
  constexpr int64_t kStagger = 5 * kAlignment;
  bytes = roundUp(bytes, kAlignment) + kStagger;
  if (bytes > std::ssize(unused_)) {
    const int64_t size = std::max(bytes, kBlockBytes);
    block_ = backend_.allocate(size);
    unused_ = std::span(block_.get(), size);
  }
  DeviceMemory memory(block_, unused_.data());
  unused_ = unused_.subspan(bytes);
  return memory;
}

std::byte* Workspace::state(const std::string& name, const TensorType& type) {
  if (!hasState(name)) states_[name] = {type, carve(type.bytes())};
  const State& state = states_[name];
  if (state.type != type) fail("state \"{}\" is {}, not {}", name, toString(state.type), toString(type));
  return state.memory.get();
}

void Workspace::write(const std::string& name, const Tensor& value) {
  backend_.upload(state(name, value.type()), value.bytes());
}

Tensor Workspace::read(const std::string& name) const {
  if (!hasState(name)) fail("there is no state \"{}\"", name);
  const State& state = states_.at(name);
  Tensor value(state.type);
  backend_.download({value.data(), value.bytes().size()}, state.memory.get());
  return value;
}

void Workspace::releaseArena() {
  arena_.reset();
  arenaBytes_ = -1;
}

void Workspace::releaseStates(const std::function<bool(const std::string&)>& test) {
  if (std::erase_if(states_, [&](const auto& entry) { return test(entry.first); }) == 0) return;
  block_.reset();
  unused_ = {};
}

void Workspace::reserveArena(int64_t bytes) {
  if (bytes <= arenaBytes_) return;
  // The old arena goes first, so that both never exist at once.
  releaseArena();
  arena_ = backend_.allocate(bytes);
  arenaBytes_ = bytes;
}

}  // namespace onnxfit
