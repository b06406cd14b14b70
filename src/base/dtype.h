#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace onnxfit {

enum class DType : uint8_t { Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64 };

constexpr bool isFloat(DType dtype) { return dtype >= DType::F16; }
constexpr bool isSignedInteger(DType dtype) { return dtype >= DType::I8 && dtype <= DType::I64; }
constexpr bool isUnsignedInteger(DType dtype) { return dtype >= DType::U8 && dtype <= DType::U64; }
constexpr bool isInteger(DType dtype) { return isSignedInteger(dtype) || isUnsignedInteger(dtype); }

constexpr int64_t byteSize(DType dtype) {
  constexpr std::array<int8_t, 13> kBytes = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8};
  return kBytes[static_cast<size_t>(dtype)];
}

/// The name that users know from NumPy: "float32".
std::string_view nameOf(DType dtype);
std::optional<DType> dtypeWithName(std::string_view name);

/// The name in the IR's text form: "f32".
std::string_view shortNameOf(DType dtype);
std::optional<DType> dtypeWithShortName(std::string_view name);

/// Conversions of the 16-bit floats, rounding to nearest even.
uint16_t toFloat16(double value);
uint16_t toBFloat16(double value);
double fromFloat16(uint16_t bits);
double fromBFloat16(uint16_t bits);

}  // namespace onnxfit
