// What NVRTC gives a source without any header, for the host's compiler. grid.cc has the rest.
#pragma once

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static
#define __builtin_assume(condition)

struct ThreadIndex {
  unsigned x;
};

extern "C" {
extern ThreadIndex threadIdx, blockIdx;
void __syncthreads();
void exchangeInWarp(void* value, int bytes, int distance);
unsigned short toHalf(float x);
float fromHalf(unsigned short bits);
}

#ifdef MOCK_KERNELS
template <class T>
T __shfl_xor_sync(unsigned /*mask*/, T value, int distance) {
  exchangeInWarp(&value, sizeof value, distance);
  return value;
}

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned short toBFloat16(float x) {
  const unsigned wide = __float_as_uint(x);
  return x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
}
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

#define MATH(name)                                                     \
  static inline float name(float x) { return __builtin_##name##f(x); } \
  static inline double name(double x) { return __builtin_##name(x); }
#define MATH2(name)                                                                \
  static inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  static inline double name(double x, double y) { return __builtin_##name(x, y); }
// In a namespace, since the C library has these names.
namespace math {
// clang-format off
MATH(fabs) MATH(exp) MATH(log) MATH(log1p) MATH(sqrt) MATH(tanh) MATH(erf) MATH(sin) MATH(cos) MATH(floor) MATH(rint)
MATH2(fmod) MATH2(pow)
// clang-format on
}  // namespace math
using namespace math;

/// Runs a kernel's thread on its one parameter. Without one, it only tells the size of that.
template <class Parameter>
long enter(void (*kernel)(Parameter), const void* parameter) {
  if (parameter != nullptr) kernel(*static_cast<const Parameter*>(parameter));
  return sizeof(Parameter);
}
#endif
