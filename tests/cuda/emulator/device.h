// CUDA's built-ins, and a stand-in for ptx.cuh that follows the PTX manual, in plain C++.
#include "scheduler.h"

#define ARRAYATTN_PTX_CUH
#define DEVICE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads, blocks)
#define __syncthreads() emulated_barrier(__LINE__, false)
#define __syncthreads_or(predicate) emulated_barrier(__LINE__, predicate)

#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define fabsf __builtin_fabsf
#define sqrtf __builtin_sqrtf
#define rint __builtin_rint
#define copysignf __builtin_copysignf
#define cosf __builtin_cosf
#define expf __builtin_expf
#define expm1f __builtin_expm1f
#define __ffs __builtin_ffs
#define floorf __builtin_floorf
#define fmodf __builtin_fmodf
#define logf __builtin_logf
#define log1pf __builtin_log1pf
#define log2f __builtin_log2f
#define powf __builtin_powf
#define sinf __builtin_sinf
#define tanhf __builtin_tanhf

// The build traps on any access that breaks these alignments, as the hardware does.
struct alignas(8) int2 { int x, y; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
inline int2 make_int2(int x, int y) { return {x, y}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

// GCC 10, which systems too old for MLX have, lacks the built-in.
template <class To, class From> __attribute__((always_inline)) inline To bit_cast(From x) {
    const union { From from; To to; } both = {x};
    return both.to;
}

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
inline float __uint_as_float(unsigned bits) { return bit_cast<float>(bits); }
inline unsigned __float_as_uint(float x) { return bit_cast<unsigned>(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fsub_rn(float a, float b) { return a - b; }

inline void __sincosf(float x, float* sine, float* cosine) {
    *sine = __builtin_sinf(x), *cosine = __builtin_cosf(x);
}

inline void sincospif(float x, float* sine, float* cosine) {
    *sine = __builtin_sin(x * 3.141592653589793), *cosine = __builtin_cos(x * 3.141592653589793);
}

inline const Offer* meet_with_bits(Meeting meeting, unsigned mask, unsigned bits) {
    if (mask != 0xffffffffu) emulated_fail("the emulator knows only whole warps");
    Offer offer;
    offer.bits = bits;
    return emulated_meet(meeting, offer);
}

template <class T>
T __shfl_sync(unsigned mask, T x, int lane) {
    const Offer* all = meet_with_bits(Meeting::shuffle, mask, bit_cast<unsigned>(x));
    return bit_cast<T>(all[lane % 32].bits);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T x, int flip) {
    return __shfl_sync(mask, x, threadIdx.x % 32 ^ flip);
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
    const Offer* all = meet_with_bits(Meeting::vote, mask, predicate);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; ++lane) bits |= unsigned{all[lane].bits != 0} << lane;
    return bits;
}

inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline void __syncwarp() { __ballot_sync(0xffffffffu, 0); }

// Defined in instructions.cpp, which is built once.
namespace ptx {
inline void* shared_memory() { return emulated_shared_memory; }
inline const char* opaque(const char* pointer) { return pointer; }
inline void finish_copies() { emulated_finish_copies(); }
inline void start_copy(void* target, const void* source, bool read) {
    emulated_start_copy(target, read ? source : nullptr);
}

void load_matrices(unsigned (&m)[4], const void* row, bool transposed);
template <bool Transposed>
void load_matrices(unsigned (&m)[4], const void* row) { load_matrices(m, row, Transposed); }

using Mma = void(float&, float&, float&, float&, const unsigned (&)[4], unsigned, unsigned);
Mma mma_f16, mma_bf16, mma_tf32;
unsigned pack_f16(float low, float high), pack_bf16(float low, float high);
float widen_f16(unsigned short bits), max_or_nan(float a, float b);
float round_tf32(float x), exp2(float x), log2(float x), reciprocal(float x);
}  // namespace ptx
