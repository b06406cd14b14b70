#include "backends/cpu/kernels.h"
#include "backends/cpu/simd/rows.h"
#include "backends/cpu/threads.h"

namespace onnxfit::cpu {
namespace {

bool accepts(const Node& node) { return node.op == Op::Random; }

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) {
  const int64_t stream = spec.node.attributes.integer("stream");
  const int64_t perExample = spec.node.attributes.integer("per_example");
  const auto fill = rowRoutines().fillUniform;
  if (spec.node.operands.size() > 1) {
    const int64_t width = spec.node.types[0].shape.back();
    const Partition rows(spec.node.operands[1].size(), width, threads);
    return kernelFrom([=](const KernelArguments& arguments) {
      const int64_t* key = arguments.get<int64_t>(0);
      rows.forEach([&](int64_t row) {
        const int64_t start = key[1] * perExample + arguments.get<int64_t>(1)[row];
        fill(arguments.floats(2) + row * width, key[0], stream, start, width);
      });
    });
  }
  const Partition partition(spec.node.types[0].size(), 1, threads);
  return kernelFrom([=](const KernelArguments& arguments) {
    const int64_t* key = arguments.get<int64_t>(0);
    parallelTasks(partition.tasks(), [&](int64_t task, int /*thread*/) {
      const int64_t first = partition.begin(task);
      fill(arguments.floats(1) + first, key[0], stream, key[1] * perExample + first, partition.end(task) - first);
    });
  });
}

}  // namespace

const KernelFamily kRandomKernels = {accepts, make, everySlot<Form::RowMajor>};

}  // namespace onnxfit::cpu
