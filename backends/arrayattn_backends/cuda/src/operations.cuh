// The operations that a rule's generated source calls: see formulas/source.py.
#include "common.cuh"

#define RULE_FUNCTION static DEVICE
#define RULE_CONTEXT At&
#define RULE_INFINITY infinity()
#define RULE_NAN __uint_as_float(0x7fc00000u)

// These mean what NumPy's functions do, except that numbers below 2^-126 count as zero.
namespace op {

using Int = long long;

// A library function may end in a product, which one pass would fuse with a sum and another not.
// This changes no value, but unlike a product with one, the compiler does not see through it.
DEVICE float settled(float x) { return ptx::max_or_nan(x, -infinity()); }

DEVICE float multiply(float a, float b) { return __fmul_rn(a, b); }
DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE float divide(float a, float b) { return __fdiv_rn(a, b); }
DEVICE float abs(float x) { return fabsf(x); }
DEVICE float maximum(float a, float b) { return ptx::max_or_nan(a, b); }
DEVICE float minimum(float a, float b) { return -ptx::max_or_nan(-a, -b); }
// Only rounding makes x negative, so its size is as near the truth as zero. And abs is free.
DEVICE float nonnegative(float x) { return NARROW ? fabsf(x) : ptx::max_or_nan(x, 0.0f); }
DEVICE float floor(float x) { return floorf(x); }
DEVICE float sqrt(float x) { return sqrtf(x); }
DEVICE float pow(float a, float b) { return settled(powf(a, b)); }
DEVICE float exp(float x) { return settled(expf(x)); }
DEVICE float expm1(float x) { return settled(expm1f(x)); }
DEVICE float log(float x) { return settled(logf(x)); }
DEVICE float log1p(float x) { return settled(log1pf(x)); }
DEVICE float sin(float x) { return settled(sinf(x)); }
DEVICE float cos(float x) { return settled(cosf(x)); }
DEVICE float tanh(float x) { return settled(tanhf(x)); }

DEVICE float logaddexp(float a, float b) {
    const float gap = a == b ? 0.0f : fabsf(a - b);  // equal infinities have no difference
    return maximum(a, b) + log1p(exp(-gap));
}

// The result has the divisor's sign.
DEVICE float remainder(float a, float b) {
    const float rest = settled(fmodf(a, b));
    if (rest == 0.0f) return copysignf(0.0f, b);
    return (rest < 0.0f) != (b < 0.0f) ? rest + b : rest;
}

DEVICE Int negated(Int x) { return static_cast<Int>(0ull - x); }
DEVICE Int abs(Int x) { return x < 0 ? negated(x) : x; }
DEVICE Int maximum(Int a, Int b) { return max(a, b); }
DEVICE Int minimum(Int a, Int b) { return min(a, b); }
DEVICE Int bitwise_and(Int a, Int b) { return a & b; }
DEVICE Int bitwise_or(Int a, Int b) { return a | b; }
DEVICE Int bitwise_invert(Int x) { return ~x; }
DEVICE float to_float(Int x) { return static_cast<float>(x); }

// The lowest integer over -1 overflows, which C++ leaves undefined.
DEVICE Int floor_divide(Int a, Int b) {
    return b == -1 ? negated(a) : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

DEVICE Int remainder(Int a, Int b) {
    const Int rest = b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T> DEVICE bool less(T a, T b) { return a < b; }
template <class T> DEVICE bool less_equal(T a, T b) { return a <= b; }
template <class T> DEVICE bool equal(T a, T b) { return a == b; }
template <class T> DEVICE bool not_equal(T a, T b) { return a != b; }
template <class T> DEVICE T where(bool condition, T yes, T no) { return condition ? yes : no; }
DEVICE bool logical_and(bool a, bool b) { return a && b; }
DEVICE bool logical_or(bool a, bool b) { return a || b; }
DEVICE bool logical_not(bool x) { return !x; }

}  // namespace op

// For formulas that promise to keep to the easy part of each domain.
namespace unchecked {
DEVICE float exp(float x) { return exp_of(x); }
DEVICE float log(float x) { return log_of(x); }
DEVICE float log1p(float x) { return log1p_of(x); }
DEVICE float divide(float a, float b) { return __fmul_rn(a, reciprocal(b)); }
}  // namespace unchecked
