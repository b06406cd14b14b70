// The definition of --precision's rounding.
#include "ir/factors.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "reference/families.h"

namespace onnxfit::reference {
namespace {

/// NaN for a line that is not finite.
double multiplierFor(double largest, double squares, int64_t depth) {
  using namespace int16;
  if (!std::isfinite(largest) || std::isnan(squares)) return std::numeric_limits<double>::quiet_NaN();
  largest = std::max<double>(largest, kLeastScaled);
  const bool isOrdinary = largest >= kLeastSquared && largest <= kMostSquared;
  const double bound = isOrdinary ? kLargestNorm / std::sqrt(squares) : kLargestNorm / std::sqrt(depth) / largest;
  const auto multiplier = static_cast<float>(std::min(bound, kLargestElement / largest));
  return std::bit_cast<float>(std::bit_cast<uint32_t>(multiplier) & kMultiplierBits);
}

void roundLine(double* line, int64_t step, int64_t depth) {
  double largest = 0;
  double squares = 0;
  for (int64_t k = 0; k < depth; ++k) {
    largest = std::max(largest, std::abs(line[k * step]));
    squares += line[k * step] * line[k * step];
  }
  const double multiplier = multiplierFor(largest, squares, depth);
  for (int64_t k = 0; k < depth; ++k) line[k * step] = std::nearbyint(line[k * step] * multiplier) / multiplier;
}

}  // namespace

std::vector<double> roundedFactor(const Tensor& factor, int64_t depthAxis, Factors form) {
  if (form == Factors::BFloat16) return factor.converted(DType::BF16).reals();
  std::vector<double> values = factor.reals();
  if (form == Factors::Float32 || values.empty()) return values;
  const int64_t depth = factor.shape()[depthAxis];
  const int64_t inner = elementCount(factor.shape(), depthAxis + 1, factor.rank());
  const int64_t block = blockDepthOf(depth);
  for (int64_t line = 0; line < factor.size() / depth; ++line) {
    for (int64_t k = 0; k < depth; k += block)
      roundLine(&values[(line / inner * depth + k) * inner + line % inner], inner, std::min(block, depth - k));
  }
  return values;
}

}  // namespace onnxfit::reference
