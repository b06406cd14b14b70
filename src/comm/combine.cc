#include "comm/combine.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <type_traits>

namespace onnxfit {
namespace {

using Terms = std::span<std::byte* const>;

/// How elements of one dtype lie in memory, perhaps unaligned, and the wider number that they are combined in.
template <class Stored, class Number = std::conditional_t<std::is_signed_v<Stored>, int64_t, uint64_t>>
struct Format {
  static Number load(const std::byte* data, int64_t index) {
    Stored value;
    std::memcpy(&value, data + index * int64_t{sizeof(Stored)}, sizeof(Stored));
    return value;
  }
  static void store(std::byte* data, int64_t index, Number number) {
    const auto value = static_cast<Stored>(number);
    std::memcpy(data + index * int64_t{sizeof(Stored)}, &value, sizeof(Stored));
  }
};

struct BoolFormat {
  static uint64_t load(const std::byte* data, int64_t index) { return data[index] != std::byte{0} ? 1 : 0; }
  static void store(std::byte* data, int64_t index, uint64_t number) { data[index] = std::byte{number != 0}; }
};

template <double (*kDecode)(uint16_t), uint16_t (*kEncode)(double)>
struct ShortFloatFormat {
  using Bits = Format<uint16_t, uint16_t>;
  static double load(const std::byte* data, int64_t index) { return kDecode(Bits::load(data, index)); }
  static void store(std::byte* data, int64_t index, double number) { Bits::store(data, index, kEncode(number)); }
};

template <class Number>
Number step(Reduction reduction, Number sofar, Number term) {
  // Integers wrap around, which only unsigned ones may do.
  using Ring = std::conditional_t<std::is_integral_v<Number>, uint64_t, Number>;
  const auto a = static_cast<Ring>(sofar);
  const auto b = static_cast<Ring>(term);
  switch (reduction) {
    case Reduction::Multiply: return static_cast<Number>(a * b);
    case Reduction::SumOfSquares: return static_cast<Number>(a + b * b);
    case Reduction::Min: return term < sofar || std::isnan(term) ? term : sofar;
    case Reduction::Max: return term > sofar || std::isnan(term) ? term : sofar;
    case Reduction::And: return sofar != 0 && term != 0 ? 1 : 0;
    case Reduction::Or: return sofar != 0 || term != 0 ? 1 : 0;
    default: return static_cast<Number>(a + b);
  }
}

/// The reduction of one term alone.
template <class Number>
Number seed(Reduction reduction, Number term) {
  if (reduction == Reduction::And || reduction == Reduction::Or) return term != 0 ? 1 : 0;
  return reduction == Reduction::SumOfSquares ? step<Number>(reduction, 0, term) : term;
}

template <class Elements>
void combineAs(Reduction reduction, Terms terms, std::byte* result, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    auto number = seed(reduction, Elements::load(terms[0], i));
    for (const std::byte* term : terms.subspan(1)) number = step(reduction, number, Elements::load(term, i));
    if (reduction == Reduction::Mean) number /= static_cast<decltype(number)>(terms.size());
    Elements::store(result, i, number);
  }
}

/// The fast path for gradients. It is bound by memory, so the baseline instruction set's vectors are wide enough.
void addFloats(Terms terms, std::byte* result, int64_t count, float divisor) {
  using Unaligned [[gnu::aligned(1), gnu::may_alias]] = float;
  constexpr int64_t kTile = 2048;
  std::array<float, kTile> partial;  // Keeps `result` unwritten while it may still be read as a term.
  for (int64_t first = 0; first < count; first += kTile) {
    const int64_t length = std::min(kTile, count - first);
    const auto tileOf = [&](std::byte* data) -> Unaligned* { return reinterpret_cast<Unaligned*>(data) + first; };
    Unaligned* sum = tileOf(terms[0]);
    for (size_t member = 1; member < terms.size(); ++member) {
      const Unaligned* before = sum;
      const Unaligned* term = tileOf(terms[member]);
      Unaligned* after = member + 1 < terms.size() ? partial.data() : tileOf(result);
#pragma omp simd
      for (int64_t i = 0; i < length; ++i) after[i] = before[i] + term[i];
      sum = after;
    }
    if (divisor == 1) continue;
#pragma omp simd
    for (int64_t i = 0; i < length; ++i) sum[i] /= divisor;
  }
}

}  // namespace

void combine(Reduction reduction, DType dtype, Terms terms, std::byte* result, int64_t count) {
  using enum Reduction;
  if (count == 0) return;
  if (terms.size() == 1 && reduction != And && reduction != Or && reduction != SumOfSquares) {
    if (result != terms[0]) std::memmove(result, terms[0], count * byteSize(dtype));
    return;
  }
  if (dtype == DType::F32 && (reduction == Add || reduction == Mean)) {
    return addFloats(terms, result, count, reduction == Mean ? static_cast<float>(terms.size()) : 1);
  }
  switch (dtype) {
    case DType::Bool: return combineAs<BoolFormat>(reduction, terms, result, count);
    case DType::I8: return combineAs<Format<int8_t>>(reduction, terms, result, count);
    case DType::I16: return combineAs<Format<int16_t>>(reduction, terms, result, count);
    case DType::I32: return combineAs<Format<int32_t>>(reduction, terms, result, count);
    case DType::I64: return combineAs<Format<int64_t>>(reduction, terms, result, count);
    case DType::U8: return combineAs<Format<uint8_t>>(reduction, terms, result, count);
    case DType::U16: return combineAs<Format<uint16_t>>(reduction, terms, result, count);
    case DType::U32: return combineAs<Format<uint32_t>>(reduction, terms, result, count);
    case DType::U64: return combineAs<Format<uint64_t>>(reduction, terms, result, count);
    case DType::F16: return combineAs<ShortFloatFormat<fromFloat16, toFloat16>>(reduction, terms, result, count);
    case DType::BF16: return combineAs<ShortFloatFormat<fromBFloat16, toBFloat16>>(reduction, terms, result, count);
    case DType::F32: return combineAs<Format<float, double>>(reduction, terms, result, count);
    case DType::F64: return combineAs<Format<double, double>>(reduction, terms, result, count);
  }
}

}  // namespace onnxfit
