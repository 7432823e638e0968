// NumPy's functions on vectors, over their whole domains. Denormal numbers count as zero.
#pragma once

#include "elementary.h"

namespace arrayattn {
namespace {

constexpr double kNan = __builtin_nan("");
// The rows that the interpreter holds in registers, with a quarter of those left to work in.
constexpr int kLongBundle = kRegisters * 3 / 4;

// Lanes `first`, `first` + 1, ... of x, in float64.
template <class T>
ARRAYATTN_INLINE Vec<double> widened(Vec<T> x, Index first) {
    typedef T Part __attribute__((vector_size(kLanes<double> * sizeof(T))));
    Part part;
    std::memcpy(&part, reinterpret_cast<const T*>(&x) + first, sizeof part);
    return __builtin_convertvector(part, Vec<double>::Raw);
}

template <class Lanes>
ARRAYATTN_INLINE bool any_lane(Lanes x) {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask((__m512i)x, (__m512i)x);
#elif defined(__AVX2__)
    return !_mm256_testz_si256((__m256i)x, (__m256i)x);
#else
    auto bits = x[0];
    for (unsigned l = 1; l < sizeof x / sizeof bits; ++l) bits |= x[l];
    return bits;
#endif
}

// The slow way, through the C library.
template <class T>
__attribute__((noinline)) Vec<T> lane_by_lane(double (*function)(double, double), Vec<T> x,
                                              Vec<T> y) {
    for (int l = 0; l < kLanes<T>; ++l) x.raw[l] = T(function(x.raw[l], y.raw[l]));
    return x;
}

// exp(x) = 2 * half_scale * (1 + rest). Half the scale is finite wherever the result may be.
template <class T>
struct Exponential {
    Vec<T> half_scale, rest;

    ARRAYATTN_INLINE explicit Exponential(Vec<T> x) {
        using V = Vec<T>;
        constexpr double kHigh = kIsDouble<T> ? 0.6931471803691238 : 0.693359375;
        constexpr double kLow = kIsDouble<T> ? 1.9082149292705877e-10 : kLn2 - kHigh;
        const V offset(kRounder<T> + kExponentBias<T> - 1);
        const V shifted = x * V(1 / kLn2) + offset, minus_n = offset - shifted;
        const V r = minus_n * V(kLow) + (minus_n * V(kHigh) + x);
        half_scale = low_bits_as_exponent(shifted);
        rest = r * factorial_series<1, kIsDouble<T> ? 13 : 7, 1>(r);
    }
    static ARRAYATTN_INLINE Exponential of_any(Vec<T> x) {
        const Vec<T> least((1 - kExponentBias<T>)*kLn2), most((kExponentBias<T> + 1.25) * kLn2);
        return Exponential(smaller(most, larger(least, x)));
    }
    ARRAYATTN_INLINE Vec<T> half_less_one() const {
        return half_scale * rest + (half_scale - Vec<T>(0.5));
    }
};

// log(x + Plus).
template <int Plus, class T>
ARRAYATTN_INLINE Vec<T> any_log(Vec<T> x) {
    using V = Vec<T>;
    const auto is_huge = V(kIsDouble<T> ? 0x1p1000 : 0x1p100) < x;
    const V found = log_of_sum<Plus>(select(is_huge, x * V(0x1p-16), x));
    const V inside = select(is_huge, found + V(16 * kLn2), found);
    const V outside = x.raw == -Plus ? V(-kInfinity).raw : V(kNan).raw;
    return select(V(-Plus) < x, select(V(-kLowest<T>) < x, x, inside), outside);
}

// sin(x + Quarters * pi/2), for |x| up to a million. Pi/2 is in parts whose multiples are exact.
template <int Quarters>
ARRAYATTN_INLINE Vec<double> near_sine(Vec<double> x) {
    using V = Vec<double>;
    const V shifted = (x * V(2 / kTwoPi) + V(Quarters / 2.0)) + V(kRounder<double>);
    const V n = shifted - V(kRounder<double>), quarters = n + n - V(Quarters);
    const V r = x - quarters * V(1.57079632673412561417) -
                quarters * V(6.07710050630396597660e-11) - quarters * V(2.02226624879595063154e-21);
    const V sine = r * factorial_series<1, 21, 2>(-(r * r));
    return (V::Raw)((V::Words)sine.raw ^ ((V::Words)shifted.raw << 63));
}

template <int Quarters, class T>
ARRAYATTN_INLINE Vec<T> any_sine(Vec<T> x) {
    if (any_lane(magnitude(x).raw > T(1e6))) {
        return lane_by_lane(
            [](double y, double) { return Quarters ? __builtin_cos(y) : __builtin_sin(y); }, x, x);
    }
    return narrowed<T>([=](Index lane) { return near_sine<Quarters>(widened(x, lane)); });
}

namespace op {

template <class T>
ARRAYATTN_INLINE Vec<T> exp(Vec<T> x) {
    const auto parts = Exponential<T>::of_any(x);
    return (parts.rest * Vec<T>(2) + Vec<T>(2)) * parts.half_scale;
}
template <class T>
ARRAYATTN_INLINE Vec<T> expm1(Vec<T> x) {
    return Exponential<T>::of_any(x).half_less_one() * Vec<T>(2);
}
template <class T>
ARRAYATTN_INLINE Vec<T> tanh(Vec<T> x) {
    const Vec<T> most(40);
    const Vec<T> half = Exponential<T>(smaller(most, larger(-most, x + x))).half_less_one();
    return half / (half + Vec<T>(1));
}
template <class T>
ARRAYATTN_INLINE Vec<T> log(Vec<T> x) {
    return any_log<0>(x);
}
template <class T>
ARRAYATTN_INLINE Vec<T> log1p(Vec<T> x) {
    return any_log<1>(x);
}
template <class T>
ARRAYATTN_INLINE Vec<T> logaddexp(Vec<T> x, Vec<T> y) {
    const Vec<T> gap = x.raw == y.raw ? Vec<T>(0).raw : magnitude(x - y).raw;
    return larger(x, y) + log1p_of(exp(-gap));
}
template <class T>
ARRAYATTN_INLINE Vec<T> sin(Vec<T> x) {
    return any_sine<0>(x);
}
template <class T>
ARRAYATTN_INLINE Vec<T> cos(Vec<T> x) {
    return any_sine<1>(x);
}

template <class T>
ARRAYATTN_INLINE Vec<T> sqrt(Vec<T> x) {
#ifdef ARRAYATTN_X86
    if constexpr (kIsDouble<T>) return ARRAYATTN_X86(sqrt_pd)(x.raw);
    if constexpr (!kIsDouble<T>) return ARRAYATTN_X86(sqrt_ps)(x.raw);
#else
    for (int l = 0; l < kLanes<T>; ++l) x.raw[l] = T(__builtin_sqrt(x.raw[l]));
    return x;
#endif
}

template <class T>
ARRAYATTN_INLINE Vec<T> floor(Vec<T> x) {
    using V = Vec<T>;
    const V whole(kRounder<T> / 1.5), shift = select(x < V(0), -whole, whole);
    const V nearest = (x + shift) - shift;
    const V below = select(x < nearest, nearest - V(1), nearest);
    return select(magnitude(x) < whole, V(below.raw == x.raw ? x.raw : below.raw), x);
}

template <class T>
ARRAYATTN_INLINE Vec<T> pow(Vec<T> x, Vec<T> y) {
    const auto is_usual = (x.raw > 0) & ((x + y).raw * 0 == 0);
    if (kIsDouble<T> || any_lane(~is_usual)) {
        return lane_by_lane([](double a, double b) { return __builtin_pow(a, b); }, x, y);
    }
    return narrowed<T>(
        [=](Index lane) { return exp(widened(y, lane) * log_of_sum<0>(widened(x, lane))); });
}

// With the sign of y.
template <class T>
ARRAYATTN_INLINE Vec<T> remainder(Vec<T> x, Vec<T> y) {
    const auto of_numbers = [](double a, double b) {
        const double rest = __builtin_fmod(a, b);
        return rest == 0 ? __builtin_copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
    };
    return lane_by_lane(of_numbers, x, y);
}

}  // namespace op
}  // namespace
}  // namespace arrayattn
