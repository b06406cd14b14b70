#include "session/session.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/error.h"
#include "session/room.h"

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

std::unique_ptr<Executable> Session::compile(const Recipe& recipe, const Batch& batch, NamedTensors* knownInputs) {
  std::optional<uint64_t> fingerprint;
  if (compiler_.distribution().mesh.splitsModel()) fingerprint = checksum(asBytes(recipe.name), batch.examples);
  auto executable = std::make_unique<Executable>(compiler_.compile(recipe, batch, knownInputs), workspace_,
                                                 &communicator_, fingerprint);
  // A new arena takes memory only once it is used.
  if (executable->arenaBytes() > largestArena_) requireRoomForBatch(compiler_.backend(), executable->arenaBytes());
  largestArena_ = std::max(largestArena_, executable->arenaBytes());
  return executable;
}

NamedTensors Session::runOnce(const Recipe& recipe, const Batch& batch, const NamedTensors& inputs) {
  return (*compile(recipe, batch, nullptr))(inputs);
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
    wanted.executable = compile(recipe, batch, &wanted.values);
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

Holding Session::ownHolding(const std::string& name, const TensorType& type) const {
  return compiler_.holding(name, type, communicator_.rank());
}

Tensor Session::readHeld(const std::string& name, const Holding& held) {
  workspace_.state(name, held.type);
  return workspace_.read(name).reshaped({held.chunk.count});
}

Tensor Session::read(const std::string& name, const TensorType& type, std::optional<int64_t> receiver) {
  const Mesh& mesh = compiler_.distribution().mesh;
  const Holding own = ownHolding(name, type);
  const Holding first = compiler_.holding(name, type, 0);
  if (mesh.stages == 1 && !first.split && !first.isShard) {
    const bool isWanted = receiver.value_or(communicator_.rank()) == communicator_.rank();
    return isWanted ? own.layout.unpack(readHeld(name, own)).reshaped(type.shape) : Tensor();
  }

  std::vector<Holding> holdings;
  Ints lengths;
  for (int64_t rank = 0; rank < mesh.ranks(); ++rank) {
    const Holding& held = holdings.emplace_back(compiler_.holding(name, type, rank));
    lengths.push_back(held.answers ? held.chunk.count : 0);
  }
  const Tensor offered = own.answers ? readHeld(name, own) : Tensor({type.dtype, {0}});
  return assemble(type, holdings, communicator_.gatherVectors(offered, lengths, receiver));
}

std::optional<int64_t> Session::collectorOf(const std::string& name, const TensorType& type) const {
  const Holding first = compiler_.holding(name, type, 0);
  if (first.isStretch()) return std::nullopt;
  return checksum(asBytes(name)) % communicator_.size();
}

Chunk Session::ownChunk(const std::string& name, const TensorType& type) const {
  if (const auto collector = collectorOf(name, type)) return {0, collector == communicator_.rank() ? type.size() : 0};
  const Holding held = ownHolding(name, type);
  return held.answers ? held.chunk : Chunk();
}

Tensor Session::readOwnChunk(const std::string& name, const TensorType& type) {
  const std::optional<int64_t> collector = collectorOf(name, type);
  const Tensor whole = collector ? read(name, type, collector) : Tensor();
  if (ownChunk(name, type).count == 0) return Tensor({type.dtype, {0}});
  return collector ? whole.reshaped({type.size()}) : readHeld(name, ownHolding(name, type));
}

void Session::write(const std::string& name, const TensorType& type, const std::function<Tensor(Chunk)>& source) {
  const Holding held = ownHolding(name, type);
  if (!held.isHeld) return;
  Tensor elements = source(held.isStretch() ? held.chunk : Chunk{0, type.size()});
  if (held.split) elements = held.split->takePart(elements.reshaped(type.shape), held.device);
  if (!held.isStretch()) elements = chunkOf(held.layout.pack(elements), held.chunk);
  if (elements.type() != TensorType{type.dtype, {held.chunk.count}}) fail("\"{}\" was given another type", name);
  workspace_.write(name, elements.reshaped(held.type.shape));
}

NamedTensors Session::snapshot(const std::vector<std::string>& names) const {
  NamedTensors held;
  for (const std::string& name : names) {
    if (workspace_.hasState(name)) held[name] = workspace_.read(name);
  }
  return held;
}

void Session::rollBack(const NamedTensors& snapshot) {
  for (const auto& [name, value] : snapshot) workspace_.write(name, value);
}

}  // namespace onnxfit
