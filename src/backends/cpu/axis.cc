// Reductions, scans and sorts along one run of neighbouring axes. Float sums, which fuse, are in elementwise.cc.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/kernels.h"
#include "backends/cpu/threads.h"

namespace onnxfit::cpu {
namespace {

/// The operand as [outer, length, inner].
struct Lines {
  explicit Lines(const Node& node) {
    const Value x = node.operands[0];
    const Ints axes =
        node.attributes.has("axes") ? node.attributes.ints("axes") : Ints{node.attributes.integer("axis")};
    const auto [first, last] = std::ranges::minmax(axes);
    outer = elementCount(x.shape(), 0, first);
    length = elementCount(x.shape(), first, last + 1);
    inner = elementCount(x.shape(), last + 1, x.rank());
    isOneRun = length == elementCount(permuted(x.shape(), axes));
  }

  int64_t outer;
  int64_t length;
  int64_t inner;
  bool isOneRun;
};

template <class T>
bool beats(T candidate, T best) {
  return !(candidate <= best) && !std::isnan(best);
}

template <Op kOp, class T>
T combine(T a, T b) {
  // Integers wrap instead of overflowing.
  using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  if constexpr (kOp == Op::ReduceMax) return beats(b, a) ? b : a;
  if constexpr (kOp == Op::ReduceMin) return b < a || std::isnan(b) ? b : a;
  return static_cast<T>(kOp == Op::ReduceProd ? Wide(a) * Wide(b) : Wide(a) + Wide(b));
}

template <Op kOp, class T>
void processBlock(const T* x, std::byte* result, int64_t block, const Lines& lines) {
  const int64_t inner = lines.inner;
  if constexpr (kOp == Op::ArgMax) {
    int64_t* best = reinterpret_cast<int64_t*>(result) + block * inner;
    std::fill_n(best, inner, 0);
    for (int64_t n = 1; n < lines.length; ++n) {
      for (int64_t i = 0; i < inner; ++i) best[i] = beats(x[n * inner + i], x[best[i] * inner + i]) ? n : best[i];
    }
  } else {
    const int64_t step = kOp == Op::CumSum ? inner : 0;
    T* y = reinterpret_cast<T*>(result) + block * inner * (kOp == Op::CumSum ? lines.length : 1);
    std::copy_n(x, inner, y);
    for (int64_t n = 1; n < lines.length; ++n, y += step) {
      for (int64_t i = 0; i < inner; ++i) y[step + i] = combine<kOp>(y[i], x[n * inner + i]);
    }
  }
}

template <class T>
std::unique_ptr<Kernel> makeArgSort(const Node& node, int threads) {
  const Lines lines(node);
  const bool descending = node.attributes.integer("descending") != 0;
  const Partition partition(lines.outer * lines.inner, 16 * lines.length, threads);
  const auto run = [=](const KernelArguments& arguments) {
    parallelTasks(partition.tasks(), [&](int64_t task, int thread) {
      int64_t* order = reinterpret_cast<int64_t*>(arguments.scratch) + thread * lines.length;
      for (int64_t line = partition.begin(task); line < partition.end(task); ++line) {
        const int64_t first = line / lines.inner * lines.length * lines.inner + line % lines.inner;
        const T* x = arguments.get<T>(0) + first;
        std::iota(order, order + lines.length, 0);
        // Positions break ties, because std::stable_sort would allocate.
        std::sort(order, order + lines.length, [&](int64_t a, int64_t b) {
          const T left = x[(descending ? a : b) * lines.inner];
          const T right = x[(descending ? b : a) * lines.inner];
          return beats(left, right) || (!beats(right, left) && a < b);
        });
        for (int64_t n = 0; n < lines.length; ++n) arguments.get<int64_t>(1)[first + n * lines.inner] = order[n];
      }
    });
  };
  return kernelFrom(run, threads * lines.length * byteSize(DType::I64));
}

template <class T>
std::unique_ptr<Kernel> makeFor(const Node& node, int threads) {
  if (node.op == Op::ArgSort) return makeArgSort<T>(node, threads);
  auto* process = processBlock<Op::ReduceSum, T>;
  if (node.op == Op::ReduceMax) process = processBlock<Op::ReduceMax, T>;
  if (node.op == Op::ReduceMin) process = processBlock<Op::ReduceMin, T>;
  if (node.op == Op::ReduceProd) process = processBlock<Op::ReduceProd, T>;
  if (node.op == Op::ArgMax) process = processBlock<Op::ArgMax, T>;
  if (node.op == Op::CumSum) process = processBlock<Op::CumSum, T>;
  const Lines lines(node);
  const Partition partition(lines.outer, lines.length * lines.inner, threads);
  return kernelFrom([=](const KernelArguments& arguments) {
    partition.forEach([&](int64_t block) {
      process(arguments.get<T>(0) + block * lines.length * lines.inner, arguments.tensors[1], block, lines);
    });
  });
}

bool accepts(const Node& node) {
  if (node.op < Op::ReduceSum || node.op > Op::CumSum) return false;
  const DType dtype = node.operands[0].dtype();
  return (dtype == DType::F32 || dtype == DType::I64 || dtype == DType::I32) && Lines(node).isOneRun;
}

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) {
  switch (spec.node.operands[0].dtype()) {
    case DType::I64: return makeFor<int64_t>(spec.node, threads);
    case DType::I32: return makeFor<int32_t>(spec.node, threads);
    default: return makeFor<float>(spec.node, threads);
  }
}

}  // namespace

const KernelFamily kAxisKernels = {accepts, make, everySlot<Form::RowMajor>};

}  // namespace onnxfit::cpu
