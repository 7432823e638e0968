// What a rule's generated source calls. Each function in `op` agrees with NumPy's.

#define RULE_FUNCTION static INLINE
#define RULE_CONTEXT thread At&
#define RULE_INFINITY INFINITY
#define RULE_NAN NAN

namespace op {

template <class T> INLINE bool less(T a, T b) { return a < b; }
template <class T> INLINE bool less_equal(T a, T b) { return a <= b; }
template <class T> INLINE bool equal(T a, T b) { return a == b; }
template <class T> INLINE bool not_equal(T a, T b) { return a != b; }
template <class T> INLINE T where(bool condition, T a, T b) { return condition ? a : b; }
template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }

INLINE bool logical_and(bool a, bool b) { return a && b; }
INLINE bool logical_or(bool a, bool b) { return a || b; }
INLINE bool logical_not(bool a) { return !a; }

INLINE long bitwise_and(long a, long b) { return a & b; }
INLINE long bitwise_or(long a, long b) { return a | b; }
INLINE long bitwise_invert(long a) { return ~a; }
INLINE long abs(long a) { return a < 0 ? -a : a; }
INLINE float to_float(long a) { return float(a); }

INLINE long remainder(long a, long b) {
    const long rest = b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

INLINE long floor_divide(long a, long b) {
    return b == -1 ? -a : a / b - long(a % b != 0 && (a < 0) != (b < 0));
}

// A compiler cannot fuse this with a sum. Adding zero loses only the sign of a zero.
INLINE float multiply(float a, float b) {
    const float product = metal::fma(a, b, 0.0f);
    return kBuiltIn ? product : metal::copysign(product, a * b);
}

INLINE float multiply_add(float a, float b, float c) { return metal::fma(a, b, c); }
INLINE float divide(float a, float b) { return a / b; }
INLINE float nonnegative(float x) { return x < 0.0f ? 0.0f : x; }
INLINE float abs(float x) { return metal::fabs(x); }
INLINE float floor(float x) { return metal::floor(x); }
INLINE float sqrt(float x) { return metal::precise::sqrt(x); }
INLINE float exp(float x) { return metal::precise::exp(x); }
INLINE float log(float x) { return metal::precise::log(x); }
INLINE float sin(float x) { return metal::precise::sin(x); }
INLINE float cos(float x) { return metal::precise::cos(x); }
INLINE float tanh(float x) { return metal::precise::tanh(x); }
INLINE float pow(float a, float b) { return metal::precise::pow(a, b); }

INLINE float remainder(float a, float b) {
    const float rest = metal::precise::fmod(a, b);
    if (rest == 0.0f) return metal::copysign(0.0f, b);
    return (rest < 0.0f) != (b < 0.0f) ? rest + b : rest;
}

// Metal has neither expm1 nor log1p, so near zero these are series.
INLINE float expm1(float x) {
    if (!(abs(x) < 0.35f)) return exp(x) - 1.0f;
    float series = 1.0f;
    UNROLL for (int n = 8; n > 1; --n) series = metal::fma(series, x * (1.0f / n), 1.0f);
    return multiply(x, series);
}

// log(1 + x) = 2 artanh(x / (2 + x)), for |x| below a quarter.
INLINE float small_log1p(float x) {
    const float s = x / metal::fma(x, 0.5f, 1.0f), square = 0.25f * s * s;
    float series = 1.0f / 9;
    UNROLL for (int n = 7; n > 0; n -= 2) series = metal::fma(series, square, 1.0f / n);
    return multiply(s, series);
}

INLINE float log1p(float x) { return abs(x) < 0.25f ? small_log1p(x) : log(1.0f + x); }

INLINE float logaddexp(float a, float b) {
    return a == b ? a + M_LN2_F : maximum(a, b) + log1p(exp(-abs(a - b)));
}

}  // namespace op

namespace unchecked {

INLINE float exp(float x) { return fast_exp(x); }
INLINE float log(float x) { return metal::precise::log(x); }
INLINE float log1p(float x) { return x < 0.25f ? op::small_log1p(x) : metal::fast::log(1.0f + x); }
INLINE float divide(float a, float b) { return a / b; }

}  // namespace unchecked
