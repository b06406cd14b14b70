#include "session/session.h"

#include <algorithm>

#include "base/error.h"

namespace onnxfit {
namespace {

/// Bounds the memory of a run whose batches keep needing new executables.
constexpr size_t kMostExecutables = 32;

}  // namespace

Tensor chunkOf(const Tensor& tensor, Chunk chunk) {
  return {{tensor.dtype(), {chunk.count}},
          tensor.data() + chunk.first * byteSize(tensor.dtype()),
          std::make_shared<Tensor>(tensor)};
}

Session::Session(Compiler compiler, Communicator& communicator)
    : compiler_(std::move(compiler)), communicator_(communicator), workspace_(compiler_.backend()) {
  for (const StoredTensor& tensor : compiler_.tensors()) {
    if (!tensor.isState()) continue;
    const TensorType type = stateType(tensor);
    write(tensor.name, type, [&](Chunk chunk) { return chunkOf(tensor.value, chunk).converted(type.dtype); });
    for (const auto& [path, file] : compiler_.model().files) file->releasePages();
  }
}

Executable& Session::executable(const Recipe& recipe, const Batch& batch) {
  Compiled wanted{.recipe = recipe.name, .examples = batch.examples};
  for (const auto& [name, array] : batch.arrays) wanted.types[name] = array.type();
  const auto found = std::ranges::find_if(compiled_, [&](const Compiled& candidate) {
    return candidate.recipe == wanted.recipe && candidate.examples == wanted.examples &&
           candidate.types == wanted.types && std::ranges::all_of(candidate.values, [&](const auto& known) {
             return batch.whole(known.first) == known.second;
           });
  });
  if (found != compiled_.end()) {
    compiled_.splice(compiled_.begin(), compiled_, found);
  } else {
    wanted.executable =
        std::make_unique<Executable>(compiler_.compile(recipe, batch, &wanted.values), workspace_, &communicator_);
    compiled_.push_front(std::move(wanted));
    if (compiled_.size() > kMostExecutables) compiled_.pop_back();
  }
  return *compiled_.front().executable;
}

std::vector<const Executable*> Session::executables() const {
  std::vector<const Executable*> all;
  for (const Compiled& compiled : compiled_) all.push_back(compiled.executable.get());
  return all;
}

void Session::keepOnlyWeights() {
  compiled_.clear();
  workspace_.releaseArena();
  std::set<std::string> weights;
  for (const StoredTensor& tensor : compiler_.tensors()) weights.insert(tensor.name);
  workspace_.releaseStatesExcept(weights);
}

std::byte* Session::memoryOf(const std::string& name, const TensorType& type) {
  const TensorType stored{type.dtype, compiler_.layoutOf(name, type.shape).storedShape()};
  return workspace_.state(name, compiler_.placeState(name, type).localType(stored, communicator_.rank()));
}

Chunk Session::heldChunk(const std::string& name, const TensorType& type) const {
  const Placement placement = compiler_.placeState(name, type);
  if (placement.kind != Placement::Kind::Shard) return {0, type.size()};
  return chunkOf(type.size(), placement.group.size, placement.group.memberOf(communicator_.rank()));
}

Tensor Session::readHeld(const std::string& name, const TensorType& type) {
  Tensor held({type.dtype, {heldChunk(name, type).count}});
  compiler_.backend().download({held.data(), held.bytes().size()}, memoryOf(name, type));
  return held;
}

Tensor Session::read(const std::string& name, const TensorType& type) {
  const Placement placement = compiler_.placeState(name, type);
  Tensor stored = readHeld(name, type);
  if (placement.kind == Placement::Kind::Shard) stored = communicator_.gatherChunks(stored, type, placement.group);
  return compiler_.layoutOf(name, type.shape).unpack(stored).reshaped(type.shape);
}

Chunk Session::ownChunk(const std::string& name, const TensorType& type) const {
  // Of the replicas that hold the same elements, the first answers for them.
  const Placement placement = compiler_.placeState(name, type);
  const int64_t holders = placement.kind == Placement::Kind::Shard ? placement.group.size : 1;
  return communicator_.rank() < holders ? heldChunk(name, type) : Chunk();
}

Tensor Session::readOwnChunk(const std::string& name, const TensorType& type) {
  const Chunk chunk = ownChunk(name, type);
  if (!compiler_.layoutOf(name, type.shape).isRowMajor()) return chunkOf(read(name, type), chunk);
  return chunk.count > 0 ? readHeld(name, type) : Tensor({type.dtype, {0}});
}

void Session::write(const std::string& name, const TensorType& type, const std::function<Tensor(Chunk)>& source) {
  const WeightLayout layout = compiler_.layoutOf(name, type.shape);
  const Chunk chunk = heldChunk(name, type);
  const Tensor held = layout.isRowMajor() ? source(chunk) : chunkOf(layout.pack(source({0, type.size()})), chunk);
  if (held.type() != TensorType{type.dtype, {chunk.count}}) fail("\"{}\" was given another type", name);
  compiler_.backend().upload(memoryOf(name, type), held.bytes());
}

}  // namespace onnxfit
