// The operations of a formula, for the interpreter and for generated source.
#pragma once

#include "functions.h"

namespace arrayattn {
namespace {

// A 64-bit integer for each lane of a Vec<T>. Arithmetic wraps round.
template <class T>
struct Ints {
    typedef Index Part __attribute__((vector_size(kVectorBytes)));
    static constexpr int kParts = kLanes<T> / kLanes<double>;

    Part parts[kParts];

    Ints() = default;
    ARRAYATTN_INLINE explicit Ints(Index x) {
        for (Part& part : parts) part = x - Part{};
    }
    static ARRAYATTN_INLINE Ints from(const Index* lanes) {
        return of([=](int i) {
            Part part;
            std::memcpy(&part, lanes + i * kLanes<double>, sizeof part);
            return part;
        });
    }
    template <class Make>
    static ARRAYATTN_INLINE Ints of(Make make) {
        Ints x;
        x.parts[0] = (Part)make(0);
        if constexpr (kParts == 2) x.parts[1] = (Part)make(1);
        return x;
    }
    ARRAYATTN_INLINE Vec<double>::Words words(int i) const { return (Vec<double>::Words)parts[i]; }
};

template <class T>
ARRAYATTN_INLINE void store(Index* to, Ints<T> x) {
    std::memcpy(to, &x.parts[0], kVectorBytes);
    if constexpr (Ints<T>::kParts == 2) std::memcpy(to + kLanes<double>, &x.parts[1], kVectorBytes);
}

#define ARRAYATTN_ON_INTS(name, part)                     \
    template <class T>                                    \
    ARRAYATTN_INLINE Ints<T> name(Ints<T> x, Ints<T> y) { \
        return Ints<T>::of([&](int i) { return part; });  \
    }

ARRAYATTN_ON_INTS(operator+, x.words(i) + y.words(i))
ARRAYATTN_ON_INTS(operator-, x.words(i) - y.words(i))
ARRAYATTN_ON_INTS(operator*, x.words(i) * y.words(i))

template <class T>
ARRAYATTN_INLINE Ints<T> operator-(Ints<T> x) {
    return Ints<T>(0) - x;
}

// All ones in the lanes where something holds.
template <class T>
struct Truth {
    using Scalar = T;
    static constexpr int kCount = 1;

    decltype(Vec<T>().raw < Vec<T>().raw) lanes;
};

namespace op {

// Defines `name` on Two, whatever it gives.
#define ARRAYATTN_ON_TWO(name)                        \
    template <class V, class... Rest>                 \
    ARRAYATTN_INLINE auto name(Two<V> x, Rest... y) { \
        const auto first = name(x.a, y.a...);         \
        return Two(first, name(x.b, y.b...));         \
    }
#define ARRAYATTN_DEFINE(Result, name, parameters, value) \
    template <class T>                                    \
    ARRAYATTN_INLINE Result<T> name parameters {          \
        return {value};                                   \
    }                                                     \
    ARRAYATTN_ON_TWO(name)

// No sum is fused with this product, so both passes get the same bits for a logit.
ARRAYATTN_DEFINE(Vec, multiply, (Vec<T> x, Vec<T> y), rounded(x* y))
ARRAYATTN_DEFINE(Vec, divide, (Vec<T> x, Vec<T> y), x / y)
ARRAYATTN_DEFINE(Vec, abs, (Vec<T> x), magnitude(x))
ARRAYATTN_DEFINE(Vec, nonnegative, (Vec<T> x), at_least_zero(x))
ARRAYATTN_DEFINE(Vec, maximum, (Vec<T> x, Vec<T> y), x.raw == x.raw ? larger(x, y).raw : x.raw)
ARRAYATTN_DEFINE(Vec, minimum, (Vec<T> x, Vec<T> y), x.raw == x.raw ? smaller(x, y).raw : x.raw)
ARRAYATTN_DEFINE(Vec, where, (Truth<T> test, Vec<T> x, Vec<T> y), test.lanes ? x.raw : y.raw)
ARRAYATTN_DEFINE(Truth, less, (Vec<T> x, Vec<T> y), x.raw < y.raw)
ARRAYATTN_DEFINE(Truth, less_equal, (Vec<T> x, Vec<T> y), x.raw <= y.raw)
ARRAYATTN_DEFINE(Truth, equal, (Vec<T> x, Vec<T> y), x.raw == y.raw)
ARRAYATTN_DEFINE(Truth, not_equal, (Vec<T> x, Vec<T> y), x.raw != y.raw)
ARRAYATTN_DEFINE(Truth, logical_and, (Truth<T> x, Truth<T> y), x.lanes & y.lanes)
ARRAYATTN_DEFINE(Truth, logical_or, (Truth<T> x, Truth<T> y), x.lanes | y.lanes)
ARRAYATTN_DEFINE(Truth, logical_not, (Truth<T> x), ~x.lanes)

using arrayattn::multiply_add;
ARRAYATTN_ON_TWO(multiply_add)
ARRAYATTN_ON_TWO(exp)
ARRAYATTN_ON_TWO(expm1)
ARRAYATTN_ON_TWO(log)
ARRAYATTN_ON_TWO(log1p)
ARRAYATTN_ON_TWO(logaddexp)
ARRAYATTN_ON_TWO(sin)
ARRAYATTN_ON_TWO(cos)
ARRAYATTN_ON_TWO(tanh)
ARRAYATTN_ON_TWO(sqrt)
ARRAYATTN_ON_TWO(floor)
ARRAYATTN_ON_TWO(pow)
ARRAYATTN_ON_TWO(remainder)

ARRAYATTN_ON_INTS(maximum, x.parts[i] > y.parts[i] ? x.parts[i] : y.parts[i])
ARRAYATTN_ON_INTS(minimum, x.parts[i] < y.parts[i] ? x.parts[i] : y.parts[i])
ARRAYATTN_ON_INTS(bitwise_and, x.parts[i] & y.parts[i])
ARRAYATTN_ON_INTS(bitwise_or, x.parts[i] | y.parts[i])

template <class T>
ARRAYATTN_INLINE Ints<T> abs(Ints<T> x) {
    return maximum(x, -x);
}
template <class T>
ARRAYATTN_INLINE Ints<T> bitwise_invert(Ints<T> x) {
    return Ints<T>(-1) - x;
}
template <class T>
ARRAYATTN_INLINE Vec<T> to_float(Ints<T> x) {
    return narrowed<T>([&](Index lane) -> Vec<double> {
        using V = Vec<double>;
#if defined(__x86_64__) && !defined(__AVX512F__)
        // There is no such instruction, so each half becomes the last bits of a large number.
        const V::Words bits = x.words(lane / kLanes<double>);
        const V low = (V::Raw)((bits & 0xffffffffu) | (V::Words)V(0x1p52).raw);
        const V high = (V::Raw)((bits >> 32) ^ (V::Words)V(0x1p84 + 0x1p63).raw);
        return (high - V(0x1p84 + 0x1p63 + 0x1p52)) + low;
#else
        return __builtin_convertvector(x.parts[lane / kLanes<double>], V::Raw);
#endif
    });
}
template <class T>
ARRAYATTN_INLINE Ints<T> where(Truth<T> test, Ints<T> x, Ints<T> y) {
    const Vec<T> ones = where(test, Vec<T>(1), Vec<T>(0));
    return Ints<T>::of([&](int i) {
        return widened(ones, i * kLanes<double>).raw != 0 ? x.parts[i] : y.parts[i];
    });
}

#define ARRAYATTN_COMPARE_INTS(name, sign)                                                    \
    template <class T>                                                                        \
    ARRAYATTN_INLINE Truth<T> name(Ints<T> x, Ints<T> y) {                                    \
        const Ints<T> holds = Ints<T>::of([&](int i) { return x.parts[i] sign y.parts[i]; }); \
        return not_equal(to_float(holds), Vec<T>(0));                                         \
    }

ARRAYATTN_COMPARE_INTS(less, <)
ARRAYATTN_COMPARE_INTS(less_equal, <=)
ARRAYATTN_COMPARE_INTS(equal, ==)
ARRAYATTN_COMPARE_INTS(not_equal, !=)

// Rounded down. A divisor of 0 or -1 could trap, so those multiply instead.
template <class T>
__attribute__((noinline)) Ints<T> floor_divide(Ints<T> x, Ints<T> y) {
    Ints<T> found = x * y;
    for (int i = 0; i < Ints<T>::kParts; ++i) {
        for (int l = 0; l < kLanes<double>; ++l) {
            const Index a = x.parts[i][l], b = y.parts[i][l];
            if (b != 0 && b != -1) found.parts[i][l] = a / b - (a % b != 0 && (a < 0) != (b < 0));
        }
    }
    return found;
}
template <class T>
ARRAYATTN_INLINE Ints<T> remainder(Ints<T> x, Ints<T> y) {
    return x - floor_divide(x, y) * y;
}

}  // namespace op

// For our own formulas, which keep to part of each domain.
namespace unchecked {

template <class V>
ARRAYATTN_INLINE V exp(V x) {
    return exp_of(x);
}
template <class V>
ARRAYATTN_INLINE V log(V x) {
    return log_of(x);
}
template <class V>
ARRAYATTN_INLINE V log1p(V x) {
    return log1p_of(x);
}
using op::divide;

}  // namespace unchecked
}  // namespace
}  // namespace arrayattn
