// Gather, the scatters and the check of their indices.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd/rows.h"
#include "backends/cpu/threads.h"
#include "ir/index_check.h"

namespace onnxfit::cpu {
namespace {

/// The table as [outer, rows, inner], and the gathered tensor as [outer, count, inner].
struct Lookup {
  explicit Lookup(const Node& node) {
    const Value table = node.operands[0];
    const int64_t axis = node.attributes.integer("axis");
    outer = elementCount(table.shape(), 0, axis);
    rows = table.dim(axis);
    inner = elementCount(table.shape(), axis + 1, table.rank());
    count = node.operands[1].size();
  }

  int64_t outer;
  int64_t rows;
  int64_t inner;
  int64_t count;
};

/// `kRowBytes` is 0 for rows of any length. Known, it turns the copy into one move.
template <int64_t kRowBytes>
std::unique_ptr<Kernel> makeGatherOf(const Lookup& lookup, int64_t anyRowBytes, int threads) {
  const Partition partition(lookup.outer * lookup.count, lookup.inner + 4, threads);
  return kernelFrom([=](const KernelArguments& arguments) {
    const int64_t rowBytes = kRowBytes != 0 ? kRowBytes : anyRowBytes;
    const int64_t* indices = arguments.get<int64_t>(1);
    parallelTasks(partition.tasks(), [&](int64_t task, int /*thread*/) {
      const std::byte* table = arguments.tensors[0] + partition.begin(task) / lookup.count * lookup.rows * rowBytes;
      int64_t n = partition.begin(task) % lookup.count;
      for (int64_t item = partition.begin(task), end = partition.end(task); item < end; ++item) {
        std::byte* to = arguments.tensors[2] + item * rowBytes;
        const bool inside = indices[n] >= 0 && indices[n] < lookup.rows;
        inside ? std::memcpy(to, table + indices[n] * rowBytes, rowBytes) : std::memset(to, 0, rowBytes);
        if (++n < lookup.count) continue;
        n = 0;
        table += lookup.rows * rowBytes;
      }
    });
  });
}

std::unique_ptr<Kernel> makeGather(const KernelSpec& spec, int threads) {
  const Lookup lookup(spec.node);
  const int64_t rowBytes = lookup.inner * byteSize(spec.node.types[0].dtype);
  return rowBytes == 4 ? makeGatherOf<4>(lookup, rowBytes, threads) : makeGatherOf<0>(lookup, rowBytes, threads);
}

// Each task owns a range of the table's rows and reads all the indices, so repeats combine in a fixed order.
template <class CombineRow>
std::unique_ptr<Kernel> makeScatterBy(const KernelSpec& spec, int threads, CombineRow combineRow) {
  const Lookup lookup(spec.node);
  const bool inPlace = spec.overwrites[0][0];
  const int64_t rowBytes = lookup.inner * byteSize(spec.node.types[0].dtype);
  const int64_t ranges = lookup.outer >= threads || lookup.inner < 16 ? 1 : std::min<int64_t>(threads, lookup.rows);
  const Partition partition(lookup.outer * ranges, (lookup.count + (inPlace ? 0 : lookup.rows)) * lookup.inner / ranges,
                            threads);
  return kernelFrom([=](const KernelArguments& arguments) {
    const int64_t* indices = arguments.get<int64_t>(1);
    partition.forEach([&](int64_t item) {
      const int64_t first = item % ranges * lookup.rows / ranges;
      const int64_t end = (item % ranges + 1) * lookup.rows / ranges;
      const int64_t tableOffset = item / ranges * lookup.rows * rowBytes;
      std::byte* table = arguments.tensors[3] + tableOffset;
      const std::byte* updates = arguments.tensors[2] + item / ranges * lookup.count * rowBytes;
      if (!inPlace) {
        std::memcpy(table + first * rowBytes, arguments.tensors[0] + tableOffset + first * rowBytes,
                    (end - first) * rowBytes);
      }
      for (int64_t n = 0; n < lookup.count; ++n) {
        if (indices[n] < first || indices[n] >= end) continue;
        combineRow(table + indices[n] * rowBytes, updates + n * rowBytes, rowBytes);
      }
    });
  });
}

template <class Combine>
std::unique_ptr<Kernel> makeFloatScatter(const KernelSpec& spec, int threads, Combine combine) {
  return makeScatterBy(spec, threads, [=](std::byte* row, const std::byte* update, int64_t bytes) {
    auto* to = reinterpret_cast<float*>(row);
    std::transform(to, to + bytes / sizeof(float), reinterpret_cast<const float*>(update), to, combine);
  });
}

std::unique_ptr<Kernel> makeScatterAdd(const KernelSpec& spec, int threads) {
  return makeScatterBy(spec, threads,
                       [addTo = rowRoutines().addTo](std::byte* row, const std::byte* update, int64_t bytes) {
                         auto* to = reinterpret_cast<float*>(row);
                         const auto* from = reinterpret_cast<const float*>(update);
                         if (bytes == sizeof(float)) {
                           *to += *from;
                         } else {
                           addTo(to, from, bytes / int64_t{sizeof(float)});
                         }
                       });
}

std::unique_ptr<Kernel> makeScatter(const KernelSpec& spec, int threads) {
  const std::string& combine = spec.node.attributes.text("combine");
  if (combine == "mul") return makeFloatScatter(spec, threads, [](float a, float b) { return a * b; });
  if (combine == "max")
    return makeFloatScatter(spec, threads, [](float a, float b) { return b > a || std::isnan(b) ? b : a; });
  if (combine == "min")
    return makeFloatScatter(spec, threads, [](float a, float b) { return b < a || std::isnan(b) ? b : a; });
  return makeScatterBy(
      spec, threads, [](std::byte* row, const std::byte* update, int64_t bytes) { std::memmove(row, update, bytes); });
}

std::unique_ptr<Kernel> makeIndexCheck(const KernelSpec& spec) {
  return kernelFrom(
      [rule = IndexCheck(spec.node), count = spec.node.types[0].size()](const KernelArguments& arguments) {
        for (int64_t i = 0; i < count; ++i) {
          const int64_t index = arguments.get<int64_t>(0)[i];
          if (!rule.accepts(index)) rule.check(index);
          arguments.get<int64_t>(1)[i] = index;
        }
      });
}

bool accepts(const Node& node) {
  if (node.op == Op::Scatter) return node.types[0].dtype == DType::F32 || node.attributes.text("combine") == "last";
  return node.op == Op::Gather || node.op == Op::CheckIndex ||
         (node.op == Op::ScatterAdd && node.types[0].dtype == DType::F32);
}

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) {
  if (spec.node.op == Op::CheckIndex) return makeIndexCheck(spec);
  if (spec.node.op == Op::Scatter) return makeScatter(spec, threads);
  return spec.node.op == Op::Gather ? makeGather(spec, threads) : makeScatterAdd(spec, threads);
}

bool canOverwrite(const Node& node, size_t operand, size_t /*result*/) { return node.op != Op::Gather && operand == 0; }

}  // namespace

const KernelFamily kGatherKernels = {accepts, make, everySlot<Form::RowMajor>, canOverwrite};

}  // namespace onnxfit::cpu
