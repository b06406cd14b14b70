#include "backends/cuda/kernel_text.h"
#include "backends/cuda/lowering.h"
#include "base/error.h"

namespace onnxfit::cuda {
namespace {

/// The updates of one row are added up in pieces of this many, so that a popular row does not fall to one thread.
constexpr int64_t kPiece = 32;

Strided flat(const Strided& tensor) { return tensor.reshaped({tensor.size()}); }
Strided asLine(const Strided& tensor) { return tensor.reshaped({1, tensor.size(), 1}); }

/// Sorts the indices, and starts kernels in which `rowAt(n)` is the n-th smallest, and `order(n)` its position.
class SortedIndices {
 public:
  SortedIndices(Routine& routine, const Strided& indices, int64_t rows)
      : routine_(routine), indices_(flat(indices)), order_(routine.temporary(DType::I64, indices_.shape)), rows_(rows) {
    argSort(routine, asLine(order_), asLine(indices_), /*descending=*/false);
  }

  KernelText kernel() const {
    KernelText text(routine_);
    text.read("indices", indices_).read("order", order_).constant("kCount", order_.size()).constant("kRows", rows_);
    return text.code(R"(
      const auto rowAt = [=](Index n) { return indices(order(n)); };
      const auto isInside = [=](Index n) { return rowAt(n) >= 0 && rowAt(n) < kRows; };
      const auto startsRow = [=](Index n) { return isInside(n) && (n == 0 || rowAt(n - 1) != rowAt(n)); };)");
  }

 private:
  Routine& routine_;
  Strided indices_;
  Strided order_;
  int64_t rows_;
};

void lowerGather(const Site& site) {
  const Strided table = site.in[0].around(site.node.attributes.integer("axis"));
  const Strided result = site.out[0].reshaped(replaced(table.shape, 1, site.in[1].size()));
  KernelText(site.routine)
      .computeIn(table.dtype)
      .read("table", table)
      .read("indices", flat(site.in[1]))
      .write("result", result)
      .constant("kRows", table.shape[1])
      .forEach({"outer", "n", "inner"}, result.shape, R"(
        const i64 row = indices(n);
        result(outer, n, inner) = row >= 0 && row < kRows ? T(table(outer, row, inner)) : T(0);)");
}

// Sorted by row, each row's updates lie together, and the thread at the first of them combines them in their order.
// So there are no atomics, and every run gives the same bits.
void lowerScatter(const Site& site) {
  if (!site.overwritesFirstOperand) copy(site.routine, site.out[0], site.in[0]);
  if (site.in[2].size() == 0) return;
  const Strided table = site.out[0].around(site.node.attributes.integer("axis"));
  const int64_t count = site.in[1].size();
  const Strided updates = site.in[2].reshaped(replaced(table.shape, 1, count));
  const Strided pieces =
      site.routine.temporary(computedDType(table.dtype), replaced(table.shape, 1, ceilDiv(count, kPiece)));
  const SortedIndices sorted(site.routine, site.in[1], table.shape[1]);
  const std::string combine = site.node.op == Op::Scatter ? site.node.attributes.text("combine") : "add";
  const auto start = [&] {
    KernelText text = sorted.kernel();
    text.computeIn(table.dtype).read("updates", updates).write("pieces", pieces).constant("kPiece", kPiece);
    return text.code(fmt::format("const auto combine = COMBINE(do_{});", combine)).code(R"(
      const auto restOfPiece = [=](Index outer, Index first, Index inner) {
        T total = updates(outer, order(first), inner);
        for (Index n = first + 1; n % kPiece != 0 && n < kCount && rowAt(n) == rowAt(first); ++n) {
          total = combine(total, T(updates(outer, order(n), inner)));
        }
        return total;
      };)");
  };
  if (count > kPiece) {
    start().forEach({"outer", "piece", "inner"}, pieces.shape, R"(
      const Index n = piece * kPiece;
      if (isInside(n) && !startsRow(n)) pieces(outer, piece, inner) = restOfPiece(outer, n, inner);)");
  }
  start().write("table", table).forEach({"outer", "n", "inner"}, updates.shape, R"(
    if (!startsRow(n)) return;
    T total = combine(T(table(outer, rowAt(n), inner)), restOfPiece(outer, n, inner));
    for (Index piece = n / kPiece + 1; piece * kPiece < kCount && rowAt(piece * kPiece) == rowAt(n); ++piece) {
      total = combine(total, pieces(outer, piece, inner));
    }
    table(outer, rowAt(n), inner) = total;)");
}

void lowerUnique(const Site& site) {
  const Strided& distinct = site.out[0];
  fill(site.routine, distinct, "-1");
  const SortedIndices sorted(site.routine, site.in[0], site.node.attributes.integer("size"));
  const Strided counts = site.routine.temporary(DType::I64, {site.in[0].size()});
  sorted.kernel().write("counts", counts).forEach({"n"}, counts.shape, "counts(n) = startsRow(n);");
  cumSum(site.routine, asLine(counts), asLine(counts));
  sorted.kernel()
      .read("counts", counts)
      .write("distinct", distinct)
      .write("places", flat(site.out[1]))
      .constant("kCapacity", distinct.size())
      .forEach({"n"}, counts.shape, R"(
        places(order(n)) = isInside(n) ? counts(n) - 1 : -1;
        if (startsRow(n) && counts(n) <= kCapacity) distinct(counts(n) - 1) = rowAt(n);)");
}

/// Reports the first index that breaks the rule, as the oracle does.
void lowerCheck(const Site& site) {
  const Attributes& rule = site.node.attributes;
  const auto literal = [&](const char* name) {
    return fmt::format("i64({}ULL)", static_cast<uint64_t>(rule.integer(name)));
  };
  const std::string accepts = fmt::format("(x0 >= {} && x0 < {}) || {}", literal("low"), literal("high"),
                                          rule.has("except") ? "x0 == " + literal("except") : "false");
  const Strided checked = flat(site.out[0]);
  const Strided first = site.routine.temporary(DType::I64, {1});
  addLoop(site.routine, {.shape = checked.shape,
                         .reads = {flat(site.in[0]), Strided::positions(checked.shape, {1})},
                         .writes = {{checked, "x0"}},
                         .totals = {{first, accepts + " ? i64(~0ULL >> 1) : x1"}},
                         .axes = {0},
                         .combine = Op::Min});
  site.context.checks.emplace_back(site.node);
  KernelText(site.routine)
      .pointer("first", first, /*writes=*/false)
      .pointer("checked", checked, /*writes=*/false)
      .argument("count", checked.size())
      .argument("check", std::ssize(site.context.checks))
      .code("if (*first < count) fault[1] = checked[*first], fault[0] = check;")
      .launch(/*blocks=*/1, /*threads=*/1);
}

}  // namespace

void lowerIndexing(const Site& site) {
  switch (site.node.op) {
    case Op::Gather: return lowerGather(site);
    case Op::Unique: return lowerUnique(site);
    case Op::CheckIndex: return lowerCheck(site);
    default: return lowerScatter(site);
  }
}

}  // namespace onnxfit::cuda
