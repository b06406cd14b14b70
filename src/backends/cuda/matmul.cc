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

bool multiplyWithCublas(const Site& site) {
  const Strided& c = site.out[0];
  const int64_t depth = site.in[0].shape.back();
  if (!isFloat(site.dtype()) || depth == 0) return false;
  Routine routine = site.routine;
  std::vector<Strided> factors;
  for (const Strided& given : site.in) {
    const bool fits = given.dtype == site.dtype() && asMatrix(given);
    factors.push_back(fits ? given : routine.temporary(site.dtype(), given.shape));
    if (!fits) copy(routine, factors.back(), given);
  }
  // Only a product of bfloat16 factors has a choice of result.
  const DType dtype = site.dtype() == DType::BF16 ? c.dtype : site.dtype();
  const Strided result = conforming(routine, c, dtype, range(0, c.rank()));
  const int64_t rows = c.shape[c.rank() - 2];
  const int64_t columns = c.shape.back();
  const int64_t batch = c.size() / (rows * columns);
  if (batch > INT32_MAX) return false;

  // The transpose of a b is the product of their transposes in the other order.
  LibraryCall* call = site.context.plans.plan(Product{site.dtype(), dtype, batch, columns, rows, depth,
                                                      *asMatrix(factors[1]), *asMatrix(factors[0]), *asMatrix(result)});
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
  const int64_t rank = site.out[0].rank();
  const Strided a = withUnitAxis(site.in[0], rank);
  addLoop(site.routine, {.shape = replaced(a.shape, rank, site.out[0].shape.back()),
                         .reads = {a, withUnitAxis(site.in[1], rank - 2)},
                         .totals = {{withUnitAxis(site.out[0], rank - 1), "do_mul(x0, x1)"}},
                         .axes = {rank - 1}});
}

}  // namespace onnxfit::cuda
