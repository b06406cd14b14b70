#include "backends/cpu/tile_program.h"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "ir/rewrite.h"

namespace onnxfit::cpu {
namespace {

constexpr int kForever = std::numeric_limits<int>::max();

Loop loopOf(const Node& node, int scalarOperand = -1) {
  const bool tanhForm = node.attributes.has("tanh") && node.attributes.integer("tanh") != 0;
  return findLoop({node.op, node.operands.back().dtype(), node.types[0].dtype, tanhForm, scalarOperand});
}

/// By value id, the Inputs that are one number, and that every reader can take as such. They then need no register,
/// which leaves the L1 cache to longer tiles.
std::vector<bool> findScalars(const Graph& body, const KernelSpec& spec) {
  const std::vector<std::vector<const Node*>> users = findUsers(body);
  std::vector<bool> isScalar(body.valueCount());
  size_t operand = 0;
  for (const Node* node : body.nodes()) {
    if (node->op != Op::Input) continue;
    const auto takesScalar = [&](const Node* user) {
      if (user == nullptr || !isElementwise(user->op) || loopOf(*user, 0) == nullptr) return false;
      const Value other = user->operands[user->operands[0] == node->result() ? 1 : 0];
      return other != node->result() && !isScalar[other.id()];
    };
    const Ints& strides = spec.strides[operand++];
    isScalar[node->firstValueId] =
        strides == Ints(strides.size(), 0) && std::ranges::all_of(users[node->firstValueId], takesScalar);
  }
  return isScalar;
}

bool isRepeated(const Shape& shape, const Ints& strides) {
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (strides[axis] == 0 && shape[axis] > 1) return true;
  }
  return false;
}

bool isContiguous(const TileWindow& window, int64_t rows, int64_t columns) {
  return (window.columnStride == 1 || columns == 1) && (rows == 1 || window.rowStride == columns);
}

}  // namespace

const Node* leadingMatMul(const Node& node) {
  if (node.op != Op::Fused) return nullptr;
  const auto& body = node.attributes.graph("body").nodes();
  return body.size() > 2 && body[2]->op == Op::MatMul && body[2]->types[0].rank() == 2 ? body[2] : nullptr;
}

bool TileProgram::canRun(const Node& node) {
  if (node.op == Op::ReduceSum) return node.types[0].dtype == DType::F32;
  if (node.op != Op::Fused) return node.op == Op::Copy || (isElementwise(node.op) && loopOf(node) != nullptr);
  // A sum is known only after the last tile.
  return std::ranges::all_of(node.attributes.graph("body").nodes(), [](const Node* inner) {
    return inner->op == Op::Input ||
           (canRun(*inner) && std::ranges::count(inner->operands, Op::ReduceSum, &Value::op) == 0);
  });
}

TileProgram::TileProgram(const KernelSpec& spec) {
  if (spec.node.op == Op::Fused) {
    translate(spec.node.attributes.graph("body"), spec);
  } else {
    translate(isolate(spec.node), spec);
  }
}

TileProgram::TileProgram(DType dtype)
    : streams_{{.slot = 0, .width = byteSize(dtype)}, {.slot = 0, .width = byteSize(dtype), .isResult = true}} {
  allocateRegisters({byteSize(dtype)}, {kForever});
}

void TileProgram::translate(const Graph& body, const KernelSpec& spec) {
  const std::vector<bool> isScalar = findScalars(body, spec);
  std::vector<int> slotOf(body.valueCount());
  std::vector<int64_t> widths;
  std::vector<int> definedAt;
  std::vector<int> lastUse;
  for (const Node* node : body.nodes()) {
    const int64_t width = byteSize(node->types[0].dtype);
    if (node->op == Op::MatMul) {
      streams_[0].width = widths[0] = width;
      streams_[1].slot = -1;
    }
    if (node->op == Op::MatMul || node->op == Op::Copy || node->op == Op::ReduceSum) {
      slotOf[node->firstValueId] = slotOf[node->operands[0].id()];
      continue;
    }
    const int slot = slotOf[node->firstValueId] = static_cast<int>(widths.size());
    widths.push_back(width);
    definedAt.push_back(node->op == Op::Input ? -1 : static_cast<int>(instructions_.size()));
    lastUse.push_back(definedAt.back());
    if (node->op == Op::Input) {
      if (!isRepeated(node->types[0].shape, spec.strides[streams_.size()])) fetchedStreams_.push_back(streams_.size());
      streams_.push_back({.slot = slot, .width = width, .isScalar = isScalar[node->firstValueId]});
      continue;
    }
    const int scalarOperand = isScalar[node->operands[0].id()] ? 0 : isScalar[node->operands.back().id()] ? 1 : -1;
    Instruction instruction{loopOf(*node, scalarOperand), slot, {}};
    for (size_t i = 0; i < instruction.operands.size(); ++i) {
      instruction.operands[i] = slotOf[node->operands[std::min(i, node->operands.size() - 1)].id()];
      lastUse[instruction.operands[i]] = definedAt.back();
    }
    instructions_.push_back(instruction);
  }

  for (const NamedValue& output : body.outputs) lastUse[slotOf[output.value.id()]] = kForever;
  for (size_t result = 0; result < body.outputs.size(); ++result) {
    const Value value = body.outputs[result].value;
    const int slot = slotOf[value.id()];
    const bool isSum = value.op() == Op::ReduceSum;
    bool isDirect = !isSum && definedAt[slot] >= 0;
    // A result that overwrites an operand must wait until that operand has been read for the last time.
    for (size_t operand = 0; operand < spec.node.operands.size(); ++operand) {
      if (spec.overwrites[result][operand] && lastUse[streams_[operand].slot] > definedAt[slot]) isDirect = false;
    }
    if (!isSum && std::ranges::count(spec.overwrites[result], true) == 0) fetchedStreams_.push_back(streams_.size());
    streams_.push_back({slot, widths[slot], /*isResult=*/true, isSum, isDirect});
  }
  allocateRegisters(widths, lastUse);
}

void TileProgram::allocateRegisters(const std::vector<int64_t>& widths, const std::vector<int>& lastUse) {
  // Offsets count in tiles of single bytes until the tile's size is known.
  registerOffsets_.assign(widths.size(), -1);
  const auto newRegister = [&](int slot) { return std::exchange(registerBytes_, registerBytes_ + widths[slot]); };
  std::vector<bool> isOperand(widths.size());
  for (const Stream& stream : streams_) {
    if (stream.isResult || stream.slot < 0) continue;
    if (!stream.isScalar) registerOffsets_[stream.slot] = newRegister(stream.slot);
    isOperand[stream.slot] = true;
  }
  std::map<int64_t, Ints> unused;  // By width.
  for (int step = 0; step < std::ssize(instructions_); ++step) {
    const Instruction& instruction = instructions_[step];
    for (int slot : instruction.operands) {
      Ints& pool = unused[widths[slot]];
      if (lastUse[slot] == step && !isOperand[slot] && !contains(pool, registerOffsets_[slot])) {
        pool.push_back(registerOffsets_[slot]);
      }
    }
    Ints& pool = unused[widths[instruction.result]];
    registerOffsets_[instruction.result] = pool.empty() ? newRegister(instruction.result) : pool.back();
    if (!pool.empty()) pool.pop_back();
  }

  // Long tiles spread the cost of each call, but all the registers should stay in the smallest L1 cache.
  constexpr int64_t kCacheBytes = 28 << 10;
  tileSize_ = std::clamp<int64_t>(kCacheBytes / registerBytes_ / 128 * 128, 384, 1024);
  for (int64_t& offset : registerOffsets_) offset *= tileSize_;
  registerBytes_ *= tileSize_;
  fetchShare_ = roundUp(ceilDiv(tileSize_, std::max<int64_t>(std::ssize(instructions_), 1)), 16);
}

int64_t TileProgram::frameBytes() const {
  const size_t perStream = 2 * sizeof(TileWindow);
  return roundUp(registerBytes_ + static_cast<int64_t>(streams_.size() * perStream + registerOffsets_.size() * 8),
                 kAlignment);
}

TileProgram::Frame::Frame(const TileProgram& program, std::byte* scratch)
    : program_(program),
      registers_(scratch),
      windows_(reinterpret_cast<TileWindow*>(scratch + program.registerBytes_)),
      loaded_(reinterpret_cast<Loaded*>(windows_ + program.streams_.size())),
      slots_(reinterpret_cast<std::byte**>(loaded_ + program.streams_.size())) {
  static_assert(sizeof(Loaded) == sizeof(TileWindow));
  std::fill_n(loaded_, program.streams_.size(), Loaded{});
  for (const Instruction& instruction : program.instructions_)
    slots_[instruction.result] = registerOf(instruction.result);
}

std::byte* TileProgram::Frame::registerOf(int slot) const { return registers_ + program_.registerOffsets_[slot]; }

void TileProgram::Frame::compute(int64_t rows, int64_t columns, bool fetchAhead) {
  constexpr size_t kMostFetched = 8;
  struct Fetch {
    const std::byte* next;
    int64_t width;
  };
  std::array<Fetch, kMostFetched> fetches;  // NOLINT(*-member-init): only what was written is read.
  size_t count = 0;
  const int64_t elements = rows * columns;
  for (size_t stream : program_.fetchedStreams_) {
    if (!fetchAhead || count == kMostFetched || !isContiguous(windows_[stream], rows, columns)) continue;
    const int64_t width = program_.streams_[stream].width;
    fetches[count++] = {windows_[stream].data + elements * width, width};
  }

  // The processor's own prefetcher falls idle while the loops work in L1, so each loop starts a share of the next
  // tile's fetch. A larger burst would wait for the core's few line buffers.
  int64_t fetched = 0;
  for (const auto& [loop, result, operands] : program_.instructions_) {
    const int64_t end = std::min(fetched + program_.fetchShare_, elements);
    for (const auto& [next, width] : std::span(fetches.data(), count)) {
      for (int64_t at = fetched * width; at < end * width; at += kAlignment) __builtin_prefetch(next + at, 0, 2);
    }
    fetched = end;
    loop(slots_[result], slots_[operands[0]], slots_[operands[1]], slots_[operands[2]], elements);
  }
}

void TileProgram::Frame::run(int64_t rows, int64_t columns, bool fetchAhead) {
  const std::vector<Stream>& streams = program_.streams_;
  for (size_t i = 0; i < streams.size(); ++i) {
    const Stream& stream = streams[i];
    if (stream.slot < 0 || (stream.isResult && !stream.isDirect)) continue;
    const TileWindow& window = windows_[i];
    const bool inPlace = stream.isScalar || isContiguous(window, rows, columns);
    slots_[stream.slot] = inPlace ? window.data : registerOf(stream.slot);
    Loaded& loaded = loaded_[i];
    if (inPlace || stream.isResult) continue;
    // Any other window may be scratch memory, which has new values at the same address for each tile.
    const bool isBroadcast = window.columnStride == 0 || (window.rowStride == 0 && rows > 1);
    if (isBroadcast && loaded.data == window.data && loaded.columns == columns && loaded.rows >= rows) continue;
    copyTile({slots_[stream.slot], columns, 1}, window, stream.width, rows, columns);
    loaded = {window.data, rows, columns};
  }

  compute(rows, columns, fetchAhead);

  // Sums go first, since one may read an operand that a result is about to replace.
  for (size_t i = 0; i < streams.size(); ++i) {
    if (!streams[i].isSum) continue;
    program_.accumulate_(reinterpret_cast<double*>(windows_[i].data), windows_[i].rowStride, windows_[i].columnStride,
                         reinterpret_cast<const float*>(slots_[streams[i].slot]), rows, columns);
  }
  for (size_t i = 0; i < streams.size(); ++i) {
    const Stream& stream = streams[i];
    if (!stream.isResult || stream.isSum) continue;
    const bool isStored = slots_[stream.slot] == windows_[i].data && isContiguous(windows_[i], rows, columns);
    if (!isStored) copyTile(windows_[i], {slots_[stream.slot], columns, 1}, stream.width, rows, columns);
  }
}

}  // namespace onnxfit::cpu
