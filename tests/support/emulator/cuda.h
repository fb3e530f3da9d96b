// The CUDA vocabulary, for g++. Like NVRTC it offers no standard header, which also keeps builds quick.
#pragma once

#include "runtime.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

// Nothing else in a kernel's library is thread-local, so its TLS segment is exactly its static shared memory,
// which lets the scheduler poison it. `used` stops g++ from folding a variable that is never written to zero.
#define __shared__ __attribute__((used)) thread_local

// For use inside functions only: the address differs from launch to launch.
#define DYNAMIC_SHARED(type, name) type* const name = static_cast<type*>(simt::dynamic_shared)

constexpr int warpSize = simt::kWarpSize;

// Barriers and warp operations. The caller's line is how the scheduler tells one from another.

inline void __syncthreads(int line = __builtin_LINE()) { simt::block_barrier(false, line); }

inline int __syncthreads_or(int predicate, int line = __builtin_LINE()) {
  return simt::block_barrier(predicate, line);
}

inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  simt::warp_ballot(mask, false, line);
}

inline unsigned __ballot_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
  return simt::warp_ballot(mask, predicate, line);
}

inline int __any_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
  return simt::warp_ballot(mask, predicate, line) != 0;
}

inline int __all_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
  return simt::warp_ballot(mask, predicate, line) == mask;
}

namespace simt {

template <class T>
T shuffle(unsigned mask, T value, int source_lane, int line) {
  static_assert(sizeof(T) <= sizeof(Word), "a shuffle moves at most 8 bytes");
  Word bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = warp_exchange(mask, bits, source_lane, line);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}

// `width` cuts the warp into groups. A lane whose source falls out of range keeps its own value.
inline int group_start(int width) { return lane & -width; }

}  // namespace simt

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize, int line = __builtin_LINE()) {
  return simt::shuffle(mask, value, simt::group_start(width) + (source & (width - 1)), line);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize, int line = __builtin_LINE()) {
  const int source = simt::lane ^ (flip & (warpSize - 1));
  return simt::shuffle(mask, value, source < simt::group_start(width) + width ? source : simt::lane, line);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned by, int width = warpSize, int line = __builtin_LINE()) {
  const int source = simt::lane + (by & (warpSize - 1));
  return simt::shuffle(mask, value, source < simt::group_start(width) + width ? source : simt::lane, line);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned by, int width = warpSize, int line = __builtin_LINE()) {
  const int source = simt::lane - static_cast<int>(by & (warpSize - 1));
  return simt::shuffle(mask, value, source >= simt::group_start(width) ? source : simt::lane, line);
}

// Integers and bits.

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<simt::Word>(a) * b >> 32; }

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }

template <class T>
T __ldg(const T* address) {
  return *address;
}

#define SIMT_MIN_MAX(T)                            \
  inline T min(T a, T b) { return a < b ? a : b; } \
  inline T max(T a, T b) { return a > b ? a : b; }
SIMT_MIN_MAX(int)
SIMT_MIN_MAX(unsigned)
SIMT_MIN_MAX(long long)
SIMT_MIN_MAX(unsigned long long)
#undef SIMT_MIN_MAX

// Mathematics. As in CUDA, the name without an `f` is overloaded, so that `exp(1.0f)` stays a float.

#define SIMT_UNARY(name)                                            \
  inline float name##f(float x) { return __builtin_##name##f(x); } \
  inline float name(float x) { return __builtin_##name##f(x); }    \
  inline double name(double x) { return __builtin_##name(x); }
#define SIMT_BINARY(name)                                                       \
  inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); }    \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
SIMT_UNARY(exp)
SIMT_UNARY(exp2)
SIMT_UNARY(log)
SIMT_UNARY(log2)
SIMT_UNARY(log1p)
SIMT_UNARY(expm1)
SIMT_UNARY(erf)
SIMT_UNARY(tanh)
SIMT_UNARY(sqrt)
SIMT_UNARY(fabs)
SIMT_BINARY(fmax)
SIMT_BINARY(fmin)
#undef SIMT_UNARY
#undef SIMT_BINARY

inline float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }

// Without these, a float argument would be ambiguous between the integer overloads.
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
inline double max(double a, double b) { return fmax(a, b); }

inline bool isnan(double x) { return __builtin_isnan(x); }
inline bool isinf(double x) { return __builtin_isinf(x); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }

inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __fdividef(float x, float y) { return x / y; }
