// The scatters, and BagSum, which is a ScatterAdd that looks its updates up. The order in which a row's updates meet
// follows from the shapes and the indices alone, so the bits are the same on any number of threads.
#include <array>
#include <cmath>
#include <cstring>

#include "backends/cpu/kernels.h"
#include "backends/cpu/lookup.h"
#include "backends/cpu/simd/rows.h"
#include "backends/cpu/threads.h"
#include "ir/builder.h"

namespace onnxfit::cpu {
namespace {

using Entry = IndexSorter::Entry;

enum Slot : size_t { kBase, kTargets, kUpdates, kSources, kWeights };

/// A shorter row costs less to combine than to hand to another thread.
constexpr int64_t kShortestSharedRow = 16;

int64_t axisOf(const Node& node) { return node.op == Op::BagSum ? 0 : node.attributes.integer("axis"); }
bool startsFromZero(const Node& node) { return uniformValue(node.operands[kBase]) == 0; }
/// Updates that form a matrix may be columns of a wider one, as the gradient of a Concat is.
bool updatesAreMatrix(const Node& node) {
  return axisOf(node) == 0 && node.operands[kTargets].rank() == 1 && node.operands[kUpdates].rank() == 2;
}

/// `Combine` is called with a row, an update, their bytes, and a pointer to the update's weight or null.
template <class Combine>
class ScatterKernel final : public Kernel {
 public:
  ScatterKernel(const KernelSpec& spec, int threads, Combine combine)
      : combine_(combine),
        lookup_(spec.node.operands[kBase], spec.node.operands[kTargets], axisOf(spec.node)),
        resultSlot_(spec.resultSlot()),
        isInPlace_(spec.overwrites[0][kBase]),
        startsFromZero_(startsFromZero(spec.node)),
        sourceRows_(resultSlot_ > kSources ? spec.node.operands[kUpdates].dim(0) : 0),
        updateStride_(updatesAreMatrix(spec.node) ? spec.strides[kUpdates][0] * byteSize(spec.node.types[0].dtype)
                                                  : lookup_.rowBytes),
        sorter_(lookup_.count, lookup_.rows),
        baseTasks_(lookup_.outer * lookup_.rows, lookup_.inner, threads),
        owners_(lookup_.outer >= threads || lookup_.inner < kShortestSharedRow ? 1 : threads),
        ownerTasks_(lookup_.outer * owners_, lookup_.count * lookup_.inner / owners_, threads),
        pieces_(planPieces(spec.node)) {}

  int64_t scratchBytes() const override { return pieces_ > 0 ? scratchFor(pieces_) : 0; }

  void run(const KernelArguments& arguments) override {
    if (!isInPlace_) writeBase(arguments);
    if (pieces_ > 0) return addSorted(arguments);
    ownerTasks_.forEach([&](int64_t item) { combineOwned(arguments, item / owners_, item % owners_); });
  }

 private:
  int64_t scratchFor(int64_t pieces) const { return sorter_.scratchBytes() + pieces * lookup_.rowBytes; }

  /// The number of pieces for `addSorted`, or 0 where sorting would not pay or not fit.
  int64_t planPieces(const Node& node) const {
    constexpr int64_t kSmallestPiece = 32768;
    constexpr int64_t kMostPieces = 256;
    constexpr int64_t kMostScratchBytes = 64 << 20;
    if (node.op == Op::Scatter || lookup_.outer > 1 || lookup_.inner < kShortestSharedRow) return 0;
    // Each piece leaves one row for a single thread to add at the end, so a piece should have many updates.
    const int64_t pieces = std::min({lookup_.count * lookup_.inner / kSmallestPiece, lookup_.count / 32, kMostPieces});
    const int64_t bound = node.attributes.has("scratch") ? node.attributes.integer("scratch") : kMostScratchBytes;
    return pieces > 1 && scratchFor(pieces) <= bound ? pieces : 0;
  }

  void writeBase(const KernelArguments& arguments) const {
    parallelTasks(baseTasks_.tasks(), [&](int64_t task, int /*thread*/) {
      const int64_t offset = baseTasks_.begin(task) * lookup_.rowBytes;
      const int64_t bytes = baseTasks_.end(task) * lookup_.rowBytes - offset;
      std::byte* to = arguments.tensors[resultSlot_] + offset;
      startsFromZero_ ? std::memset(to, 0, bytes) : std::memcpy(to, arguments.tensors[kBase] + offset, bytes);
    });
  }

  /// Null for a source outside its table.
  const std::byte* updateAt(const KernelArguments& arguments, int64_t position) const {
    if (resultSlot_ <= kSources) return arguments.tensors[kUpdates] + position * updateStride_;
    const int64_t source = arguments.get<int64_t>(kSources)[position];
    return isInside(source, sourceRows_) ? arguments.tensors[kUpdates] + source * updateStride_ : nullptr;
  }

  /// Combines the entries' updates into the rows that `rowAt` gives.
  template <class RowAt>
  void combineAll(const KernelArguments& arguments, std::span<const Entry> entries, const RowAt& rowAt) const {
    const int64_t bytes = lookup_.rowBytes;
    for (size_t i = 0; i < entries.size(); ++i) {
      if (lookup_.inner >= kShortestSharedRow && i + kRowsAhead < entries.size()) {
        const Entry& later = entries[i + kRowsAhead];
        if (later.row != entries[i + kRowsAhead - 1].row) prefetchRow(rowAt(later.row), bytes);
        if (const std::byte* update = updateAt(arguments, later.position)) prefetchRow(update, bytes);
      }
      const auto [row, position] = entries[i];
      const float* weight = resultSlot_ > kWeights ? arguments.floats(kWeights) + position : nullptr;
      if (const std::byte* update = updateAt(arguments, position)) combine_(rowAt(row), update, bytes, weight);
    }
  }

  /// Needs no scratch: each owner reads all the indices, and takes those of its rows. Rows are dealt out by a hash,
  /// because the popular ones tend to be neighbours.
  void combineOwned(const KernelArguments& arguments, int64_t block, int64_t owner) const {
    constexpr uint32_t kGoldenRatio = 0x9E3779B9;
    const int64_t* targets = arguments.get<int64_t>(kTargets);
    std::byte* table = arguments.tensors[resultSlot_] + block * lookup_.rows * lookup_.rowBytes;
    if (lookup_.inner == 1 && resultSlot_ <= kSources && updateStride_ == lookup_.rowBytes) {
      const std::byte* update = updateAt(arguments, block * lookup_.count);
      for (int64_t n = 0, count = lookup_.count, rows = lookup_.rows, bytes = updateStride_; n < count;
           ++n, update += bytes) {
        if (isInside(targets[n], rows)) combine_(table + targets[n] * bytes, update, bytes, nullptr);
      }
      return;
    }
    std::array<Entry, 512> owned;  // NOLINT(*-member-init): only what was written is read.
    for (int64_t n = 0; n < lookup_.count;) {
      size_t taken = 0;
      for (; n < lookup_.count && taken < owned.size(); ++n) {
        const int64_t hash = static_cast<uint32_t>(targets[n]) * kGoldenRatio;
        owned[taken] = {targets[n], block * lookup_.count + n};
        taken += static_cast<size_t>(isInside(targets[n], lookup_.rows) & (hash * owners_ >> 32 == owner));
      }
      combineAll(arguments, {owned.data(), taken}, [&](int64_t row) { return table + row * lookup_.rowBytes; });
    }
  }

  /// Cuts the updates, sorted by row, into equal pieces, however skewed they are. Where a row runs on from the piece
  /// before, its further updates are summed apart and added last.
  void addSorted(const KernelArguments& arguments) const {
    const std::span<const Entry> entries = sorter_.sort(arguments.get<int64_t>(kTargets), arguments.scratch);
    const int64_t bytes = lookup_.rowBytes;
    std::byte* table = arguments.tensors[resultSlot_];
    const auto startOf = [&](int64_t piece) { return std::ssize(entries) * piece / pieces_; };
    const auto sharedRow = [&](int64_t piece) {
      const int64_t start = startOf(piece);
      const bool runsOn = start > 0 && start < startOf(piece + 1) && entries[start - 1].row == entries[start].row;
      return runsOn ? entries[start].row : -1;
    };
    parallelTasks(pieces_, [&](int64_t piece, int /*thread*/) {
      const int64_t shared = sharedRow(piece);
      std::byte* rest = arguments.scratch + scratchFor(piece);
      if (shared >= 0) std::memset(rest, 0, bytes);
      combineAll(arguments, entries.subspan(startOf(piece), startOf(piece + 1) - startOf(piece)),
                 [&](int64_t row) { return row == shared ? rest : table + row * bytes; });
    });
    for (int64_t piece = 0; piece < pieces_; ++piece) {
      const int64_t shared = sharedRow(piece);
      if (shared >= 0) combine_(table + shared * bytes, arguments.scratch + scratchFor(piece), bytes, nullptr);
    }
  }

  Combine combine_;
  Lookup lookup_;
  size_t resultSlot_;
  bool isInPlace_;
  bool startsFromZero_;
  int64_t sourceRows_;
  int64_t updateStride_;
  IndexSorter sorter_;
  Partition baseTasks_;
  int64_t owners_;
  Partition ownerTasks_;
  int64_t pieces_;
};

struct AddRow {
  void operator()(std::byte* row, const std::byte* update, int64_t bytes, const float* weight) const {
    auto* to = reinterpret_cast<float*>(row);
    const auto* from = reinterpret_cast<const float*>(update);
    const int64_t count = bytes / int64_t{sizeof(float)};
    if (weight != nullptr) return routines.addScaledTo(to, from, *weight, count);
    if (count > 1) return routines.addTo(to, from, count);
    *to += *from;
  }

  const RowRoutines& routines = rowRoutines();
};

struct ReplaceRow {
  void operator()(std::byte* row, const std::byte* update, int64_t bytes, const float* /*weight*/) const {
    std::memmove(row, update, bytes);
  }
};

/// The rare ways to combine, which share one kernel.
struct CombineElements {
  void operator()(std::byte* row, const std::byte* update, int64_t bytes, const float* /*weight*/) const {
    auto* to = reinterpret_cast<float*>(row);
    const auto each = [&](auto function) {
      std::transform(to, to + bytes / sizeof(float), reinterpret_cast<const float*>(update), to, function);
    };
    if (op == Op::Mul) each([](float a, float b) { return a * b; });
    if (op == Op::Max) each([](float a, float b) { return b > a || std::isnan(b) ? b : a; });
    if (op == Op::Min) each([](float a, float b) { return b < a || std::isnan(b) ? b : a; });
  }

  Op op;
};

bool accepts(const Node& node) {
  if (node.op != Op::Scatter && node.op != Op::ScatterAdd && node.op != Op::BagSum) return false;
  return node.types[0].dtype == DType::F32 || (node.op == Op::Scatter && node.attributes.text("combine") == "last");
}

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) {
  const auto by = [&]<class Combine>(Combine combine) -> std::unique_ptr<Kernel> {
    return std::make_unique<ScatterKernel<Combine>>(spec, threads, combine);
  };
  if (spec.node.op != Op::Scatter) return by(AddRow());
  const std::optional<Op> op = opNamed(spec.node.attributes.text("combine"));
  return op ? by(CombineElements{*op}) : by(ReplaceRow());
}

Form form(const Node& node, size_t slot) {
  if (slot == kBase && startsFromZero(node)) return Form::Any;
  return slot == kUpdates && updatesAreMatrix(node) ? Form::ContiguousRows : Form::RowMajor;
}

bool canOverwrite(const Node& /*node*/, size_t operand, size_t /*result*/) { return operand == kBase; }

}  // namespace

const KernelFamily kScatterKernels = {accepts, make, form, canOverwrite};

}  // namespace onnxfit::cpu
