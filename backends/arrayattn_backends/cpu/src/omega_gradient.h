// The gradient of the rotation's frequencies.
//
// A row x that was turned by its time t gives d omega = t (dx.real x.imag - dx.imag x.real). Only
// differences of times matter, so the sum over rows cancels, and badly if times are large. Each
// block of queries therefore counts times from its own middle, and takes its own share of the keys'
// gradients. Even that cancels if the pairs that matter are much closer than the block is long,
// which only the sums themselves can show. Then a further product weighs each pair by its own lag.
#pragma once

#include "pairwise_block.h"

namespace arrayattn {
namespace {

template <class T>
class OmegaGradient {
public:
    OmegaGradient(const Head<T>& head, const Block<T>& block, Scratch& scratch)
        : head_(head),
          block_(block),
          share_(take_matrix<T>(scratch, kTileKeys, head.width)),
          lagged_(take_matrix<T>(scratch, kTileKeys, kBlock<T>)),
          block_sum_(take_matrix<T>(scratch, 1, head.width)),
          piece_sum_(take<double>(scratch, head.width)),
          task_sum_(piece_sum_ + head.width / 2) {}

    void start_task() const {
        for (Index c = 0; c < head_.width / 2; ++c) task_sum_[c] = 0;
    }

    void start_piece(bool by_pairs) {
        for (Index c = 0; c < head_.width / 2; ++c) piece_sum_[c] = 0;
        by_pairs_ = by_pairs, size_of_terms_ = size_of_sums_ = 0;
    }

    void start_block() {
        block_sum_.clear(1);
        for (Index i = 0; i < block_.lanes; ++i) {
            query_times_[i] = head_.query_time(block_.query(i));
        }
        origin_ = query_times_[block_.count / 2];
    }

    // For the block's queries; or for its output, with the two arguments exchanged, because the
    // output turns the other way.
    void add_queries(Matrix<T> d_x, Matrix<T> x) {
        if (by_pairs_) return;
        const auto time = [&](Index i) { return query_times_[i] - origin_; };
        size_of_terms_ += add_rows<false>(d_x, x, block_.count, time, {});
    }

    // For a tile's keys or values x. Also adds the block's share to d_x, which is the sum over its
    // queries of `factors` times `rows`.
    void add_keys(const Tile& tile, Matrix<T> d_x, Matrix<T> x, Matrix<T> factors,
                  const Tokens<T>& rows) const {
        const Index keys = tile.keys();
        const Products<T>& products = block_.products;
        if (!by_pairs_) {
            T times[kTileKeys];
            for (Index j = 0; j < keys; ++j) times[j] = head_.key_time(tile.begin + j) - origin_;
            products.sum_over_queries(tile, factors, rows, share_, Into::kSet,
                                      ahead(d_x, keys, head_.width), ahead(x, keys, head_.width));
            add_rows<true>(share_, x, keys, [&](Index j) { return times[j]; }, d_x);
            return;
        }
        for (Index j = 0; j < keys; ++j) {
            const Vec<double> time(head_.key_time(tile.begin + j));
            for (Index i = tile.first_lane; i < tile.end_lane; i += kLanes<T>) {
                const auto lead = [&](Index l) { return time - load(query_times_ + i + l); };
                store(lagged_[j] + i, load(factors[j] + i) * narrowed<T>(lead));
            }
        }
        products.sum_over_queries(tile, lagged_, rows, share_, Into::kSet);
        add_rows<false>(share_, x, keys, [](Index) { return 1; }, {});
        products.sum_over_queries(tile, factors, rows, d_x, Into::kAdd);
    }

    // False if the piece's sums so far have lost too many digits.
    bool finish_block() {
        for (Index c = 0; c < head_.width; c += 2) {
            piece_sum_[c / 2] += block_sum_.data[c];
            size_of_sums_ += __builtin_fabs(block_sum_.data[c]);
        }
        return by_pairs_ || size_of_terms_ - kMostCancellation * size_of_sums_ <= 0;
    }

    void finish_piece() const {
        for (Index c = 0; c < head_.width / 2; ++c) task_sum_[c] += piece_sum_[c];
    }

    void finish_task() const {
        for (Index c = 0; c < head_.call.shape.width / 2; ++c) {
            head_.of_token(head_.call.d_omega, c) += task_sum_[c];
        }
    }

private:
    static constexpr double kMostCancellation = kIsDouble<T> ? 1e5 : 256;

    // With Keep, d_x is also added to `kept`. Otherwise it gives the sum of the terms' sizes.
    template <bool Keep, class Time>
    ARRAYATTN_LOOP T add_rows(Matrix<T> d_x, Matrix<T> x, Index rows, Time time,
                              Matrix<T> kept) const {
        Vec<T> size(0);
        for (Index c = 0; c < head_.width; c += kLanes<T>) {
            Vec<T> sum(0);
            for (Index i = 0; i < rows; ++i) {
                const Vec<T> parts = load(x[i] + c), d_parts = load(d_x[i] + c);
                const Vec<T> products = d_parts * shuffle<Neighbours>(parts, parts);
                sum = sum + (products - shuffle<Neighbours>(products, products)) * Vec<T>(time(i));
                if (Keep) add_to(kept[i] + c, d_parts);
                if (!Keep) size = size + magnitude(products * Vec<T>(time(i)));
            }
            add_to(block_sum_.data + c, sum);
        }
        return Keep ? 0 : reduce<Sum>(size);
    }

    const Head<T>& head_;
    const Block<T>& block_;
    const Matrix<T> share_, lagged_, block_sum_;
    double *const piece_sum_, *const task_sum_;
    double size_of_terms_, size_of_sums_, origin_, query_times_[kBlock<T>];
    bool by_pairs_;
};

}  // namespace
}  // namespace arrayattn
