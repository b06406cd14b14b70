// Gather, alone or several side by side.
#include <cstring>

#include "backends/cpu/kernels.h"
#include "backends/cpu/lookup.h"
#include "backends/cpu/threads.h"

namespace onnxfit::cpu {
namespace {

void copyRow(std::byte* to, const std::byte* table, int64_t index, int64_t rows, int64_t rowBytes) {
  isInside(index, rows) ? std::memcpy(to, table + index * rowBytes, rowBytes) : std::memset(to, 0, rowBytes);
}

/// `kRowBytes` is 0 for rows of any length. A known length turns each row's copy into one move, and the processor
/// overlaps many such moves by itself.
template <int64_t kRowBytes>
std::unique_ptr<Kernel> makeGatherOf(const Lookup& lookup, int threads) {
  const Partition partition(lookup.outer * lookup.count, lookup.inner + 4, threads);
  return kernelFrom([=](const KernelArguments& arguments) {
    parallelTasks(partition.tasks(), [&](int64_t task, int /*thread*/) {
      const int64_t rowBytes = kRowBytes != 0 ? kRowBytes : lookup.rowBytes;
      const int64_t rows = lookup.rows;
      const int64_t* indices = arguments.get<int64_t>(1);
      std::byte* to = arguments.tensors[2] + partition.begin(task) * rowBytes;
      for (int64_t item = partition.begin(task); item < partition.end(task);) {
        const std::byte* table = arguments.tensors[0] + item / lookup.count * rows * rowBytes;
        const int64_t first = item % lookup.count;
        const int64_t end = std::min(lookup.count, first + partition.end(task) - item);
        for (int64_t n = first; n < end; ++n, to += rowBytes) {
          if (kRowBytes == 0 && n + kRowsAhead < end && isInside(indices[n + kRowsAhead], rows)) {
            prefetchRow(table + indices[n + kRowsAhead] * rowBytes, rowBytes);
          }
          copyRow(to, table, indices[n], rows, rowBytes);
        }
        item += end - first;
      }
    });
  });
}

std::unique_ptr<Kernel> makeGather(const Node& node, int threads) {
  const Lookup lookup(node.operands[0], node.operands[1], node.attributes.integer("axis"));
  switch (lookup.rowBytes) {
    case 1: return makeGatherOf<1>(lookup, threads);
    case 4: return makeGatherOf<4>(lookup, threads);
    case 8: return makeGatherOf<8>(lookup, threads);
    case 16: return makeGatherOf<16>(lookup, threads);
    default: return makeGatherOf<0>(lookup, threads);
  }
}

// The result is written from start to end, while the rows for a later line of it are on their way.
std::unique_ptr<Kernel> makeGatherConcat(const Node& node, int threads) {
  std::vector<Lookup> lookups;
  for (size_t slot = 0; slot < node.operands.size(); slot += 2) {
    lookups.emplace_back(node.operands[slot], node.operands[slot + 1], 0);
  }
  const int64_t lines = node.types[0].shape[0];
  const int64_t lineBytes = node.types[0].bytes() / lines;
  const int64_t linesAhead = ceilDiv(kRowsAhead, std::ssize(lookups));
  const Partition partition(lines, node.types[0].shape[1], threads);
  return kernelFrom([=](const KernelArguments& arguments) {
    partition.forEach([&](int64_t line) {
      std::byte* to = arguments.tensors[2 * lookups.size()] + line * lineBytes;
      for (size_t part = 0; part < lookups.size(); ++part) {
        const Lookup& lookup = lookups[part];
        const std::byte* table = arguments.tensors[2 * part];
        const int64_t* indices = arguments.get<int64_t>(2 * part + 1);
        if (line + linesAhead < lines && isInside(indices[line + linesAhead], lookup.rows)) {
          prefetchRow(table + indices[line + linesAhead] * lookup.rowBytes, lookup.rowBytes);
        }
        copyRow(to, table, indices[line], lookup.rows, lookup.rowBytes);
        to += lookup.rowBytes;
      }
    });
  });
}

bool accepts(const Node& node) { return node.op == Op::Gather || node.op == Op::GatherConcat; }

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) {
  return spec.node.op == Op::Gather ? makeGather(spec.node, threads) : makeGatherConcat(spec.node, threads);
}

}  // namespace

const KernelFamily kGatherKernels = {accepts, make, everySlot<Form::RowMajor>};

}  // namespace onnxfit::cpu
