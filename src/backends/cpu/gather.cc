// Gather, ScatterAdd and the check of their indices.
#include <algorithm>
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

// Each task owns a range of the table's rows and reads all the indices, so repeats add up in a fixed order.
std::unique_ptr<Kernel> makeScatterAdd(const KernelSpec& spec, int threads) {
  const Lookup lookup(spec.node);
  const bool inPlace = spec.overwrites[0][0];
  const int64_t ranges = lookup.outer >= threads || lookup.inner < 16 ? 1 : std::min<int64_t>(threads, lookup.rows);
  const Partition partition(lookup.outer * ranges, (lookup.count + (inPlace ? 0 : lookup.rows)) * lookup.inner / ranges,
                            threads);
  return kernelFrom([=, addTo = rowRoutines().addTo](const KernelArguments& arguments) {
    const int64_t* indices = arguments.get<int64_t>(1);
    const int64_t inner = lookup.inner;
    partition.forEach([&](int64_t item) {
      const int64_t first = item % ranges * lookup.rows / ranges;
      const int64_t end = (item % ranges + 1) * lookup.rows / ranges;
      const int64_t tableOffset = item / ranges * lookup.rows * inner;
      float* table = arguments.floats(3) + tableOffset;
      const float* updates = arguments.floats(2) + item / ranges * lookup.count * inner;
      if (!inPlace) {
        std::copy_n(arguments.floats(0) + tableOffset + first * inner, (end - first) * inner, table + first * inner);
      }
      for (int64_t n = 0; n < lookup.count; ++n) {
        if (indices[n] < first || indices[n] >= end) continue;
        if (inner == 1) {
          table[indices[n]] += updates[n];
        } else {
          addTo(table + indices[n] * inner, updates + n * inner, inner);
        }
      }
    });
  });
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
  return node.op == Op::Gather || node.op == Op::CheckIndex ||
         (node.op == Op::ScatterAdd && node.types[0].dtype == DType::F32);
}

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) {
  if (spec.node.op == Op::CheckIndex) return makeIndexCheck(spec);
  return spec.node.op == Op::Gather ? makeGather(spec, threads) : makeScatterAdd(spec, threads);
}

bool canOverwrite(const Node& node, size_t operand, size_t /*result*/) { return node.op != Op::Gather && operand == 0; }

}  // namespace

const KernelFamily kGatherKernels = {accepts, make, everySlot<Form::RowMajor>, canOverwrite};

}  // namespace onnxfit::cpu
