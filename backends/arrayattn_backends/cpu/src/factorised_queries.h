// The factorised engine's left side: for each query, the factor on each feature's sum of values.
//
//   AGF      left = softmax(q) F(sigmoid(s)) / total
//   linear   left = f / f.total,   f = exp(log(elu(q) + 1) + peak), in any unit
#pragma once

#include "factorised_keys.h"
#include "polynomials.h"

namespace arrayattn {
namespace {

template <class V>
struct Sigmoid {
    V value, slope;

    ARRAYATTN_INLINE explicit Sigmoid(V s) {
        const V small = exp_of(-magnitude(s)), upper = reciprocal(V(1) + small),
                lower = small * upper;
        value = select(s < V(0), lower, upper);
        slope = lower * upper;
    }
};

template <class T>
class QueryChunk {
public:
    const Matrix<T> left;

    QueryChunk(const FactorisedCall& call, Scratch& scratch)
        : left(take_matrix<T>(scratch, kChunk, call.shape.width)),
          call_(call),
          width_(left.stride),
          q_reader_(scratch, width_, -kInfinity),
          s_reader_(scratch, width_, 0),
          q_writer_(scratch, width_),
          s_writer_(scratch, width_),
          powers_(take_matrix<T>(scratch, kChunk, width_)),
          per_total_{take<T>(scratch, width_), 0},
          terms_(take<Term<T>>(scratch, call.order + 2)),
          theta_sums_(take<Vec<T>>(scratch, call.order + 1)),
          d_theta_(take<double>(scratch, call.order + 1)) {}

    void start(Index item, Index head, const Sums<T>& keys) {
        item_ = item, head_ = head, totals_ = {keys.total, 0}, peak_ = keys.peak;
        if (!call_.s.data) return;
        for (Index c = 0; c < width_; c += kLanes<T>) {
            const Vec<T> total = load(keys.total + c);
            store(per_total_[0] + c, unless_zero(total, reciprocal(total)));
        }
        for (Index n = 0; n <= call_.order + 1; ++n) terms_[n] = {};
        for (Index n = 0; n <= call_.order; ++n) {
            const auto step = [&](Index i) {
                return n ? T(element<double>(call_.recurrence, n - 1, i)) : 0;
            };
            terms_[n] = {step(0), step(1), step(2), element<T>(call_.theta, head, n)};
            d_theta_[n] = 0;
        }
    }

    void forward(Index first, Index count) {
        read(first, count);
        call_.s.data ? filter_left() : linear_left();
    }

    // Also writes the gradients of q and s, and turns the gradient of `left` into that of the
    // totals.
    void backward(Index first, Index count, Matrix<T> gradient) {
        read(first, count);
        q_writer_.write(rows_of(call_.d_q), first, count, [&](Matrix<T> d_q) {
            if (!call_.s.data) return linear_backward(gradient, d_q);
            s_writer_.write(rows_of(call_.d_s), first, count,
                            [&](Matrix<T> d_s) { filter_backward(gradient, d_q, d_s); });
        });
    }

    void add_theta_gradient(Index run) const {
        for (Index n = 0; call_.s.data && n <= call_.order; ++n) {
            (&element<T>(call_.d_theta, run, item_, head_))[n] += d_theta_[n];
        }
    }

private:
    Strided<T> rows_of(const Array& x) const { return {x, item_, head_, call_.shape.width}; }

    void read(Index first, Index count) {
        allow_interruption();
        count_ = count;
        q_ = q_reader_.read(rows_of(call_.q), first, count);
        if (call_.s.data) s_ = s_reader_.read(rows_of(call_.s), first, count);
    }

    // powers = exp(x - its row's maximum)
    ARRAYATTN_LOOP void exponentiate(Matrix<T> x) {
        const Matrix<T> to = powers_, soon = q_.from(2 * kChunk);
        T top[kChunk];
        reduce_rows<Maximum>(x, count_, width_, top);
        sweep_matrix<Wide<T>>(count_, width_, [&](auto v, Index i, Index c) {
            using V = decltype(v);
            soon.template prefetch<V>(i, c);
            to.set(i, c, exp_of(x.template get<V>(i, c) - broadcast<V>(top, i)));
        });
    }

    void invert_row_sums() {
        for (Index i = 0; i < count_; i += kLanes<T>) {
            store(per_row_ + i, unless_zero(load(per_row_ + i), reciprocal(load(per_row_ + i))));
        }
    }

    // softmax(q) = powers per_row
    void feature_softmax() {
        exponentiate(q_);
        reduce_rows<Sum>(powers_, count_, width_, per_row_);
        invert_row_sums();
    }

    ARRAYATTN_LOOP void filter_left() {
        feature_softmax();
        const Matrix<T> s = s_, powers = powers_, to = left;
        const T* const per_total = per_total_.data;
        // In one pass, the chain of dependent operations would be too long to overlap with the
        // next.
        sweep_matrix<Two<Two<Vec<T>>>>(count_, width_, [&](auto v, Index i, Index c) {
            using V = decltype(v);
            s.template prefetch<V>(i + kChunk, c);
            to.set(i, c, Sigmoid<V>(s.template get<V>(i, c)).value);
        });
        const Term<T>* const terms = terms_;
        const Index order = call_.order;
        sweep_matrix<Two<Two<Vec<T>>>>(count_, width_, [&](auto v, Index i, Index c) {
            using V = decltype(v);
            const V gain = series(terms, order, to.template get<V>(i, c));
            const V softmax = powers.template get<V>(i, c) * broadcast<V>(per_row_, i);
            to.set(i, c, softmax * V(load(per_total + c)) * gain);
        });
    }

    ARRAYATTN_LOOP void filter_backward(Matrix<T> gradient, Matrix<T> d_q, Matrix<T> d_s) {
        feature_softmax();
        const Matrix<T> s = s_, powers = powers_, per_totals = per_total_, to = left;
        const Index order = call_.order;
        const Term<T>* const terms = terms_;
        Vec<T>* const theta_sums = theta_sums_;
        for (Index n = 0; n <= order; ++n) theta_sums[n] = Vec<T>(0);

        sweep_matrix<Two<Vec<T>>>(count_, width_, [&](auto v, Index i, Index c) {
            using V = decltype(v);
            s.template prefetch<V>(i + kChunk, c);
            d_s.template prefetch<V>(i + kChunk, c);
            d_q.template prefetch<V>(i + kChunk, c);
            const Sigmoid<V> x(s.template get<V>(i, c));
            const V softmax = powers.template get<V>(i, c) * broadcast<V>(per_row_, i);
            const V per_total = per_totals.template get<V>(i, c);
            const V d_product = gradient.template get<V>(i, c) * per_total,
                    d_gain = d_product * softmax;

            V gain(terms[0].theta), gain_slope(0);
            theta_sums[0] = theta_sums[0] + fold<Sum>(d_gain);
            each_polynomial(terms, order, x.value, [&](Index n, V basis, V slope) {
                gain = gain + V(terms[n].theta) * basis;
                gain_slope = gain_slope + V(terms[n].theta) * slope;
                theta_sums[n] = theta_sums[n] + fold<Sum>(d_gain * basis);
            });
            const V d_log_softmax = d_gain * gain;
            to.set(i, c, softmax * per_total * gain);
            gradient.set(i, c, -(d_log_softmax * per_total));
            d_s.set(i, c, d_gain * gain_slope * x.slope);
            d_q.set(i, c, d_log_softmax);
        });
        for (Index n = 0; n <= order; ++n) d_theta_[n] += reduce<Sum>(theta_sums[n]);

        T sums[kChunk];
        reduce_rows<Sum>(d_q, count_, width_, sums);
        for (Index i = 0; i < count_; ++i) {
            const Vec<T> share(-sums[i] * per_row_[i]);
            for (Index c = 0; c < width_; c += kLanes<T>)
                add_to(d_q[i] + c, share * load(powers[i] + c));
        }
    }

    ARRAYATTN_LOOP void linear_left() {
        const Matrix<T> q = q_, to = left;
        sweep_matrix<Wide<T>>(count_, width_, [&](auto v, Index i, Index c) {
            to.set(i, c, log_feature(q.template get<decltype(v)>(i, c)));
        });
        // Each side loses its own maximum first, so that very negative ones add without rounding.
        T top[kChunk], top_peak[kLanes<T>];
        reduce_rows<Maximum>(to, count_, width_, top);
        reduce_rows<Maximum>(Matrix<T>{const_cast<T*>(peak_), 0}, 1, width_, top_peak);
        for (Index i = 0; i < count_; ++i) {
            for (Index c = 0; c < width_; c += kLanes<T>) {
                store(to[i] + c,
                      (load(to[i] + c) - Vec<T>(top[i])) + (load(peak_ + c) - Vec<T>(top_peak[0])));
            }
        }
        exponentiate(to);
        dot_rows(powers_, totals_, count_, width_, per_row_);
        invert_row_sums();
        for (Index i = 0; i < count_; ++i) {
            for (Index c = 0; c < width_; c += kLanes<T>) {
                store(to[i] + c, load(powers_[i] + c) * Vec<T>(per_row_[i]));
            }
        }
    }

    ARRAYATTN_LOOP void linear_backward(Matrix<T> gradient, Matrix<T> d_q) {
        linear_left();
        T means[kChunk];
        dot_rows(left, gradient, count_, width_, means);
        for (Index i = 0; i < count_; ++i) {
            const Vec<T> mean(means[i]);
            for (Index c = 0; c < width_; c += kLanes<T>) {
                const Vec<T> factor = load(left[i] + c);
                const Vec<T> d_logit =
                    factor * (load(gradient[i] + c) - mean * load(totals_[i] + c));
                store(d_q[i] + c, d_logit * log_feature_slope(load(q_[i] + c)));
                store(gradient[i] + c, -(factor * mean));
            }
        }
    }

    const FactorisedCall& call_;
    const Index width_;
    const ChunkReader<T> q_reader_, s_reader_;
    const ChunkWriter<T> q_writer_, s_writer_;
    const Matrix<T> powers_, per_total_;
    Term<T>* const terms_;
    Vec<T>* const theta_sums_;
    double* const d_theta_;

    Index item_, head_, count_;
    Matrix<T> q_, s_, totals_;
    const T* peak_;
    T per_row_[kChunk];
};

}  // namespace
}  // namespace arrayattn
