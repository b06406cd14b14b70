// The vector functions against the C library, on each instruction set.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "backends/cpu/simd/loops.h"
#include "support.h"

namespace onnxfit::test {
namespace {

using FloatLimits = std::numeric_limits<float>;

std::vector<float> arguments() {
  std::vector<float> values = {0,
                               1,
                               88.7F,
                               88.8F,
                               200,
                               FloatLimits::min(),
                               FloatLimits::max(),
                               FloatLimits::infinity(),
                               FloatLimits::quiet_NaN()};
  for (int i = -3000; i <= 3000; ++i) values.push_back(std::pow(10.0F, static_cast<float>(i) / 100));
  for (int i = 1; i < 2000; ++i) values.push_back(static_cast<float>(i) / 200);
  for (size_t i = 0, count = values.size(); i < count; ++i) values.push_back(-values[i]);
  return values;
}

struct Function {
  cpu::LoopKey key;
  double (*exact)(double);
  double absoluteError;  ///< Allowed on top of a relative 5e-7.
};

cpu::LoopKey onFloats(Op op, bool tanhForm = false) { return {op, DType::F32, DType::F32, tanhForm}; }

TEST(VectorMath, IsAccurateEverywhereIncludingZerosInfinitiesAndNaN) {
  constexpr double kFlushed = 2e-38;
  const std::vector<Function> functions = {
      {onFloats(Op::Exp), [](double x) { return std::exp(x); }, kFlushed},
      {onFloats(Op::Log), [](double x) { return std::log(x); }, 0},
      {onFloats(Op::Log1p), [](double x) { return std::log1p(x); }, 0},
      {onFloats(Op::Sqrt), [](double x) { return std::sqrt(x); }, 0},
      {onFloats(Op::Tanh), [](double x) { return std::tanh(x); }, 0},
      {onFloats(Op::Sigmoid), [](double x) { return 1 / (1 + std::exp(-x)); }, kFlushed},
      {onFloats(Op::Erf), [](double x) { return std::erf(x); }, 0},
      {onFloats(Op::Sin), [](double x) { return std::sin(x); }, 2e-7},
      {onFloats(Op::Cos), [](double x) { return std::cos(x); }, 2e-7},
      {onFloats(Op::Round), [](double x) { return std::nearbyint(x); }, 0},
      {onFloats(Op::Gelu), [](double x) { return x * std::erfc(-x / std::sqrt(2)) / 2; }, 1e-7},
      {onFloats(Op::Gelu, true),
       [](double x) { return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2; }, 1e-7},
  };
  const std::vector<float> x = arguments();
  forEachInstructionSet([&] {
    for (const auto& [key, exact, absoluteError] : functions) {
      std::vector<float> y(x.size());
      cpu::findLoop(key)(y.data(), x.data(), x.data(), x.data(), std::ssize(x));
      for (size_t i = 0; i < x.size(); ++i) {
        const auto wanted = static_cast<float>(exact(x[i]));
        const bool isRight =
            y[i] == wanted || (std::isnan(y[i]) && std::isnan(wanted)) ||
            (std::isfinite(wanted) && std::abs(y[i] - wanted) <= absoluteError + 5e-7 * std::abs(wanted));
        if (isRight) continue;
        ADD_FAILURE() << nameOf(key.op) << "(" << x[i] << ") gave " << y[i] << ", off by " << y[i] - wanted;
        break;
      }
    }
  });
}

TEST(VectorMath, ExtremaPropagateNaNFromEitherSide) {
  const std::vector<float> a = {FloatLimits::quiet_NaN(), 1};
  const std::vector<float> b = {1, FloatLimits::quiet_NaN()};
  forEachInstructionSet([&] {
    for (const Op op : {Op::Max, Op::Min}) {
      std::vector<float> y(2);
      cpu::findLoop(onFloats(op))(y.data(), a.data(), b.data(), b.data(), 2);
      EXPECT_TRUE(std::isnan(y[0]) && std::isnan(y[1]));
    }
  });
}

// Every bfloat16 is there, zeros, denormals, infinities and NaN too, with the floats at and beside each tie.
TEST(VectorMath, RoundsToTheNearestBFloat16AndTiesToEven) {
  std::vector<float> x = {1.5F};  // One more, so that the last vector is partial.
  for (uint32_t upper = 0; upper <= 0xffff; ++upper) {
    for (const uint32_t lower : {0, 1, 0x7fff, 0x8000, 0x8001, 0xffff}) {
      x.push_back(std::bit_cast<float>(upper << 16 | lower));
    }
  }
  std::ranges::reverse(x);
  forEachInstructionSet([&] {
    std::vector<uint16_t> narrow(x.size());
    std::vector<float> wide(x.size());
    cpu::findLoop({Op::Cast, DType::F32, DType::BF16})(narrow.data(), x.data(), nullptr, nullptr, std::ssize(x));
    cpu::findLoop({Op::Cast, DType::BF16, DType::F32})(wide.data(), narrow.data(), nullptr, nullptr, std::ssize(x));
    for (size_t i = 0; i < x.size(); ++i) {
      ASSERT_EQ(narrow[i], toBFloat16(x[i])) << std::hexfloat << x[i];
      ASSERT_EQ(std::bit_cast<uint32_t>(wide[i]), uint32_t{narrow[i]} << 16);
    }
  });
}

}  // namespace
}  // namespace onnxfit::test
