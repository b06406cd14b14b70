// Work on indices alone: checking them, and listing the distinct ones.
#include "backends/cpu/kernels.h"
#include "backends/cpu/lookup.h"
#include "base/error.h"
#include "ir/index_check.h"

namespace onnxfit::cpu {
namespace {

std::unique_ptr<Kernel> makeIndexCheck(const Node& node) {
  return kernelFrom([rule = IndexCheck(node), count = node.types[0].size()](const KernelArguments& arguments) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t index = arguments.get<int64_t>(0)[i];
      if (!rule.accepts(index)) rule.check(index);
      arguments.get<int64_t>(1)[i] = index;
    }
  });
}

std::unique_ptr<Kernel> makeUnique(const Node& node) {
  const int64_t count = node.operands[0].size();
  const int64_t capacity = node.types[0].size();
  const IndexSorter sorter(count, node.attributes.integer("size"));
  const auto run = [=, origin = node.origin](const KernelArguments& arguments) {
    auto* distinct = arguments.get<int64_t>(1);
    auto* places = arguments.get<int64_t>(2);
    std::fill_n(distinct, capacity, -1);
    std::fill_n(places, count, -1);
    int64_t place = -1;
    int64_t previous = -1;
    for (const auto& [row, position] : sorter.sort(arguments.get<int64_t>(0), arguments.scratch)) {
      place += row != previous ? 1 : 0;
      if (place == capacity) fail("{}: the distinct indices exceed their capacity", origin);
      distinct[place] = previous = row;
      places[position] = place;
    }
  };
  return kernelFrom(run, sorter.scratchBytes());
}

bool accepts(const Node& node) { return node.op == Op::CheckIndex || node.op == Op::Unique; }

std::unique_ptr<Kernel> make(const KernelSpec& spec, int /*threads*/) {
  return spec.node.op == Op::CheckIndex ? makeIndexCheck(spec.node) : makeUnique(spec.node);
}

bool canOverwrite(const Node& node, size_t /*operand*/, size_t /*result*/) { return node.op == Op::CheckIndex; }

}  // namespace

const KernelFamily kIndexKernels = {accepts, make, everySlot<Form::RowMajor>, canOverwrite};

}  // namespace onnxfit::cpu
