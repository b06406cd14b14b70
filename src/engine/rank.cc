#include "engine/rank.h"

#include <algorithm>
#include <chrono>

#include "base/checksum.h"
#include "base/error.h"
#include "base/notice.h"
#include "compile/available_memory.h"

namespace onnxfit {

Rank::Rank(Communicator& communicator, const TrainOptions& options, int threads, Observer observer)
    : communicator_(communicator),
      observer_(std::move(observer)),
      backend_(makeBackend(options, threads)),
      workspace_(*backend_),
      compiler_(communicator.rank(), *backend_, threads, std::bind_front(&Communicator::greatest, &communicator)) {}

void Rank::follow(std::shared_ptr<const StepPlan> plan) {
  plan_ = std::move(plan);
  workspace_.setPaging({plan_->options.page_weights, plan_->options.offload,
                        [this](const std::string& state) { return plan_->offloads(state); }});
  workspace_.keepPrepared([this](const std::string& state) { return plan_->keepsPacked(state); });
  batcher_ = Batcher(plan_->batching, plan_->mesh().positionOf(communicator_.rank()).replica);
}

void Rank::dropExecutables(std::optional<GraphSpec::Kind> kind) {
  entries_.remove_if([&](const Entry& entry) { return entry.spec.kind == kind.value_or(entry.spec.kind); });
  if (!entries_.empty()) return;
  compiler_.forget();
  workspace_.releaseArena();
  largestArena_ = 0;
}

std::unique_ptr<Executable> Rank::link(const Graph& graph, const GraphSpec& spec, const Batch& batch) {
  std::optional<uint64_t> fingerprint;
  if (plan_->mesh().splitsModel()) fingerprint = mixBits(batch.examples) + static_cast<uint64_t>(spec.kind);
  for (const auto& [name, value] : graph.updates) {
    if (plan_->states.at(name).kind == StateKind::TouchedRows && !workspace_.hasState(name))
      findTouchedRows(name, value.type());
  }
  auto executable = std::make_unique<Executable>(graph, workspace_, &communicator_, fingerprint);
  for (const std::vector<std::string> slow = backend_->slowPaths(); slowPathsTold_ < slow.size();)
    warn(observer_, "{}", slow[slowPathsTold_++]);
  // A new arena takes memory only once it is used.
  if (executable->arenaBytes() > largestArena_) requireMemoryForBatch(*backend_, executable->arenaBytes());
  largestArena_ = std::max(largestArena_, executable->arenaBytes());
  return executable;
}

std::unique_ptr<Executable> Rank::compileOnce(const GraphSpec& spec, Batch& batch,
                                              const std::function<void(Graph&)>& instead) {
  const Variant variant = compiler_.prepare(*plan_, spec, batch);
  return link(compiler_.compile(*plan_, spec, batch, variant, instead), spec, batch);
}

Executable& Rank::executable(const GraphSpec& spec, Batch& batch) {
  const auto start = std::chrono::steady_clock::now();
  const Variant variant = compiler_.prepare(*plan_, spec, batch);
  const auto found = std::ranges::find_if(
      entries_, [&](const Entry& entry) { return entry.spec == spec && entry.variant == variant; });
  if (found != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, found);
  } else {
    entries_.push_front({spec, variant, link(compiler_.compile(*plan_, spec, batch, variant), spec, batch)});
    dropOldest(entries_, [](const Entry& a, const Entry& b) {
      return a.spec.kind == b.spec.kind && a.spec.phase == b.spec.phase;
    });
    ++compilations_.first;
    compilations_.second += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  return *entries_.front().executable;
}

std::vector<Executable*> Rank::executables() const {
  std::vector<Executable*> all;
  for (const Entry& entry : entries_) all.push_back(entry.executable.get());
  return all;
}

NamedTensors Rank::run(const GraphSpec& spec, Batch batch, const std::string& path, const RandomStream& random) {
  Executable& compiled = executable(spec, batch);
  return within(path, [&] { return compiled(batch.inputs(random)); });
}

void Rank::findTouchedRows(const std::string& name, const TensorType& type) {
  Tensor touched(type);
  for (const auto& [ignored, moment] : snapshot(plan_->optimizer.stateNames(plan_->states.at(name).owner))) {
    const size_t width = moment.bytes().size() / type.size();
    for (int64_t row = 0; row < type.size(); ++row) {
      const auto isSet = [](std::byte each) { return each != std::byte{0}; };
      if (std::ranges::any_of(moment.bytes().subspan(row * width, width), isSet)) touched.setReal(row, 1);
    }
  }
  workspace_.write(name, touched);
}

Tensor Rank::readHeld(const std::string& name, const ShardSpec& held) {
  workspace_.state(name, held.type);
  return workspace_.read(name).reshaped({held.chunk.count});
}

Tensor Rank::read(const std::string& name, std::optional<int64_t> receiver) {
  const TensorType& type = plan_->states.at(name).type;
  const ShardSpec own = ownSpec(name);
  if (plan_->mesh().stages == 1 && !own.split && !own.isShard) {
    const bool isWanted = receiver.value_or(communicator_.rank()) == communicator_.rank();
    return isWanted ? own.layout.unpack(readHeld(name, own)).reshaped(type.shape) : Tensor();
  }

  std::vector<ShardSpec> specs;
  Ints lengths;
  for (int64_t rank = 0; rank < communicator_.size(); ++rank) {
    const ShardSpec& held = specs.emplace_back(plan_->states.specOf(name, rank));
    lengths.push_back(held.answers ? held.chunk.count : 0);
  }
  const Tensor offered = own.answers ? readHeld(name, own) : Tensor({type.dtype, {0}});
  return assemble(type, specs, communicator_.gatherVectors(offered, lengths, receiver));
}

std::optional<int64_t> Rank::collectorOf(const std::string& name) const {
  if (plan_->states.specOf(name, 0).isStretch()) return std::nullopt;
  return checksum(asBytes(name)) % communicator_.size();
}

Chunk Rank::ownChunk(const std::string& name) const {
  if (const auto collector = collectorOf(name))
    return {0, collector == communicator_.rank() ? plan_->states.at(name).type.size() : 0};
  const ShardSpec held = ownSpec(name);
  return held.answers ? held.chunk : Chunk();
}

Tensor Rank::readOwnChunk(const std::string& name) {
  const std::optional<int64_t> collector = collectorOf(name);
  const Tensor whole = collector ? read(name, collector) : Tensor();
  if (ownChunk(name).count == 0) return Tensor({plan_->states.at(name).type.dtype, {0}});
  return collector ? whole.reshaped({whole.size()}) : readHeld(name, ownSpec(name));
}

void Rank::write(const std::string& name, const std::function<Tensor(Chunk)>& source) {
  const TensorType& type = plan_->states.at(name).type;
  const ShardSpec held = ownSpec(name);
  if (!held.isHeld) return;
  Tensor elements = source(held.isStretch() ? held.chunk : Chunk{0, type.size()});
  if (held.split) elements = held.split->takePart(elements.reshaped(type.shape), held.device);
  if (!held.isStretch()) elements = chunkOf(held.layout.pack(elements), held.chunk);
  if (elements.type() != TensorType{type.dtype, {held.chunk.count}}) fail("\"{}\" was given another type", name);
  if (workspace_.isBorrowed(name)) forgetState(name);
  workspace_.write(name, elements.reshaped(held.type.shape));
  if (plan_->states.at(name).kind != StateKind::Moment) return;
  const std::string touched = Optimizer::touchedRowsOf(plan_->states.at(name).owner);
  if (workspace_.hasState(touched)) findTouchedRows(touched, workspace_.read(touched).type());
}

void Rank::write(const std::string& name, const Tensor& whole) {
  write(name, [&](Chunk chunk) { return chunkOf(whole, chunk); });
}

void Rank::load(const StoredTensor& tensor) {
  if (plan_->readsInPlace(tensor, communicator_.rank())) {
    if (workspace_.hasState(tensor.name)) forgetState(tensor.name);
    return workspace_.borrow(tensor.name, tensor.value);
  }
  write(tensor.name, [&](Chunk chunk) {
    return tensor.hasShadow() ? chunkOf(tensor.asState(tensor.value), chunk)
                              : tensor.asState(chunkOf(tensor.value, chunk));
  });
  plan_->module->releasePages();
}

// Executables have its address.
void Rank::forgetState(const std::string& name) {
  dropExecutables();
  dropStates([&](const std::string& other) { return other == name; });
}

NamedTensors Rank::snapshot(const std::vector<std::string>& names) const {
  NamedTensors held;
  for (const std::string& name : names) {
    if (workspace_.hasState(name)) held[name] = workspace_.read(name);
  }
  return held;
}

void Rank::rollBack(const NamedTensors& snapshot) {
  for (const auto& [name, value] : snapshot) workspace_.write(name, value);
}

}  // namespace onnxfit
