#include <numeric>

#include "backends/cuda/lowering.h"

namespace onnxfit::cuda {
namespace {

/// The transpose of the tensor's matrices, which is what a column-major library sees of row-major ones, if it can
/// address them at all.
std::optional<Product::Matrix> asMatrix(const Strided& x) {
  const int64_t rows = x.shape[x.rank() - 2];
  const int64_t columns = x.shape.back();
  const int64_t batch = x.size() / (rows * columns);
  const View view = reshapedView({.strides = x.strides}, x.shape, {batch, rows, columns});
  if (view.blockedShape) return std::nullopt;
  const int64_t batchStride = batch == 1 ? 0 : view.strides[0];
  const auto lying = [&](bool isTransposed, int64_t lines, int64_t lineStride, int64_t length, int64_t step) {
    const int64_t leading = lines == 1 ? length : lineStride;
    const bool fits = (length == 1 || step == 1) && leading >= length && batchStride >= 0;
    return fits ? std::optional(Product::Matrix{isTransposed, leading, batchStride, x.alignment()}) : std::nullopt;
  };
  const auto plain = lying(false, rows, view.strides[1], columns, view.strides[2]);
  return plain ? plain : lying(true, columns, view.strides[2], rows, view.strides[1]);
}

/// Tensor cores take a large 16-bit product only if every line of its matrices starts on 16 bytes.
bool wantsAlignedLines(const Site& site) {
  const Shape& result = site.out[0].shape;
  return byteSize(site.dtype()) == 2 &&
         std::min({result[result.size() - 2], result.back(), site.in[0].shape.back()}) >= 64;
}

/// The tensor itself if cuBLASLt takes it well, or else a temporary.
Strided suitable(Routine& routine, const Strided& x, DType dtype, bool mayBeTransposed, bool isAligned) {
  const std::optional<Product::Matrix> matrix = asMatrix(x);
  const bool isTransposed = matrix && matrix->isTransposed;
  const bool fits = matrix && x.dtype == dtype && (mayBeTransposed || (!isTransposed && x.alignment() >= 16));
  if (fits && (!isAligned ||
               std::gcd(std::gcd(matrix->leadingStride, matrix->batchStride) * byteSize(dtype), x.alignment()) >= 16))
    return x;
  Ints order = range(0, x.rank());
  if (isTransposed && mayBeTransposed) std::swap(order[x.rank() - 2], order.back());
  const int64_t line = roundUp(x.shape[order.back()], isAligned ? 8 : 1);
  return routine.temporary(dtype, replaced(x.shape, order.back(), line), order).corner(x.shape);
}

bool multiplyWithCublas(const Site& site) {
  const Strided& c = site.out[0];
  const int64_t depth = site.in[0].shape.back();
  if (!isFloat(site.dtype()) || depth == 0) return false;
  Routine routine = site.routine;
  const bool isAligned = wantsAlignedLines(site);
  std::vector<Strided> factors;
  for (const Strided& given : {site.in[0], site.in[1]}) {
    factors.push_back(suitable(routine, given, site.dtype(), /*mayBeTransposed=*/true, isAligned));
    if (!coincide(factors.back(), given)) copy(routine, factors.back(), given);
  }
  // Only a product of bfloat16 factors has a choice of result.
  const DType dtype = site.dtype() == DType::BF16 ? c.dtype : site.dtype();
  const Strided result = suitable(routine, c, dtype, /*mayBeTransposed=*/false, isAligned);
  const bool accumulates = site.in.size() == 3;
  if (accumulates && !coincide(result, site.in[2])) copy(routine, result, site.in[2]);
  const int64_t rows = c.shape[c.rank() - 2];
  const int64_t columns = c.shape.back();
  const int64_t batch = c.size() / (rows * columns);
  if (batch > INT32_MAX) return false;

  // The transpose of a b is the product of their transposes in the other order.
  LibraryCall* call =
      site.context.plans.plan(Product{site.dtype(), dtype, batch, columns, rows, depth, *asMatrix(factors[1]),
                                      *asMatrix(factors[0]), *asMatrix(result), accumulates});
  if (call == nullptr) return false;
  routine.call(*call, {factors[1], factors[0], result});
  if (!coincide(result, c)) copy(routine, c, result);
  site.routine = std::move(routine);
  return true;
}

Strided withUnitAxis(Strided x, int64_t axis) {
  x.shape.insert(x.shape.begin() + axis, 1);
  x.strides.insert(x.strides.begin() + axis, 0);
  return x;
}

}  // namespace

// A product that cuBLASLt cannot do, such as one of integers, becomes a sum over [batch..., M, K, N].
void lowerMatMul(const Site& site) {
  if (multiplyWithCublas(site)) return;
  if (site.in[0].size() > 0) site.context.noteSlowPath(site.node, "cuBLASLt has no algorithm for such a product.");
  const Strided& c = site.out[0];
  const bool accumulates = site.in.size() == 3;
  const Strided product = accumulates ? site.routine.temporary(c.dtype, c.shape) : c;
  const int64_t rank = c.rank();
  const Strided a = withUnitAxis(site.in[0], rank);
  addLoop(site.routine, {.shape = replaced(a.shape, rank, c.shape.back()),
                         .reads = {a, withUnitAxis(site.in[1], rank - 2)},
                         .totals = {{withUnitAxis(product, rank - 1), "do_mul(x0, x1)"}},
                         .axes = {rank - 1}});
  if (accumulates)
    addLoop(site.routine, {.shape = c.shape, .reads = {product, site.in[2]}, .writes = {{c, "x0 + x1"}}});
}

}  // namespace onnxfit::cuda
