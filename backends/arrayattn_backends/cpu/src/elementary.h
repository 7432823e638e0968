// exp, log and sin on vectors, to about one rounding. NaN stays NaN in all of them.
// float32 uses minimax polynomials, and float64 Taylor series.
#pragma once

#include "simd.h"

namespace arrayattn {
namespace {

constexpr double kLn2 = 0.6931471805599453, kTwoPi = 6.283185307179586;

template <class T>
constexpr int kFractionBits = kIsDouble<T> ? 52 : 23;
template <class T>
constexpr int kExponentBias = kIsDouble<T> ? 1023 : 127;
// Adding this rounds a smaller number to an integer, and leaves that in the sum's low bits.
template <class T>
constexpr double kRounder = 1.5 * (std::uint64_t(1) << kFractionBits<T>);

// c0 + c1 x + c2 x^2 + ...
template <class V, class... Rest>
ARRAYATTN_INLINE V polynomial(V x, double c0, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) {
        return V(c0);
    } else {
        return polynomial(x, rest...) * x + V(c0);
    }
}

// 1 + x/(N + 1) + x^2/((N + 1)(N + 2)) + ... up to 1/Last!, all over N!; or every other term.
template <int N, int Last, int Step, class V>
ARRAYATTN_INLINE V factorial_series(V x, double coefficient = 1) {
    if constexpr (N >= Last) {
        return V(coefficient);
    } else {
        const double next = coefficient / (Step == 1 ? N + 1 : (N + 1) * (N + 2));
        return factorial_series<N + Step, Last, Step>(x, next) * x + V(coefficient);
    }
}

template <class T>
ARRAYATTN_INLINE Vec<T> low_bits_as_exponent(Vec<T> x) {
    return (typename Vec<T>::Raw)((typename Vec<T>::Words)x.raw << kFractionBits<T>);
}
ARRAYATTN_LIFT(low_bits_as_exponent)

// The bits of an integer n in the exponent's place, where x / 2^n is between the square roots of
// 1/2 and 2.
template <class T>
ARRAYATTN_INLINE Vec<T> nearest_exponent(Vec<T> x) {
    using Words = typename Vec<T>::Words;
    const Words moved = (Words)x.raw - (Words)Vec<T>(0.7071067811865476).raw;
    return (typename Vec<T>::Raw)(moved & (~Word<T>(0) << kFractionBits<T>));
}
ARRAYATTN_LIFT(nearest_exponent)

// From those bits, 2^-n.
template <class T>
ARRAYATTN_INLINE Vec<T> inverse_power(Vec<T> exponent) {
    using Words = typename Vec<T>::Words;
    return (typename Vec<T>::Raw)((Words)Vec<T>(1).raw - (Words)exponent.raw);
}
ARRAYATTN_LIFT(inverse_power)

// From those bits, n in units of kExponentUnit.
template <class T>
constexpr double kExponentUnit = kIsDouble<T> ? 1 : 0x1p-23;
template <class T>
ARRAYATTN_INLINE Vec<T> exponent_as_number(Vec<T> exponent) {
    using V = Vec<T>;
    if constexpr (kIsDouble<T>) {  // few processors convert 64-bit integers
        using Words = typename V::Words;
        const Words biased = ((Words)exponent.raw + (Words)V(1).raw) >> kFractionBits<T>;
        return V((typename V::Raw)(biased | (Words)V(kRounder<T>).raw)) -
               V(kRounder<T> + kExponentBias<T>);
    } else {
        typedef std::int32_t Integers __attribute__((vector_size(kVectorBytes)));
        return __builtin_convertvector((Integers)exponent.raw, typename V::Raw);
    }
}
ARRAYATTN_LIFT(exponent_as_number)

// For x <= 0, or a little above. Zero below the smallest normal number.
template <class V, class T = typename V::Scalar>
ARRAYATTN_INLINE V exp_of(V x) {
    const V offset(kRounder<T> + kExponentBias<T>);
    x = larger(V(-kExponentBias<T> * kLn2), x);
    const V shifted = x * V(1 / kLn2) + offset;
    const V r = (offset - shifted) * V(kLn2) + x;
    if constexpr (kIsDouble<T>) {
        return factorial_series<0, 13, 1>(r) * low_bits_as_exponent(shifted);
    } else {
        return polynomial(r, 1, 0.999999707, 0.499991491, 0.166676365, 0.0418979876, 0.0082903178) *
               low_bits_as_exponent(shifted);
    }
}

// log(x + Plus), without rounding that sum.
template <int Plus, class V, class T = typename V::Scalar>
ARRAYATTN_INLINE V log_of_sum(V x) {
    const V exponent = nearest_exponent(Plus ? x + V(1) : x);
    const V n = exponent_as_number(exponent), scale = inverse_power(exponent);
    const V ln2(kLn2 * kExponentUnit<T>);
    const V f = x * scale + (Plus ? scale - V(1) : V(-1));
    if constexpr (kIsDouble<T>) {
        const V s = f / (f + V(2));
        return n * ln2 + s * polynomial(s * s, 2, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13,
                                        2. / 15, 2. / 17, 2. / 19, 2. / 21);
    } else {
        return n * ln2 + f * polynomial(f, 1, -0.499999916, 0.333339503, -0.250017557, 0.199620684,
                                        -0.165704947, 0.149180027, -0.143076431, 0.0873491276);
    }
}

// For x >= 0.
template <class V, class = typename V::Scalar>
ARRAYATTN_INLINE V log1p_of(V x) {
    return log_of_sum<1>(x);
}

// NaN unless x > 0.
template <class V, class = typename V::Scalar>
ARRAYATTN_INLINE V log_of(V x) {
    return select(V(0) < x, log_of_sum<0>(x), V(__builtin_nan("")));
}
ARRAYATTN_INLINE double log_of(double x) { return __builtin_log(x); }

template <class V>
ARRAYATTN_INLINE V reciprocal(V x) {
    return V(1) / x;
}

template <class V>
ARRAYATTN_INLINE V at_least_zero(V x) {
    return larger(V(0), x);
}

// sin(2 pi x), for |x| <= 1/2.
template <class T>
ARRAYATTN_INLINE Vec<T> sine_of_turns(Vec<T> x) {
    using V = Vec<T>;
    x = larger(V(-0.5) - x, smaller(V(0.5) - x, x));
    if constexpr (kIsDouble<T>) {
        const V angle = x * V(kTwoPi);
        return angle * factorial_series<1, 21, 2>(-(angle * angle));
    } else {
        return x * polynomial(x * x, 6.28318527, -41.3416775, 81.602231, -76.5749846, 39.7108507);
    }
}

}  // namespace
}  // namespace arrayattn
