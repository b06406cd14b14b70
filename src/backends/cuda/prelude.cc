#include "backends/cuda/prelude.h"

namespace onnxfit::cuda {

constexpr std::string_view kPrelude = R"cuda(
#define INLINE __device__ __forceinline__

// The dtypes, by their names in the IR. Arithmetic is in f32, f64, i64 or u64, and rounds when it is assigned.
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

struct b8 {
  u8 bits;
  b8() = default;
  INLINE b8(bool x) : bits(x) {}
  INLINE operator bool() const { return bits != 0; }
};

#ifdef __CUDACC_RTC__
INLINE u16 toHalf(f32 x) { u16 h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h; }
INLINE u16 toBFloat16(f32 x) { u16 h; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h; }
INLINE f32 fromHalf(u16 h) { f32 x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }
#endif

struct bf16 {
  u16 bits;
  bf16() = default;
  INLINE bf16(f32 x) : bits(toBFloat16(x)) {}
  INLINE operator f32() const { return __uint_as_float(u32(bits) << 16); }
};

struct f16 {
  u16 bits;
  f16() = default;
  INLINE f16(f32 x) : bits(toHalf(x)) {}
  INLINE operator f32() const { return fromHalf(bits); }
};

template <int kCount> struct Words { i64 at[kCount]; };

template <class T> INLINE T* global(i64 word) {
  T* address = reinterpret_cast<T*>(word);
  __builtin_assume(__isGlobal(address));
  return address;
}

// Neighbouring elements, which one instruction moves.
template <class T, int kCount> struct alignas(kCount * sizeof(T)) Pack { T at[kCount]; };

// The primitives, as the oracle defines them. Integers wrap.
template <class T> constexpr bool kIsReal = T(0.5) != T(0);
template <class T> constexpr bool kIsSigned = T(-1) < T(0);
INLINE f32 infinity() { return __uint_as_float(0x7f800000); }

template <class T> INLINE T do_add(T a, T b) { if constexpr (kIsReal<T>) return a + b; else return u64(a) + u64(b); }
template <class T> INLINE T do_sub(T a, T b) { if constexpr (kIsReal<T>) return a - b; else return u64(a) - u64(b); }
template <class T> INLINE T do_mul(T a, T b) { if constexpr (kIsReal<T>) return a * b; else return u64(a) * u64(b); }
template <class T> INLINE T do_neg(T a) { if constexpr (kIsReal<T>) return -a; else return 0 - u64(a); }
template <class T> INLINE T do_abs(T a) { if constexpr (kIsReal<T>) return fabs(a); else return a > 0 ? a : do_neg(a); }
template <class T> INLINE T do_div(T a, T b) {
  if constexpr (kIsReal<T>) return a / b;
  else return b == 0 ? 0 : kIsSigned<T> && b == T(-1) ? do_neg(a) : a / b;
}
template <class T> INLINE T do_rem(T a, T b) {
  if constexpr (kIsReal<T>) return fmod(a, b);
  else return b == 0 ? 0 : do_sub(a, do_mul(b, do_div(a, b)));
}
template <class T> INLINE T do_pow(T a, T b) {
  if constexpr (kIsReal<T>) {
    return pow(a, b);
  } else {
    if (i64(b) < 0) return i64(a) != 1 && i64(a) != -1 ? 0 : b & 1 ? a : 1;
    T power = 1;
    for (; b != 0; b /= 2, a = do_mul(a, a)) power = b & 1 ? do_mul(power, a) : power;
    return power;
  }
}
template <class T> INLINE T do_max(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T do_min(T a, T b) { return a < b || a != a ? a : b; }
template <class T> INLINE T do_last(T, T b) { return b; }
template <class T> INLINE T do_and(T a, T b) { return a & b; }
template <class T> INLINE T do_or(T a, T b) { return a | b; }
template <class T> INLINE T do_xor(T a, T b) { return a ^ b; }
template <class T> INLINE bool do_equal(T a, T b) { return a == b; }
template <class T> INLINE bool do_less(T a, T b) { return a < b; }
template <class T> INLINE bool do_less_equal(T a, T b) { return a <= b; }
template <class T> INLINE T do_exp(T a) { return exp(a); }
template <class T> INLINE T do_log(T a) { return log(a); }
template <class T> INLINE T do_log1p(T a) { return log1p(a); }
template <class T> INLINE T do_sqrt(T a) { return sqrt(a); }
template <class T> INLINE T do_tanh(T a) { return tanh(a); }
template <class T> INLINE T do_sigmoid(T a) { return 1 / (1 + exp(-a)); }
template <class T> INLINE T do_erf(T a) { return erf(a); }
template <class T> INLINE T do_sin(T a) { return sin(a); }
template <class T> INLINE T do_cos(T a) { return cos(a); }
template <class T> INLINE T do_floor(T a) { return floor(a); }
template <class T> INLINE T do_round(T a) { return rint(a); }

template <bool kTanh, class T> INLINE T geluGate(T x) {
  if constexpr (kTanh) return T(0.5) * (1 + tanh(T(0.7978845608028654) * (x + T(0.044715) * x * x * x)));
  else return T(0.5) * (1 + erf(x * T(0.7071067811865476)));
}
template <bool kTanh, class T> INLINE T do_gelu(T x) { return x * geluGate<kTanh>(x); }
template <bool kTanh, class T> INLINE T do_gelu_grad(T x, T dy) {
  const T gate = geluGate<kTanh>(x);
  if constexpr (kTanh) return dy * (gate + x * gate * (1 - gate) * T(1.5957691216057308) * (1 + T(0.134145) * x * x));
  else return dy * (gate + x * exp(T(-0.5) * x * x) * T(0.3989422804014327));
}

template <class Integer, class T> INLINE Integer saturate(T x) {
  constexpr Integer kHighest = ~0ULL >> (64 - 8 * sizeof(Integer) + kIsSigned<Integer>);
  constexpr Integer kLowest = ~kHighest;
  return x != x ? 0 : x >= T(kHighest) ? kHighest : x <= T(kLowest) ? kLowest : Integer(x);
}

// NaN counts as the largest.
template <class T> INLINE bool isGreater(T a, T b) { return a > b || (a != a && b == b); }

// RandomStream, of base/random.h.
INLINE u64 mixBits(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}
INLINE u64 randomBits(u64 seed, u64 position) { return mixBits(mixBits(seed) + (position + 1) * 0x9e3779b97f4a7c15); }
INLINE f32 uniformAt(u64 key, u64 stream, u64 position) {
  return f32(i32(randomBits(randomBits(key, stream), position) >> 40)) * 0x1p-24f;
}
INLINE f32 do_stochastic_round(f32 x, f32 key) {
  const u32 bits = __float_as_uint(x);
  u32 noise = (bits >> 16) * 0x9e3779b1u + __float_as_uint(key);
  noise = (noise ^ noise >> 15) * 0x85ebca6bu;
  noise = (noise ^ noise >> 13) * 0xc2b2ae35u;
  return (bits & 0x7fffffffu) >= 0x7f7f0000u ? x : __uint_as_float((bits + (noise >> 16)) & 0xffff0000u);
}

// Combines the values of kCount threads that are kStep apart, in a fixed order, and gives each of them the result.
// Both numbers are powers of two, and all kThreads of the block must come here.
template <int kThreads, int kCount, int kStep, class T, class Combine> INLINE T acrossThreads(T x, Combine combine) {
#pragma unroll
  for (int distance = kStep; distance < kStep * kCount && distance < 32; distance *= 2) {
    x = combine(x, __shfl_xor_sync(0xffffffff, x, distance));
  }
  if constexpr (kCount > 1 && kStep * kCount > 32) {
    __shared__ T board[kThreads];
    board[threadIdx.x] = x;
    __syncthreads();
    constexpr int kGap = kStep < 32 ? 32 : kStep;
    const int first = threadIdx.x / (kStep * kCount) * (kStep * kCount) + threadIdx.x % kGap;
    x = board[first];
#pragma unroll
    for (int other = kGap; other < kStep * kCount; other += kGap) x = combine(x, board[first + other]);
    __syncthreads();
  }
  return x;
}
#define COMBINE(how) [](auto a, auto b) { return how(a, b); }

// A sliding window. Positions and taps are flat and row-major, and -1 stands for none.
template <class Index, int kRank> struct Window {
  Index input[kRank], output[kRank], size[kRank], stride[kRank], dilation[kRank], padding[kRank];

  INLINE Index inputAt(Index position, Index tap) const {
    Index flat = 0, plane = 1;
#pragma unroll
    for (int a = kRank - 1; a >= 0; --a) {
      const Index at = position % output[a] * stride[a] + tap % size[a] * dilation[a] - padding[a];
      if (at < 0 || at >= input[a]) return -1;
      flat += at * plane, plane *= input[a], position /= output[a], tap /= size[a];
    }
    return flat;
  }

  INLINE Index outputAt(Index position, Index tap) const {
    Index flat = 0, plane = 1;
#pragma unroll
    for (int a = kRank - 1; a >= 0; --a) {
      const Index moved = position % input[a] + padding[a] - tap % size[a] * dilation[a];
      if (moved < 0 || moved % stride[a] != 0 || moved / stride[a] >= output[a]) return -1;
      flat += moved / stride[a] * plane, plane *= output[a], position /= input[a], tap /= size[a];
    }
    return flat;
  }
};
)cuda";

}  // namespace onnxfit::cuda
