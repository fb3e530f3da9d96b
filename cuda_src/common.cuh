// Number types and 16-byte vectors. Needs no header, so it compiles alike under NVRTC and on the host.
//
// Python defines `real` (float or double), the type of a row's arithmetic, and for the kernels that read
// the caller's floats also STORED, the name of one of the four types below. It also declares the constants and
// structs in _cuda/source.py, and the structs in _cuda/structs.py, which the kernels take by value.

#ifndef DYNAMIC_SHARED
#define DYNAMIC_SHARED(type, name) extern __shared__ type name[]
#endif
#define DEVICE __device__ __forceinline__

constexpr unsigned WHOLE_WARP = 0xffffffffu;

// Blocks that must fit a multiprocessor at once, for __launch_bounds__. Four leave a thread 64 registers, which
// float64 and sm_75 would spill. Left to choose, the compiler spills too.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
constexpr int RESIDENT = sizeof(real) == 4 ? 4 : 1;
#else
constexpr int RESIDENT = 1;
#endif

struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
using float32 = float;
using float64 = double;

DEVICE float infinity() { return __uint_as_float(0x7f800000u); }
DEVICE float not_a_number() { return __uint_as_float(0x7fc00000u); }
// Running maxima start here rather than at -inf, because -inf - -inf is NaN.
constexpr real LOWEST = real(sizeof(real) == 4 ? -3.4028234663852886e38 : -1.7976931348623157e308);

DEVICE float larger(float a, float b) { return fmaxf(a, b); }
DEVICE double larger(double a, double b) { return fmax(a, b); }
DEVICE float smaller(float a, float b) { return fminf(a, b); }
DEVICE double smaller(double a, double b) { return fmin(a, b); }
// Two instructions. The argument is a gap below a maximum, so the product's rounding is harmless.
DEVICE float exponential(float x) { return exp2f(x * 1.4426950408889634f); }
DEVICE double exponential(double x) { return exp(x); }
DEVICE float logarithm(float x) { return logf(x); }
DEVICE double logarithm(double x) { return log(x); }

DEVICE float widen(float x) { return x; }
DEVICE double widen(double x) { return x; }
DEVICE float widen(bfloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
DEVICE float widen(float16 x) {
#ifdef __CUDA_ARCH__
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
#else
    return __builtin_bit_cast(_Float16, x.bits);
#endif
}

DEVICE void narrow(float x, float& out) { out = x; }
DEVICE void narrow(double x, double& out) { out = x; }
DEVICE void narrow(float x, bfloat16& out) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(out.bits) : "f"(x));
#else
    const unsigned bits = __float_as_uint(x);  // Rounding could carry a NaN's payload into its sign.
    out.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}
DEVICE void narrow(float x, float16& out) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(x));
#else
    out.bits = __builtin_bit_cast(unsigned short, _Float16(x));
#endif
}

#ifdef STORED
using Stored = STORED;
constexpr int VECTOR = 16 / sizeof(Stored);

// Halves are kept in pairs, as the registers hold them: an array of shorts would be unpacked on loading,
// which makes the thread wait for each load in turn.
template <class T, bool paired = sizeof(T) == 2>
struct alignas(16) VectorOf {
    T items[16 / sizeof(T)];
    DEVICE real get(int i) const { return items[i]; }
    DEVICE void set(const real* values) {
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) items[i] = values[i];
    }
};
template <class T>
struct alignas(16) VectorOf<T, true> {
    unsigned pairs[4];
    DEVICE real get(int i) const { return widen(T{(unsigned short)(pairs[i / 2] >> i % 2 * 16)}); }
    DEVICE void set(const real* values) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            T low, high;
            narrow(values[2 * i], low);
            narrow(values[2 * i + 1], high);
            pairs[i] = low.bits | unsigned(high.bits) << 16;
        }
    }
};
using Vector = VectorOf<Stored>;

// How many elements lie between `pointer` and the next 16-byte boundary.
DEVICE int to_boundary(const Stored* pointer) {
    return int((0 - (unsigned long long)pointer) % 16 / sizeof(Stored));
}
#endif

// A record is a RecordHead and then these: see _core/records.py.
struct alignas(2 * sizeof(real)) Pair { real column, value; };

// The sum of `value` over a block of BLOCK threads, in a fixed order. Every thread must call it.
template <class T>
DEVICE T block_sum(T value, T* partial_sums) {
    for (int gap = 16; gap > 0; gap /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, gap);
    __syncthreads();  // An earlier call may still be reading the partial sums.
    if (threadIdx.x % 32 == 0) partial_sums[threadIdx.x / 32] = value;
    __syncthreads();
    T total = 0;
    for (int warp = 0; warp < BLOCK / 32; ++warp) total += partial_sums[warp];
    return total;
}

// Of the threads of a block of BLOCK that are `chosen`: how many come before this one, and how many there are.
// Every thread must call it.
struct Rank { int before, total; };
DEVICE Rank block_rank(bool chosen, int* per_warp) {
    const unsigned ballot = __ballot_sync(WHOLE_WARP, chosen);
    __syncthreads();  // An earlier call's counts, or the list that it served, may still be in use.
    if (threadIdx.x % 32 == 0) per_warp[threadIdx.x / 32] = __popc(ballot);
    __syncthreads();
    Rank rank = {__popc(ballot & ((1u << threadIdx.x % 32) - 1)), 0};
    for (int warp = 0; warp < BLOCK / 32; ++warp) {
        if (warp < threadIdx.x / 32) rank.before += per_warp[warp];
        rank.total += per_warp[warp];
    }
    return rank;
}
