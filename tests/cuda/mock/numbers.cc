#include <algorithm>
#include <bit>
#include <cmath>

#include "intrinsics.h"
#include "mock.h"

namespace {

/// To the nearest number with so many digits and no lower exponent, or to infinity beyond the largest.
double roundTo(double value, int digits, int lowestExponent, double largest) {
  if (!std::isfinite(value) || value == 0) return value;
  const double unit = std::ldexp(1, std::max(std::ilogb(value), lowestExponent) - digits + 1);
  const double nearest = std::nearbyint(value / unit) * unit;
  return std::abs(nearest) > largest ? value * INFINITY : nearest;
}

}  // namespace

unsigned short toHalf(float x) {
  const double size = std::abs(mock::rounded(CUDA_R_16F, x));
  const int sign = std::signbit(x) ? 0x8000 : 0;
  if (!std::isfinite(size)) return std::isnan(size) ? 0x7fff : sign | 0x7c00;
  const int exponent = size == 0 ? -14 : std::max(std::ilogb(size), -14);
  return sign | (((exponent + 14) << 10) + static_cast<int>(std::ldexp(size, 10 - exponent)));
}

float fromHalf(unsigned short bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  const float finite = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
  const float size = exponent < 31 ? finite : fraction == 0 ? INFINITY : NAN;
  return (bits & 0x8000) != 0 ? -size : size;
}

namespace mock {

int64_t widthOf(cudaDataType type) { return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2; }

double rounded(cudaDataType type, double value) {
  if (type == CUDA_R_16F) return roundTo(value, 11, -14, 65504);
  if (type == CUDA_R_16BF) return roundTo(value, 8, -126, 0x1.fep127);
  return type == CUDA_R_32F ? static_cast<float>(value) : value;
}

double load(const void* elements, cudaDataType type, int64_t index) {
  const void* address = static_cast<const char*>(elements) + index * widthOf(type);
  require(isOnDevice(address, widthOf(type)), "a library reads device memory");
  if (type == CUDA_R_64F) return *static_cast<const double*>(address);
  if (type == CUDA_R_32F) return *static_cast<const float*>(address);
  const uint16_t bits = *static_cast<const uint16_t*>(address);
  return type == CUDA_R_16F ? fromHalf(bits) : std::bit_cast<float>(uint32_t{bits} << 16);
}

void store(void* elements, cudaDataType type, int64_t index, double value) {
  void* address = static_cast<char*>(elements) + index * widthOf(type);
  require(isOnDevice(address, widthOf(type)), "a library writes device memory");
  const auto narrow = static_cast<float>(rounded(type, value));
  if (type == CUDA_R_64F) {
    *static_cast<double*>(address) = value;
  } else if (type == CUDA_R_32F) {
    *static_cast<float*>(address) = narrow;
  } else {
    *static_cast<uint16_t*>(address) = type == CUDA_R_16F ? toHalf(narrow) : std::bit_cast<uint32_t>(narrow) >> 16;
  }
}

}  // namespace mock
