// Reductions other than sums, sorting and running sums.
#include <bit>

#include "backends/cuda/kernel_text.h"
#include "backends/cuda/lowering.h"

namespace onnxfit::cuda {
namespace {

/// The most elements of a line that one thread goes through.
constexpr int64_t kRun = 64;

void reduce(Routine& routine, const Strided& result, const Strided& x, const Ints& axes, Op combine) {
  addLoop(routine, {.shape = x.shape, .reads = {x}, .totals = {{result, "x0"}}, .axes = axes, .combine = combine});
}

void argMax(Routine& routine, const Strided& result, const Strided& x, int64_t axis) {
  const Strided largest = routine.temporary(x.dtype, result.shape);
  reduce(routine, largest, x, {axis}, Op::Max);
  addLoop(routine, {.shape = x.shape,
                    .reads = {x, largest, Strided::positions(x.shape, replaced(Ints(x.rank()), axis, 1))},
                    .totals = {{result, "isGreater(x1, x0) ? i64(~0ULL >> 1) : x2"}},
                    .axes = {axis},
                    .combine = Op::Min});
}

}  // namespace

// A merge sort in which each element finds its own place: within a short run by counting those that go before it, and
// then in each merged run by a binary search of the other half.
void argSort(Routine& routine, const Strided& order, const Strided& keys, bool descending) {
  const int64_t length = keys.shape[1];
  if (keys.size() == 0) return;
  const auto start = [&](const Strided& to) {
    KernelText text(routine);
    text.computeIn(keys.dtype).read("keys", keys).write("to", to).constant("kLength", length).constant("kRun", kRun);
    return text.constant("kDescending", descending ? 1 : 0).code(R"(
      const auto precedes = [=](Index line, Index a, Index b, Index lane) {
        const T x = keys(line, kDescending ? a : b, lane), y = keys(line, kDescending ? b : a, lane);
        return isGreater(x, y) || (a < b && !isGreater(y, x));
      };)");
  };
  const auto merges = static_cast<int>(std::bit_width<uint64_t>((length - 1) / kRun));
  const Strided spare = merges > 0 ? routine.temporary(DType::I64, order.shape) : order;
  const auto after = [&](int merge) { return (merges - merge) % 2 == 0 ? order : spare; };

  start(after(0)).forEach({"line", "i", "lane"}, keys.shape, R"(
    const Index first = i / kRun * kRun;
    Index place = first;
    for (Index j = first; j < first + kRun && j < kLength; ++j) place += precedes(line, j, i, lane);
    to(line, place, lane) = i;)");
  for (int merge = 1; merge <= merges; ++merge) {
    KernelText text = start(after(merge));
    text.read("from", after(merge - 1)).argument("half", kRun << (merge - 1));
    text.forEach({"line", "i", "lane"}, keys.shape, R"(
      const Index own = i & -half, other = own ^ half, element = from(line, i, lane);
      Index low = other, high = other + half < kLength ? other + half : kLength;
      while (low < high) {
        const Index middle = (low + high) / 2;
        if (precedes(line, from(line, middle, lane), element, lane)) low = middle + 1; else high = middle;
      }
      to(line, (own & other) + (i - own) + (low - other), lane) = element;)");
  }
}

// Each thread takes a run, and starts from the running sum of the earlier runs' totals.
void cumSum(Routine& routine, const Strided& sums, const Strided& terms) {
  const DType wide = isFloat(terms.dtype) ? DType::F64 : DType::I64;
  const Shape runs = replaced(terms.shape, 1, ceilDiv(terms.shape[1], kRun));
  const auto start = [&] {
    KernelText text(routine);
    return text.computeIn(wide).read("terms", terms).constant("kLength", terms.shape[1]).constant("kRun", kRun);
  };
  KernelText text = start().write("sums", sums);
  if (runs[1] > 1) {
    const Strided totals = routine.temporary(wide, runs);
    start().write("totals", totals).forEach({"line", "run", "lane"}, runs, R"(
      T sum = 0;
      for (Index i = run * kRun; i < (run + 1) * kRun && i < kLength; ++i) sum = do_add<T>(sum, terms(line, i, lane));
      totals(line, run, lane) = sum;)");
    cumSum(routine, totals, totals);
    text.read("earlier", totals);
  } else {
    text.code("const auto earlier = [](Index, Index, Index) { return T(0); };");
  }
  text.forEach({"line", "run", "lane"}, runs, R"(
    T sum = run == 0 ? 0 : earlier(line, run - 1, lane);
    for (Index i = run * kRun; i < (run + 1) * kRun && i < kLength; ++i) {
      sums(line, i, lane) = sum = do_add<T>(sum, terms(line, i, lane));
    })");
}

void lowerAlongAxes(const Site& site) {
  const Attributes& attributes = site.node.attributes;
  const Strided& x = site.in[0];
  const Strided& result = site.out[0];
  if (attributes.has("axes")) {
    const Op combine = site.node.op == Op::ReduceMax ? Op::Max : site.node.op == Op::ReduceMin ? Op::Min : Op::Mul;
    return reduce(site.routine, result, x, attributes.ints("axes"), combine);
  }
  const int64_t axis = attributes.integer("axis");
  if (site.node.op == Op::ArgMax) return argMax(site.routine, result, x, axis);
  if (site.node.op == Op::CumSum) return cumSum(site.routine, result.around(axis), x.around(axis));
  argSort(site.routine, result.around(axis), x.around(axis), attributes.integer("descending") != 0);
}

}  // namespace onnxfit::cuda
