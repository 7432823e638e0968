// Plain softmax attention of one short head whose queries are its keys, as RPC's are.
//
// All the logits stay in the cache. Half of them are mirror images, and going back one product
// gives the sum of the queries' and keys' gradients. Both passes get a logit from the same code.
#pragma once

#include "pairwise_scores.h"

namespace arrayattn {
namespace {

// Every query sees every key, and two matrices of all the pairs take at most about half a megabyte.
template <class T>
bool is_short_and_whole(const PairwiseCall& call) {
    const Index most = 1024 / sizeof(T);
    return call.shape.keys <= most && call.shape.width <= most && call.right > 0 &&
           !call.key_mask.data;
}

// Each pass gives false, having written nothing, unless the head is short, whole and finite.
template <class T>
class SymmetricAttention {
public:
    // Every later call has these values and this shape.
    SymmetricAttention(const PairwiseCall& call, Scratch& scratch)
        : length_(call.shape.keys), features_(call.shape.width), lanes_(padded<T>(length_)) {
        if (!is_short_and_whole<T>(call)) return;
        keys_ = take_rows(scratch), values_ = take_rows(scratch), sums_ = take_rows(scratch);
        columns_ = take_columns(scratch, keys_.stride), weights_ = take_columns(scratch, lanes_);
        peak_ = take<T>(scratch, 2 * lanes_), total_ = peak_ + lanes_;
        if (call.cotangent.data)
            d_out_ = take_rows(scratch), d_weights_ = take_columns(scratch, lanes_);
        is_usable_ = read(call.v, values_);
    }

    bool forward(const PairwiseCall& call) const {
        if (!is_usable_ || !find_logits(call)) return false;
        for (Index lane = 0; lane < lanes_; lane += kLanes<T>) {
            const Matrix<T> column = weights_.from(0, lane);
            const Vec<T> peak = highest(column, length_, Vec<T>(kLowest<T>));
            store(peak_ + lane, peak);
            Vec<T> total(0);  // in parts, or the diagonal's weight would round each of the others
            for (Index key = 0; key < length_; key += kTileKeys) {
                const Matrix<T> some = column.from(key);
                total = total + exponentiate(some, smaller(length_ - key, kTileKeys), peak, some);
            }
            store(total_ + lane, total);
        }
        if (!has_usable_totals()) return false;
        std::memcpy(call.peak.data, peak_, length_ * sizeof(T));
        std::memcpy(call.total.data, total_, length_ * sizeof(T));
        for (Index i = 0; i < lanes_; i += kLanes<T>)
            store(total_ + i, reciprocal(load(total_ + i)));
        sum_over_tokens(transposed(weights_), values_);
        write(call.out, [per_total = total_](Index i) { return per_total[i]; }, 0);
        return true;
    }

    // It puts the sum of the queries' and keys' gradients in `d_k`, and sets `d_v` or `adds` to it.
    bool backward(const PairwiseCall& call, bool adds) const {
        if (!is_usable_ || !read(call.cotangent, d_out_)) return false;
        for (Index i = 0; i < lanes_; ++i) {
            peak_[i] = i < length_ ? element<T>(call.peak, 0, 0, i) : 0;
            total_[i] = i < length_ ? element<T>(call.total, 0, 0, i) : 1;
        }
        if (!has_usable_totals() || !find_logits(call)) return false;
        transpose(d_out_, lanes_, d_out_.stride, columns_);
        multiply(d_weights_, plain(values_), columns_, length_, features_, lanes_);
        d_weights_.from(length_).clear(lanes_ - length_);
        for (Index lane = 0; lane < lanes_; lane += kLanes<T>) pull(lane);
        add_mirror_image(d_weights_);
        sum_over_tokens(plain(d_weights_), keys_);
        write(call.d_k, Always<T>{T(call.scale)}, 0);
        sum_over_tokens(plain(weights_), d_out_);
        write(call.d_v, Always<T>{1}, adds ? length_ : 0);
        return true;
    }

private:
    Matrix<T> take_rows(Scratch& scratch) const {
        return take_matrix<T>(scratch, lanes_, features_);
    }
    // With an odd number of cache lines to a row, a column is spread over the whole cache.
    Matrix<T> take_columns(Scratch& scratch, Index rows) const {
        const Index stride = ((lanes_ + kStrip<T> - 1) / kStrip<T> | 1) * kStrip<T>;
        return take_matrix<T>(scratch, rows, stride);
    }

    bool read(const Data& x, Matrix<T> to) const {
        read_rows(Source<T>(x, 0, 0, features_), length_, InOrder{0}, {}, T(1), to);
        to.from(length_).clear(lanes_ - length_);
        return is_finite(to, length_);
    }
    template <class Scale>
    void write(const Array& to, Scale scale, Index first_new) const {
        write_rows(sums_, length_, InOrder{0}, {}, scale, Strided<T>(to, 0, 0, features_),
                   first_new);
    }

    bool has_usable_totals() const {
        for (Index i = 0; i < lanes_; i += kLanes<T>) {
            const Vec<T> total = load(total_ + i);
            if (any_lane((total * Vec<T>(0)).raw != 0) || any_lane(total.raw == 0)) return false;
        }
        return true;
    }

    // A row for each key, and a lane for each query.
    bool find_logits(const PairwiseCall& call) const {
        allow_interruption();
        if (!read(call.k, keys_)) return false;
        transpose(keys_, lanes_, keys_.stride, columns_);
        for (Index d = 0; d < features_; ++d) scale_row(columns_[d], lanes_, T(call.scale));
        weights_.from(length_).clear(lanes_ - length_);
        for (Index lane = 0; lane < lanes_; lane += 2 * kLanes<T>) {
            const Index some = smaller(2 * kLanes<T>, lanes_ - lane), next = lane + some;
            multiply(weights_.from(lane, lane), plain(keys_.from(lane)), columns_.from(0, lane),
                     length_ - lane, features_, some);
            transpose(weights_.from(next, lane), lanes_ - next, some, weights_.from(lane, next));
        }
        return true;
    }

    // Logits become weights, and d_weights the logits' gradients. The mean comes from these very
    // numbers, so that a query's gradients add up to zero.
    ARRAYATTN_LOOP void pull(Index lane) const {
        const Matrix<T> weights = weights_.from(0, lane), d_weights = d_weights_.from(0, lane);
        const Vec<T> peak = load(peak_ + lane), per_total = reciprocal(load(total_ + lane));
        const Index keys = length_;
        Vec<T> mean(0);
        sweep<Wide<T>>(0, keys, [&](auto v, Index i) {
            using V = decltype(v);
            const V weight = weight_under(peak, weights.template get<V>(i)) * V(per_total);
            weights.set(i, 0, weight);
            mean = mean + fold<Sum>(weight * d_weights.template get<V>(i));
        });
        for (Index i = 0; i < keys; ++i)
            store(d_weights[i], load(weights[i]) * (load(d_weights[i]) - mean));
    }

    ARRAYATTN_LOOP void add_mirror_image(Matrix<T> x) const {
        const Index size = lanes_;
        for (Index i = 0; i < size; i += kLanes<T>) {
            for (Index j = i; j < size; j += kLanes<T>) {
                Vec<T> square[kLanes<T>];
                ARRAYATTN_UNROLL
                for (int l = 0; l < kLanes<T>; ++l) square[l] = load(x[j + l] + i);
                transpose_square(square);
                ARRAYATTN_UNROLL
                for (int l = 0; l < kLanes<T>; ++l) {
                    store(x[i + l] + j, square[l] = square[l] + load(x[i + l] + j));
                }
                transpose_square(square);
                ARRAYATTN_UNROLL
                for (int l = 0; l < kLanes<T>; ++l) store(x[j + l] + i, square[l]);
            }
        }
    }

    // Into `sums_`, so few of the tokens at a time that they stay in the nearest cache.
    void sum_over_tokens(Factor<T> factors, Matrix<T> tokens) const {
        const Index parts = (length_ + kTileKeys - 1) / kTileKeys;
        for (Index part = 0; part < parts; ++part) {
            const Index first = length_ * part / parts, end = length_ * (part + 1) / parts;
            multiply(sums_, {factors.data + first * factors.step, factors.stride, factors.step},
                     tokens.from(first), length_, end - first, sums_.stride,
                     part ? Into::kAdd : Into::kSet);
        }
    }

    const Index length_, features_, lanes_;
    Matrix<T> keys_{}, values_{}, d_out_{}, sums_{}, columns_{}, weights_{}, d_weights_{};
    T *peak_ = nullptr, *total_ = nullptr;
    bool is_usable_ = false;
};

}  // namespace
}  // namespace arrayattn
