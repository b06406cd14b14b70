#include "runtime/workspace.h"

#include "base/error.h"
#include "base/pages.h"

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
  if (!hasState(name)) {
    const bool isOffloaded = offloads() && paging_.isOffloaded(name) && type.bytes() >= kSmallestOffloaded;
    states_[name] = isOffloaded
                        ? State{type, mapScratchFile(paging_.folder, type.bytes() + kAlignment), Home::Offloaded}
                        : State{type, carve(type.bytes())};
  }
  const State& state = states_[name];
  if (state.type != type) fail("state \"{}\" is {}, not {}", name, toString(state.type), toString(type));
  return state.memory.get();
}

void Workspace::write(const std::string& name, const Tensor& value) {
  if (isBorrowed(name)) fail("state \"{}\" lies in the model's file", name);
  std::byte* memory = state(name, value.type());
  backend_.upload(memory, value.bytes());
  for (const auto& [form, known] : states_[name].forms) {
    if (const std::shared_ptr<Prepared> prepared = known.lock()) prepared->isCurrent = false;
  }
  if (isPaged(name)) dropPages({memory, value.bytes().size()});
}

std::shared_ptr<Workspace::Prepared> Workspace::prepared(const std::string& state, const std::string& form,
                                                         int64_t bytes) {
  if (!keepsPrepared_ || !keepsPrepared_(state)) return nullptr;
  std::weak_ptr<Prepared>& known = states_.at(state).forms[form];
  if (!known.expired()) return known.lock();
  auto made = std::make_shared<Prepared>(Prepared{carve(bytes)});
  known = made;
  return made;
}

void Workspace::borrow(const std::string& name, const Tensor& mapped) {
  const auto owner = std::make_shared<Tensor>(mapped);
  states_[name] = {mapped.type(), {owner, owner->data()}, Home::Borrowed};
}

bool Workspace::isPaged(const std::string& name) const {
  const Home home = states_.at(name).home;
  return home == Home::Offloaded || (home == Home::Borrowed && paging_.pagesBorrowed);
}

Tensor Workspace::read(const std::string& name) const {
  if (!hasState(name)) fail("there is no state \"{}\"", name);
  const State& state = states_.at(name);
  Tensor value(state.type);
  backend_.download({value.data(), value.bytes().size()}, state.memory.get());
  if (isPaged(name)) dropPages({state.memory.get(), value.bytes().size()});
  return value;
}

void Workspace::releaseArena() {
  arena_.reset();
  arenaBytes_ = -1;
  offloaded_.reset();
  offloadedBytes_ = 0;
}

void Workspace::releaseStates(const std::function<bool(const std::string&)>& test) {
  if (std::erase_if(states_, [&](const auto& entry) { return test(entry.first); }) == 0) return;
  block_.reset();
  unused_ = {};
}

void Workspace::reserveArena(int64_t bytes, int64_t offloadedBytes) {
  if (bytes <= arenaBytes_ && offloadedBytes <= offloadedBytes_) return;
  bytes = std::max(bytes, arenaBytes_);
  offloadedBytes = std::max(offloadedBytes, offloadedBytes_);
  // The old arena goes first, so that both never exist at once.
  releaseArena();
  arena_ = backend_.allocate(bytes);
  if (offloadedBytes > 0) offloaded_ = mapScratchFile(paging_.folder, offloadedBytes);
  arenaBytes_ = bytes;
  offloadedBytes_ = offloadedBytes;
}

}  // namespace onnxfit
