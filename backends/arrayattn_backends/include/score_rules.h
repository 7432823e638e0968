// RFA's score rule and its derivatives, shared by the CPU and CUDA kernels.
//
//   E     = exp(-mu lag)
//   Sigma = sigma2 lag phi(2 mu lag) + eta2 E^2 + gamma2,    phi(x) = (1 - exp(-x)) / x
//   z     = (|q|^2 + E^2 |k|^2 - 2 E q.k) / (nu Sigma)
//   logit = -tau (log Sigma + (nu + d) / d log(1 + z))       Student
//   logit = -tau (log Sigma + z)                             Gaussian
//   out   = sum over keys of softmax(logit) E v
//
// T is a scalar or a vector of scalars. It needs T(double), the arithmetic operators and `<`.
// This file includes nothing, so that NVRTC can compile it. Before including it, define
//
//   ARRAYATTN_INLINE            the qualifiers of a function, such as `__device__ __forceinline__`
//   T exp_of(T x)               only for x <= 0, and zero when x is very negative
//   T log_of(T x)
//   T log1p_of(T x)             only for x >= 0, and relatively accurate near zero: nu may be huge
//   T reciprocal(T x)
//   T at_least_zero(T x)        max(x, 0), except that NaN stays NaN
//   T select(a < b, T yes, T no)
#ifndef ARRAYATTN_SCORE_RULES_H
#define ARRAYATTN_SCORE_RULES_H

namespace rfa {

// One head's parameters, or their gradients, in the order of the rows of `RobustFilter.noise`.
template <class T>
struct Noise {
    T mu, sigma2, eta2, gamma2, nu, tau;
};

template <class T>
struct Head {
    Noise<T> noise;
    T power;        // what multiplies the misfit: (nu + d) / d, or 1 for the Gaussian weight
    T per_channel;  // 1 / d
    T per_nu;       // 1 / nu
};

// All that a logit needs of the time between its query and key.
template <class T>
struct Lag {
    T decay;         // E
    T precision;     // 1 / (nu Sigma)
    T log_variance;  // log Sigma
};

// The derivatives of a Lag that do not follow cheaply from its own fields.
template <class T>
struct LagSlopes {
    T decay_by_mu, log_variance_by_mu, log_variance_by_sigma2;
};

template <class T>
struct Score {
    T logit;
    T z;
    T misfit;  // log(1 + z), or z for the Gaussian weight
};

// Gradients for one pair: of q.k, of |q|^2 and of |k|^2.
template <class T>
struct PairGradient {
    T dot, query_norm2, key_norm2;
};

// `channels` is d, half the width.
template <bool Student, class T>
ARRAYATTN_INLINE Head<T> make_head(const Noise<T>& noise, T channels) {
    const T per_channel = reciprocal(channels);
    const T power = Student ? noise.nu * per_channel + T(1) : T(1);
    return {noise, power, per_channel, reciprocal(noise.nu)};
}

// Below x = 1/2 the closed forms of phi and phi' cancel, so both come from the series of
// psi(x) = (1 - phi(x)) / x = 1/2! - x/3! + x^2/4! - ...: phi = 1 - x psi and phi' = psi - phi.
template <bool Double, class T>
ARRAYATTN_INLINE T psi_series(T x) {
    T sum = T(1.0 / 362880);
    if (Double) {
        T tail = T(1.0 / 87178291200.0) - x * T(1.0 / 1307674368000.0);
        tail = T(1.0 / 6227020800.0) - x * tail;
        tail = T(1.0 / 479001600) - x * tail;
        tail = T(1.0 / 39916800) - x * tail;
        tail = T(1.0 / 3628800) - x * tail;
        sum = sum - x * tail;
    }
    sum = T(1.0 / 40320) - x * sum;
    sum = T(1.0 / 5040) - x * sum;
    sum = T(1.0 / 720) - x * sum;
    sum = T(1.0 / 120) - x * sum;
    sum = T(1.0 / 24) - x * sum;
    sum = T(1.0 / 6) - x * sum;
    return T(0.5) - x * sum;
}

// The terms of a lag >= 0. `Double` asks for float64's accuracy. A forward pass ignores `slopes`,
// and the compiler drops their arithmetic.
template <bool Double, class T>
ARRAYATTN_INLINE Lag<T> lag_terms(const Head<T>& head, T lag, LagSlopes<T>& slopes) {
    const Noise<T>& n = head.noise;
    const T exponent = n.mu * lag, x = exponent + exponent;
    const T decay = exp_of(-exponent), decay2 = decay * decay;
    const auto near_zero = x < T(0.5);
    const T psi = psi_series<Double>(x), per_x = reciprocal(select(near_zero, T(1), x));
    const T phi = select(near_zero, T(1) - x * psi, (T(1) - decay2) * per_x);
    const T phi_slope = select(near_zero, psi - phi, (decay2 - phi) * per_x);

    const T spread = lag * phi;
    const T variance = n.sigma2 * spread + (n.eta2 * decay2 + n.gamma2);
    const T per_variance = reciprocal(variance);
    slopes.decay_by_mu = -(lag * decay);
    slopes.log_variance_by_mu =
        (n.sigma2 * (lag * phi_slope) - n.eta2 * decay2) * (lag + lag) * per_variance;
    slopes.log_variance_by_sigma2 = spread * per_variance;
    return {decay, per_variance * head.per_nu, log_of(variance)};
}

// The far field: the limit of `lag_terms` at long lags, for mu > 0. Pass it to `score` and
// `score_backward` with dot = key_norm2 = 0, and weigh the result by the number of far keys.
template <class T>
ARRAYATTN_INLINE Lag<T> far_terms(const Head<T>& head, LagSlopes<T>& slopes) {
    const Noise<T>& n = head.noise;
    const T spread = reciprocal(n.mu + n.mu);
    const T variance = n.sigma2 * spread + n.gamma2, per_variance = reciprocal(variance);
    slopes.decay_by_mu = T(0);
    slopes.log_variance_by_sigma2 = spread * per_variance;
    slopes.log_variance_by_mu = -(n.sigma2 * slopes.log_variance_by_sigma2 * (spread + spread));
    return {T(0), per_variance * head.per_nu, log_of(variance)};
}

// `dot` is the product of the rotated query and key; the norms are squared.
template <bool Student, class T>
ARRAYATTN_INLINE Score<T> score(const Head<T>& head, const Lag<T>& lag, T dot, T query_norm2,
                                T key_norm2) {
    const T residual = query_norm2 + lag.decay * (lag.decay * key_norm2 - (dot + dot));
    const T z = at_least_zero(residual) * lag.precision;
    const T misfit = Student ? log1p_of(z) : z;
    return {-head.noise.tau * (lag.log_variance + head.power * misfit), z, misfit};
}

// Takes one pair's gradients back to its inputs, and adds those of the parameters to `d_noise`.
// With p the softmax weight and dw = cotangent.v, d_logit = p (E dw - cotangent.out), and
// d_decay = p dw is what reaches E as the factor on the weight.
// The floor in `score` only mends rounding, so gradients pass through it.
template <bool Student, class T>
ARRAYATTN_INLINE PairGradient<T> score_backward(const Head<T>& head, const Lag<T>& lag,
                                                const LagSlopes<T>& slopes, const Score<T>& s,
                                                T dot, T key_norm2, T d_logit, T d_decay,
                                                Noise<T>& d_noise) {
    const T d_energy = -head.noise.tau * d_logit;
    const T d_z = Student ? d_energy * head.power * reciprocal(T(1) + s.z) : d_energy;
    const T d_log_precision = d_z * s.z;
    const T d_log_variance = d_energy - d_log_precision;
    const T d_variance = d_log_variance * (lag.precision * head.noise.nu);
    const T d_residual = d_z * lag.precision, twice = d_residual + d_residual;
    const T decay2 = lag.decay * lag.decay;
    d_decay = d_decay + twice * (lag.decay * key_norm2 - dot);

    d_noise.mu = d_noise.mu +
                 (d_decay * slopes.decay_by_mu + d_log_variance * slopes.log_variance_by_mu);
    d_noise.sigma2 = d_noise.sigma2 + d_log_variance * slopes.log_variance_by_sigma2;
    d_noise.eta2 = d_noise.eta2 + d_variance * decay2;
    d_noise.gamma2 = d_noise.gamma2 + d_variance;
    d_noise.nu = d_noise.nu - d_log_precision * head.per_nu;
    if (Student) d_noise.nu = d_noise.nu + d_energy * s.misfit * head.per_channel;
    d_noise.tau = d_noise.tau - d_logit * (lag.log_variance + head.power * s.misfit);
    return {-(twice * lag.decay), d_residual, d_residual * decay2};
}

// A lag beyond which `far_terms` may stand for a key, or -1 if there is none. T is a scalar.
//
// The norms (not squared) are the largest among the queries and allowed keys. `value_spread` is
// the largest norm of an allowed value over the smallest that is not zero, and at least 1. Beyond
// the cut-off a logit is within `rounding` of the far logit, and E v is within `rounding` of the
// smallest value. Any NaN or infinity gives -1, so that it spreads as it would without a far field.
template <bool Student, class T>
ARRAYATTN_INLINE T far_cutoff(const Head<T>& head, T query_norm, T key_norm, T value_spread,
                              T rounding) {
    const Noise<T>& n = head.noise;
    if (!(T(0) < n.mu && T(0) < n.nu)) return T(-1);
    // Sigma = far + E^2 (near - far), so it lies between the two.
    const T far = n.sigma2 / (n.mu + n.mu) + n.gamma2, near = n.eta2 + n.gamma2;
    const T least = far < near ? far : near;
    const T swing = (far < near ? near - far : far - near) / least;
    const T per_scale = head.per_nu / least;
    // |logit - far logit| <= linear E + square E^2. A relative change in Sigma moves the Student
    // misfit by at most as much, and the Gaussian one by z times as much.
    const T tau = n.tau < T(0) ? -n.tau : n.tau;
    const T leverage = Student ? T(1) : query_norm * query_norm * per_scale;
    const T linear = tau * head.power * T(2) * query_norm * key_norm * per_scale;
    const T square =
        tau * (swing + head.power * (key_norm * key_norm * per_scale + leverage * swing));
    if (!(T(0) < least && (linear + square + value_spread) * T(0) == T(0))) return T(-1);

    const T larger = linear + linear < value_spread ? value_spread : linear + linear;
    const T for_linear = log_of(larger) - log_of(rounding);
    const T for_square = T(0.5) * (log_of(square + square + rounding) - log_of(rounding));
    return (for_linear < for_square ? for_square : for_linear) / n.mu;
}

}  // namespace rfa

#endif
