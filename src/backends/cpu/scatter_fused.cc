// A fused group that reads a sparse tensor, such as a table's gradient, which is only ever spread out a tile at a time.
// Most tiles get no update, and run a shorter program. If all results are choices by a flag for each row, the rows
// whose flag is false run a still shorter one, or none.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <set>

#include "backends/cpu/kernels.h"
#include "backends/cpu/lookup.h"
#include "backends/cpu/simd/rows.h"
#include "backends/cpu/threads.h"
#include "backends/cpu/tile_program.h"
#include "ir/builder.h"
#include "ir/rewrite.h"

namespace onnxfit::cpu {
namespace {

using Entry = IndexSorter::Entry;

enum Slot : size_t { kIndices, kUpdates };

Shape matrixShape(const Node& node) {
  const int64_t columns = node.operands[kUpdates].dim(1);
  return {node.types[0].size() / columns, columns};
}

size_t slotOf(const Node& input) { return std::stoul(input.attributes.text("name")); }

/// The body for a tile without updates, where the terms that are then zero drop out. Its Inputs keep their names.
Graph withoutZeroTerms(const Graph& body, const Node& node) {
  std::set<int> zeros;
  const auto isZero = [&](Value x) { return zeros.contains(x.id()); };
  const auto isFinite = [&](Value x) {
    if (x.op() != Op::Input) return isZero(x);
    return isZero(x) || std::isfinite(uniformValue(node.operands[slotOf(x.node())]).value_or(NAN));
  };
  return rewrite(body, [&](const Node& each) -> Values {
    const Values& in = each.operands;
    if ((each.op == Op::Input && slotOf(each) == kUpdates) ||
        (each.op == Op::Mul && std::ranges::any_of(in, isZero) && std::ranges::all_of(in, isFinite))) {
      zeros.insert(each.firstValueId);
    }
    if (each.op != Op::Add || std::ranges::none_of(in, isZero)) return {};
    // A result must not become a bare operand, which another result may overwrite.
    const Value other = in[isZero(in[0]) ? 1 : 0];
    return other.op() == Op::Input ? Values() : Values{other};
  });
}

/// The slot of the flags by which all results are chosen, if there is one with a flag for each row.
std::optional<size_t> findRowFlags(const KernelSpec& spec) {
  const Graph& body = spec.node.attributes.graph("body");
  const Value first = body.outputs[0].value;
  const auto isChoice = [&](Value x) { return x.op() == Op::Select && x.operand(0) == first.operand(0); };
  if (!std::ranges::all_of(body.roots(), isChoice) || first.operand(0).op() != Op::Input) return std::nullopt;
  const auto isEarlierInput = [&](const Node* node) {
    return node->op == Op::Input && node->id < first.operand(0).node().id;
  };
  const size_t slot = kUpdates + std::ranges::count_if(body.nodes(), isEarlierInput);
  return spec.node.types[0].shape == matrixShape(spec.node) && spec.strides[slot] == Ints{1, 0} ? std::optional(slot)
                                                                                                : std::nullopt;
}

/// What is known of a tile's rows.
enum class Known { Nothing, NoUpdates, FlagsAreFalse };

/// One way to run the body.
struct Variant {
  TileProgram program;
  std::vector<size_t> slots;  ///< By stream. The updates' slot stands for the tile that they are spread out in.
  int64_t tileRows;
};

/// None if there is nothing to do. With NoUpdates, the flags are true, if there are any.
std::optional<Variant> makeVariant(const KernelSpec& spec, Known known, bool hasFlags) {
  Graph named;
  Values inputs;
  for (size_t slot = kUpdates; slot < spec.resultSlot(); ++slot) {
    inputs.push_back(input(named, std::to_string(slot), {spec.node.operands[slot].dtype(), spec.node.types[0].shape}));
  }
  std::vector<size_t> written;
  const Values results = inlineGraph(spec.node.attributes.graph("body"), named, inputs);
  for (size_t i = 0; i < results.size(); ++i) {
    const Value chosen =
        hasFlags && known != Known::Nothing ? results[i].operand(known == Known::NoUpdates ? 1 : 2) : results[i];
    if (chosen.op() == Op::Input && spec.overwrites[i][slotOf(chosen.node())]) continue;
    named.outputs.push_back({std::to_string(written.size()), chosen.op() == Op::Input ? results[i] : chosen});
    written.push_back(i);
  }
  if (written.empty()) return std::nullopt;
  const auto body =
      std::make_shared<const Graph>(known != Known::Nothing ? withoutZeroTerms(named, spec.node) : std::move(named));

  Graph outside;
  Values operands;
  std::vector<size_t> slots;
  std::vector<Ints> strides;
  std::vector<std::vector<bool>> overwrites(body->outputs.size());
  for (const Node* each : body->nodes()) {
    if (each->op != Op::Input) continue;
    operands.push_back(outside.addLike(*each, {}).result());
    slots.push_back(slotOf(*each));
    strides.push_back(slots.back() == kUpdates ? Ints{1} : spec.strides[slots.back()]);
    for (size_t i = 0; i < overwrites.size(); ++i) overwrites[i].push_back(spec.overwrites[written[i]][slots.back()]);
  }
  for (const size_t i : written) slots.push_back(spec.resultSlot(i));
  const TileProgram program(KernelSpec{outside.add(Op::Fused, operands, {{"body", body}}), strides, overwrites});
  return Variant{program, slots, std::max<int64_t>(program.tileSize() / matrixShape(spec.node)[1], 1)};
}

class ScatterFusedKernel final : public Kernel {
 public:
  ScatterFusedKernel(const KernelSpec& spec, int threads)
      : flags_(findRowFlags(spec)),
        variants_{makeVariant(spec, Known::Nothing, flags_.has_value()),
                  makeVariant(spec, Known::NoUpdates, flags_.has_value()),
                  flags_ ? makeVariant(spec, Known::FlagsAreFalse, true) : std::nullopt},
        columns_(matrixShape(spec.node)[1]),
        sorter_(spec.node.operands[kIndices].size(), matrixShape(spec.node)[0]),
        partition_(matrixShape(spec.node)[0], columns_, threads),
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
      runRows(arguments, entries, partition_.begin(task), partition_.end(task),
              arguments.scratch + sorter_.scratchBytes() + thread * bytesPerThread());
    });
  }

 private:
  struct Tile {
    int64_t row;
    int64_t rows;
    int64_t column;
    int64_t columns;
  };

  int64_t spreadBytes() const {
    int64_t most = 0;
    for (const auto& variant : variants_) most = std::max(most, variant ? variant->program.tileSize() : 0);
    return most * int64_t{sizeof(float)};
  }
  /// Where a variant's frame starts in a thread's scratch memory.
  int64_t frameOffset(size_t variant) const {
    int64_t bytes = spreadBytes();
    for (const auto& earlier : std::span(variants_).first(variant))
      bytes += earlier ? earlier->program.frameBytes() : 0;
    return bytes;
  }
  int64_t bytesPerThread() const { return frameOffset(variants_.size()); }

  /// What is known of the next rows, and of how many. Fewer rows than a tile's are not worth a program of their own.
  std::pair<Known, int64_t> survey(const KernelArguments& arguments, int64_t row, int64_t withoutUpdates,
                                   int64_t left) const {
    const int64_t least = std::min(variants_[0].value().tileRows, left);
    Known known = Known::NoUpdates;
    int64_t rows = withoutUpdates;
    if (flags_ && rows > 0) {
      constexpr int64_t kLongestRun = 4096;
      const auto* flags = arguments.get<bool>(*flags_) + row;
      known = *flags ? Known::NoUpdates : Known::FlagsAreFalse;
      rows = std::find(flags, flags + std::min(rows, kLongestRun), !*flags) - flags;
    }
    return rows >= least ? std::pair(known, rows) : std::pair(Known::Nothing, least);
  }

  void runRows(const KernelArguments& arguments, std::span<const Entry> entries, int64_t row, int64_t endRow,
               std::byte* scratch) const {
    auto* spread = reinterpret_cast<float*>(scratch);
    std::memset(spread, 0, spreadBytes());
    std::array<std::optional<TileProgram::Frame>, 3> frames;
    for (size_t i = 0; i < frames.size(); ++i) {
      if (const auto& variant = variants_[i]) frames[i].emplace(variant->program, scratch + frameOffset(i));
    }
    entries = {std::ranges::lower_bound(entries, row, {}, &Entry::row), entries.end()};
    while (row < endRow) {
      const int64_t next = std::min<int64_t>(entries.empty() ? endRow : entries[0].row, endRow);
      const auto [known, count] = survey(arguments, row, next - row, endRow - row);
      const std::optional<Variant>& variant = variants_[static_cast<size_t>(known)];
      for (int64_t done = 0; variant && done < count; done += variant->tileRows) {
        size_t updates = 0;
        for (int64_t column = 0; column < columns_; column += variant->program.tileSize()) {
          const Tile tile{row + done, std::min(variant->tileRows, count - done), column,
                          std::min(variant->program.tileSize(), columns_ - column)};
          updates = spreadOut(arguments, entries, tile, spread);
          runTile(arguments, *variant, frames[static_cast<size_t>(known)].value(), tile, scratch);
          if (updates > 0) std::fill_n(spread, tile.rows * tile.columns, 0.0F);
        }
        entries = entries.subspan(updates);
      }
      row += count;
    }
  }

  /// Adds the first entries, as far as they lie in the tile, and returns their number.
  size_t spreadOut(const KernelArguments& arguments, std::span<const Entry> entries, const Tile& tile,
                   float* spread) const {
    const auto updateOf = [&](size_t i) {
      return arguments.floats(kUpdates) + entries[i].position * strides_[kUpdates][0] + tile.column;
    };
    size_t i = 0;
    for (; i < entries.size() && entries[i].row < tile.row + tile.rows; ++i) {
      if (i + kRowsAhead < entries.size()) {
        prefetchRow(reinterpret_cast<const std::byte*>(updateOf(i + kRowsAhead)),
                    tile.columns * int64_t{sizeof(float)});
      }
      addTo_(spread + (entries[i].row - tile.row) * tile.columns, updateOf(i), tile.columns);
    }
    return i;
  }

  void runTile(const KernelArguments& arguments, const Variant& variant, TileProgram::Frame& frame, const Tile& tile,
               std::byte* spread) const {
    for (size_t stream = 0; stream < variant.slots.size(); ++stream) {
      const size_t slot = variant.slots[stream];
      const Ints& strides = strides_[slot];
      const int64_t offset = (tile.row * strides[0] + tile.column * strides[1]) * variant.program.elementBytes(stream);
      frame.window(stream) = slot == kUpdates ? TileWindow{spread, tile.columns, 1}
                                              : TileWindow{arguments.tensors[slot] + offset, strides[0], strides[1]};
    }
    frame.run(tile.rows, tile.columns, /*fetchAhead=*/true);
  }

  std::optional<size_t> flags_;
  std::array<std::optional<Variant>, 3> variants_;  // By what is known.
  int64_t columns_;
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
