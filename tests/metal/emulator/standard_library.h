// The part of Metal's standard library that our kernels and MLX's attention use.
//
// Functions are overloads for the types that Metal has them for, so that a call which is ambiguous
// there is ambiguous here.
#pragma once
#include "scheduler.h"

#define thread  // checker.py spells out the other address spaces
#define METAL_FUNC inline
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define FLT_MAX 3.40282347e38f
#define M_LOG2E_F 1.44269504f
#define M_LN2_F 0.693147181f
#define M_PI_F 3.14159265f

using half = _Float16;
using bfloat = __bf16;
using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned;
using ulong = unsigned long;
using size_t = ulong;
using uint8_t = uchar;
using int32_t = int;
using uint32_t = uint;
using int64_t = long;

template <class T> struct Vector2 {
    T x, y;
    constexpr Vector2(T x, T y) : x(x), y(y) {}
    Vector2 operator-(Vector2 other) const { return Vector2(x - other.x, y - other.y); }
    void operator-=(Vector2 other) { *this = *this - other; }
};
template <class T> struct Vector3 {
    T x, y, z;
    constexpr Vector3(T x, T y, T z) : x(x), y(y), z(z) {}
};
using short2 = Vector2<short>;
using int2 = Vector2<int>;
using ulong2 = Vector2<ulong>;
using uint3 = Vector3<uint>;
using ulong3 = Vector3<ulong>;

template <class To, class From> To as_type(From x) { return __builtin_bit_cast(To, x); }

extern "C" {
// Each takes and gives what one lane holds.
void emulated_multiply_accumulate(float* result, const float* a, const float* b, const float* c);
float emulated_roughly(float exact);
}

namespace metal {

template <class T, int N> using vec = T __attribute__((ext_vector_type(N)));

template <bool B> struct bool_constant { static constexpr bool value = B; };
template <class T> struct is_integral : bool_constant<__is_integral(T)> {};
template <class T, class U> constexpr bool is_same_v = __is_same(T, U);
template <class T> using remove_cv_t = __remove_cv(T);
template <bool, class T, class U> struct conditional { using type = T; };
template <class T, class U> struct conditional<false, T, U> { using type = U; };
template <bool B, class T, class U> using conditional_t = typename conditional<B, T, U>::type;
template <bool, class T> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool B, class T = void> using enable_if_t = typename enable_if<B, T>::type;

#define FOR_INTEGERS(T)                                 \
    constexpr T min(T a, T b) { return b < a ? b : a; } \
    constexpr T max(T a, T b) { return b > a ? b : a; } \
    constexpr T clamp(T x, T low, T high) { return min(max(x, low), high); }
FOR_INTEGERS(short) FOR_INTEGERS(int) FOR_INTEGERS(uint) FOR_INTEGERS(long)

inline uint ctz(uint x) { return x ? __builtin_ctz(x) : 32; }

inline float min(float a, float b) { return __builtin_fminf(a, b); }
inline float max(float a, float b) { return __builtin_fmaxf(a, b); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float copysign(float a, float b) { return __builtin_copysignf(a, b); }
inline float fabs(float x) { return __builtin_fabsf(x); }
inline float floor(float x) { return __builtin_floorf(x); }
inline float rint(float x) { return __builtin_rintf(x); }
inline float log2(float x) { return __builtin_log2f(x); }
inline float log(float x) { return __builtin_logf(x); }
inline bool isnan(float x) { return x != x; }

namespace precise {
inline float exp(float x) { return __builtin_expf(x); }
inline float log(float x) { return __builtin_logf(x); }
inline float sin(float x) { return __builtin_sinf(x); }
inline float cos(float x) { return __builtin_cosf(x); }
inline float tanh(float x) { return __builtin_tanhf(x); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline float pow(float a, float b) { return __builtin_powf(a, b); }
inline float fmod(float a, float b) { return __builtin_fmodf(a, b); }
}  // namespace precise

namespace fast {
inline float exp2(float x) { return emulated_roughly(__builtin_exp2f(x)); }
inline float log(float x) { return emulated_roughly(__builtin_logf(x)); }
}  // namespace fast

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
inline mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

// A barrier that does not name threadgroup memory leaves it unordered, so the threads run on.
inline void threadgroup_barrier(mem_flags flags, int line = __builtin_LINE()) {
    if (int(flags) & int(mem_flags::mem_threadgroup)) emulated_barrier(line, false);
}

inline const Offer* offers_of(Meeting meeting, float x) {
    Offer offer;
    offer.numbers[0] = x;
    return emulated_meet(meeting, offer);
}

inline void simdgroup_barrier(mem_flags) { offers_of(Meeting::vote, 0); }

inline float simd_shuffle_xor(float x, ushort mask) {
    return offers_of(Meeting::shuffle, x)[threadIdx.x % 32 ^ mask].numbers[0];
}

inline float simd_sum(float x) {
    const Offer* offers = offers_of(Meeting::shuffle, x);
    float total = 0;
    for (int lane = 0; lane < 32; ++lane) total += offers[lane].numbers[0];
    return total;
}

inline float simd_max(float x) {
    const Offer* offers = offers_of(Meeting::shuffle, x);
    for (int lane = 0; lane < 32; ++lane) x = max(x, offers[lane].numbers[0]);
    return x;
}

inline uint simd_or(uint x) {
    Offer offer;
    offer.bits = x;
    const Offer* offers = emulated_meet(Meeting::shuffle, offer);
    for (int lane = 0; lane < 32; ++lane) x |= offers[lane].bits;
    return x;
}

inline bool simd_any(bool x) { return simd_sum(x) > 0; }

template <class T, int Rows, int Columns> struct simdgroup_matrix {
    static_assert(Rows == 8 && Columns == 8, "SIMD-group matrices are 8 by 8");
    vec<T, 2> held = vec<T, 2>(T(NAN));
    vec<T, 2>& thread_elements() { return held; }
};

template <class R, class A, class B, class C>
void simdgroup_multiply_accumulate(simdgroup_matrix<R, 8, 8>& result, simdgroup_matrix<A, 8, 8> a,
                                   simdgroup_matrix<B, 8, 8> b, simdgroup_matrix<C, 8, 8> c) {
    float x[] = {float(a.held[0]), float(a.held[1]), float(b.held[0]), float(b.held[1]),
                 float(c.held[0]), float(c.held[1])};
    emulated_multiply_accumulate(x + 4, x, x + 2, x + 4);
    result.held[0] = R(x[4]), result.held[1] = R(x[5]);
}

}  // namespace metal
