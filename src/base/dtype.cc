#include "base/dtype.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace onnxfit {
namespace {

struct Description {
  std::string_view name;
  std::string_view shortName;
};

// In the order of the enumeration.
constexpr std::array<Description, 13> kDescriptions = {{
    {"bool", "bool"},
    {"int8", "i8"},
    {"int16", "i16"},
    {"int32", "i32"},
    {"int64", "i64"},
    {"uint8", "u8"},
    {"uint16", "u16"},
    {"uint32", "u32"},
    {"uint64", "u64"},
    {"float16", "f16"},
    {"bfloat16", "bf16"},
    {"float32", "f32"},
    {"float64", "f64"},
}};

/// A 16-bit IEEE-style format: a sign, then the exponent, then `kFraction` bits.
template <int kFraction>
struct ShortFloat {
  static constexpr int kOne = 1 << kFraction;
  static constexpr int kInfinity = 0x8000 - kOne;
  static constexpr int kLeastExponent = 2 - (1 << (14 - kFraction));

  static uint16_t encode(double value) {
    if (std::isnan(value)) return kInfinity | kOne / 2;
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isinf(value)) return static_cast<uint16_t>(sign | kInfinity);
    const int exponent = value == 0 ? kLeastExponent : std::max(std::ilogb(value), kLeastExponent);
    // The leading one, and a carry from rounding, each add into the exponent field.
    const auto significand = static_cast<int>(std::nearbyint(std::ldexp(std::abs(value), kFraction - exponent)));
    return static_cast<uint16_t>(sign | std::min((exponent - kLeastExponent) * kOne + significand, kInfinity));
  }

  static double decode(uint16_t bits) {
    const int magnitude = bits & 0x7fff;
    if (magnitude > kInfinity) return std::numeric_limits<double>::quiet_NaN();
    const int steps = std::max(magnitude / kOne - 1, 0);
    const double value = magnitude == kInfinity
                             ? std::numeric_limits<double>::infinity()
                             : std::ldexp(magnitude - steps * kOne, kLeastExponent + steps - kFraction);
    return (bits & 0x8000) != 0 ? -value : value;
  }
};

std::optional<DType> findDType(std::string_view Description::*field, std::string_view name) {
  const auto* found = std::ranges::find(kDescriptions, name, field);
  return found == kDescriptions.end() ? std::nullopt : std::optional(static_cast<DType>(found - kDescriptions.begin()));
}

}  // namespace

std::string_view nameOf(DType dtype) { return kDescriptions[static_cast<size_t>(dtype)].name; }
std::string_view shortNameOf(DType dtype) { return kDescriptions[static_cast<size_t>(dtype)].shortName; }

std::optional<DType> dtypeWithName(std::string_view name) { return findDType(&Description::name, name); }
std::optional<DType> dtypeWithShortName(std::string_view name) { return findDType(&Description::shortName, name); }

uint16_t toFloat16(double value) { return ShortFloat<10>::encode(value); }
uint16_t toBFloat16(double value) { return ShortFloat<7>::encode(value); }
double fromFloat16(uint16_t bits) { return ShortFloat<10>::decode(bits); }
double fromBFloat16(uint16_t bits) { return ShortFloat<7>::decode(bits); }

}  // namespace onnxfit
