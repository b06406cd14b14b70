#include "compile/state_table.h"

#include <algorithm>

#include "base/error.h"

namespace onnxfit {

StateTable::StateTable(const Module& module, const Optimizer& optimizer, Distribution distribution,
                       std::vector<WeightLayouts> layouts)
    : distribution_(std::move(distribution)), layouts_(std::move(layouts)) {
  using enum StoredTensor::Role;
  layouts_.resize(distribution_.mesh.devices);
  for (const auto& [name, kind] : statesOfStep("", optimizer)) rows_[name] = {kind, "", {}, place(kind, {})};
  for (const auto& [name, type] : module.carriedStates)
    rows_[name] = {StateKind::Carried, "", type, Placement::whole()};
  for (const StoredTensor& tensor : module.tensors) {
    if (!tensor.isState()) continue;
    std::map<std::string, StateKind> owned;
    if (tensor.role == Trained) owned = statesOfStep(tensor.name, optimizer);
    if (tensor.role != Frozen) owned[bestOf(tensor.name)] = StateKind::BestWeight;
    owned[tensor.name] = tensor.role == Trained  ? StateKind::TrainedWeight
                         : tensor.role == Frozen ? StateKind::FrozenWeight
                                                 : StateKind::Statistic;
    const TensorType type = stateType(tensor);
    for (const auto& [name, kind] : owned) {
      const DType dtype = kind == StateKind::Moment ? optimizer.momentType(type.dtype) : type.dtype;
      rows_[name] = {kind, tensor.name, {dtype, type.shape}, place(kind, type)};
    }
  }
  for (const auto& [name, row] : rows_) names_.at(static_cast<size_t>(row.kind)).push_back(name);
}

// A split weight's parts are sharded if the whole tensor would be, so that all devices decide alike.
Placement StateTable::place(StateKind kind, const TensorType& type) const {
  const auto shardedFrom = [&](ShardLevel level, const Placement& otherwise) {
    return distribution_.shards(level, type) ? Placement::shard(distribution_.shardGroup) : otherwise;
  };
  // Each replica adds up its own micro-batches, and the sums meet once, in the last.
  Placement ownSum = Placement::summed(Grouping::all(distribution_.mesh.replicas));
  switch (kind) {
    using enum StateKind;
    case TrainedWeight:
    case FrozenWeight: return shardedFrom(ShardLevel::Weights, Placement::whole());
    case Moment:
    case BestWeight: return shardedFrom(ShardLevel::Optimizer, Placement::whole());
    case Gradient: return shardedFrom(ShardLevel::Gradients, ownSum);
    case Total: return ownSum;
    default: return Placement::whole();
  }
}

const StateTable::Row& StateTable::at(const std::string& name) const {
  const auto found = rows_.find(name);
  if (found == rows_.end()) fail("the table of States has no \"{}\"", name);
  return found->second;
}

std::map<std::string, TensorType> StateTable::ofKinds(std::initializer_list<StateKind> kinds) const {
  std::map<std::string, TensorType> types;
  for (const auto& [name, row] : rows_) {
    if (std::ranges::count(kinds, row.kind) > 0) types[name] = row.type;
  }
  return types;
}

ShardSpec StateTable::specOf(const std::string& name, int64_t rank) const {
  const auto& [kind, owner, type, placement] = at(name);
  const auto [device, replica, stage] = distribution_.mesh.positionOf(rank);
  ShardSpec spec{.isHeld = stage == stageOf(name), .device = device, .layout = {type.shape}};
  if (distribution_.layers.splits.contains(owner)) {
    spec.split = distribution_.layers.splits.at(owner);
    spec.layout.shape = spec.split->partShape(type.shape, device);
  }
  if (layouts_[device].contains(owner)) spec.layout = layouts_[device].at(owner);

  spec.isShard = placement.kind == Placement::Kind::Shard;
  const int64_t members = spec.isShard ? placement.group.size : 1;
  spec.type = placement.localType({type.dtype, spec.layout.storedShape()}, replica);
  if (spec.isHeld) spec.chunk = chunkOf(elementCount(spec.layout.shape), members, replica % members);
  spec.answers = spec.isHeld && replica < members && (spec.split || device == 0);
  return spec;
}

Tensor assemble(const TensorType& type, const std::vector<ShardSpec>& specs, const std::vector<Tensor>& vectors) {
  std::map<int64_t, std::pair<const ShardSpec*, Tensor>> stored;  // By device.
  for (size_t rank = 0; rank < vectors.size(); ++rank) {
    const ShardSpec& held = specs[rank];
    if (!held.answers) continue;
    auto& [holder, elements] = stored[held.device];
    if (holder == nullptr)
      elements = held.isShard ? Tensor({type.dtype, {elementCount(held.layout.shape)}}) : vectors[rank];
    if (held.isShard) copyBytes(vectors[rank].bytes(), elements.data() + held.chunk.first * byteSize(type.dtype));
    holder = &held;
  }
  Tensor whole = stored.size() > 1 ? Tensor(type) : Tensor();
  for (const auto& [device, entry] : stored) {
    const auto& [held, elements] = entry;
    const Tensor part = held->layout.unpack(elements);
    if (!held->split) return part.reshaped(type.shape);
    held->split->putPart(whole, part, device);
  }
  return whole;
}

}  // namespace onnxfit
