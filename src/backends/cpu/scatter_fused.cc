// A fused group that reads a sparse tensor, such as a table's gradient, which is only ever spread out a tile at a time.
#include <cstring>

#include "backends/cpu/kernels.h"
#include "backends/cpu/lookup.h"
#include "backends/cpu/simd/rows.h"
#include "backends/cpu/threads.h"
#include "backends/cpu/tile_program.h"
#include "ir/builder.h"

namespace onnxfit::cpu {
namespace {

using Entry = IndexSorter::Entry;

/// The program's stream i is slot i + 1, with the spread-out updates in place of the updates.
enum Slot : size_t { kIndices, kUpdates };

Shape matrixShape(const Node& node) {
  const int64_t columns = node.operands[kUpdates].dim(1);
  return {node.types[0].size() / columns, columns};
}

TileProgram programOf(const KernelSpec& spec) {
  Graph graph;
  Values operands = {input(graph, "spread", {DType::F32, spec.node.types[0].shape})};
  for (size_t slot = kUpdates + 1; slot < spec.resultSlot(); ++slot) {
    operands.push_back(input(graph, std::to_string(slot), spec.node.operands[slot].type()));
  }
  KernelSpec plain{graph.add(Op::Fused, operands, spec.node.attributes), {}, spec.overwrites};
  for (std::vector<bool>& shared : plain.overwrites) shared.erase(shared.begin());
  return TileProgram(plain);
}

class ScatterFusedKernel final : public Kernel {
 public:
  ScatterFusedKernel(const KernelSpec& spec, int threads)
      : program_(programOf(spec)),
        rows_(matrixShape(spec.node)[0]),
        columns_(matrixShape(spec.node)[1]),
        tileRows_(std::max<int64_t>(program_.tileSize() / columns_, 1)),
        sorter_(spec.node.operands[kIndices].size(), rows_),
        partition_(ceilDiv(rows_, tileRows_), tileRows_ * columns_, threads),
        strides_(spec.strides),
        threads_(threads) {
    if (spec.node.types[0].shape == matrixShape(spec.node)) return;
    for (Ints& strides : std::span(strides_).subspan(kUpdates + 1)) {
      strides = strides == Ints(strides.size(), 0) ? Ints{0, 0} : Ints{columns_, 1};
    }
  }

  int64_t scratchBytes() const override { return sorter_.scratchBytes() + threads_ * bytesPerThread(); }

  void run(const KernelArguments& arguments) override {
    const std::span<const Entry> entries = sorter_.sort(arguments.get<int64_t>(kIndices), arguments.scratch);
    parallelTasks(partition_.tasks(), [&](int64_t task, int thread) {
      runRows(arguments, entries, partition_.begin(task) * tileRows_, std::min(partition_.end(task) * tileRows_, rows_),
              arguments.scratch + sorter_.scratchBytes() + thread * bytesPerThread());
    });
  }

 private:
  int64_t tileBytes() const { return program_.tileSize() * int64_t{sizeof(float)}; }
  int64_t bytesPerThread() const { return tileBytes() + program_.frameBytes(); }

  void runRows(const KernelArguments& arguments, std::span<const Entry> entries, int64_t firstRow, int64_t endRow,
               std::byte* scratch) const {
    auto* spread = reinterpret_cast<float*>(scratch);
    std::memset(spread, 0, tileBytes());
    TileProgram::Frame frame(program_, scratch + tileBytes());
    const auto updateOf = [&](const Entry& entry) {
      return arguments.floats(kUpdates) + entry.position * strides_[kUpdates][0];
    };
    auto end = std::ranges::lower_bound(entries, firstRow, {}, &Entry::row);
    for (int64_t row = firstRow; row < endRow; row += tileRows_) {
      const int64_t rows = std::min(tileRows_, endRow - row);
      const auto first = end;
      end = std::find_if(first, entries.end(), [&](const Entry& entry) { return entry.row >= row + rows; });
      for (int64_t column = 0; column < columns_; column += program_.tileSize()) {
        const int64_t columns = std::min(program_.tileSize(), columns_ - column);
        for (auto entry = first; entry != end; ++entry) {
          if (entries.end() - entry > kRowsAhead) {
            prefetchRow(reinterpret_cast<const std::byte*>(updateOf(entry[kRowsAhead]) + column),
                        columns * int64_t{sizeof(float)});
          }
          addTo_(spread + (entry->row - row) * columns, updateOf(*entry) + column, columns);
        }
        frame.window(0) = {scratch, columns, 1};
        for (size_t stream = 1; stream < program_.streamCount(); ++stream) {
          const Ints& strides = strides_[stream + 1];
          const int64_t offset = (row * strides[0] + column * strides[1]) * program_.elementBytes(stream);
          frame.window(stream) = {arguments.tensors[stream + 1] + offset, strides[0], strides[1]};
        }
        frame.run(rows, columns, /*fetchAhead=*/true);
        if (first != end) std::fill_n(spread, rows * columns, 0.0F);
      }
    }
  }

  TileProgram program_;
  int64_t rows_;
  int64_t columns_;
  int64_t tileRows_;
  IndexSorter sorter_;
  Partition partition_;
  std::vector<Ints> strides_;  // By slot, as matrices.
  int threads_;
  decltype(RowRoutines::addTo) addTo_ = rowRoutines().addTo;
};

bool accepts(const Node& node) {
  return node.op == Op::ScatterFused && node.operands[kUpdates].dtype() == DType::F32 &&
         std::ranges::all_of(node.attributes.graph("body").nodes(),
                             [](const Node* inner) { return inner->op == Op::Input || isElementwise(inner->op); });
}

// Only a scalar or a row-major tensor of another shape can be read as the matrix.
Form form(const Node& node, size_t slot) {
  if (slot == kUpdates) return Form::ContiguousRows;
  if (slot == kIndices || slot >= node.operands.size()) return Form::RowMajor;
  const Value operand = node.operands[slot];
  const bool isScalar = operand.op() == Op::Broadcast && operand.operand(0).size() == 1;
  return isScalar || operand.shape() == matrixShape(node) ? Form::Any : Form::RowMajor;
}

bool canOverwrite(const Node& /*node*/, size_t operand, size_t /*result*/) { return operand > kUpdates; }

}  // namespace

const KernelFamily kScatterFusedKernels = {accepts, makeKernel<ScatterFusedKernel>, form, canOverwrite};

}  // namespace onnxfit::cpu
