// The gradient of RFA's frequencies.
//
// A row x that was turned by its time t gives d omega = t (dx.real x.imag - dx.imag x.real). Only
// differences of times matter, so the sum over rows cancels, and badly if times are large. Each
// block of queries therefore counts times from its own middle, and takes its own share of the keys'
// gradients. Where even that cancels, a further product weighs each pair by its own lag.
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
          sum_(take<double>(scratch, head.width)) {}

    void start_task() {
        for (Index c = 0; c < head_.width; ++c) sum_[c] = 0;
        // About the longest lag at which pairs still have weight.
        reach_ = head_.noise.mu > 0 ? 1 / double(head_.noise.mu) : kInfinity;
        const Index keys = head_.end_key - head_.begin_key;
        if (keys == 0) return;
        const double span = head_.key_time(head_.end_key - 1) - head_.key_time(head_.begin_key);
        const double window =
            __builtin_fabs(span) / keys * (head_.call.left + head_.call.right + 1);
        if (window < reach_) reach_ = window;
    }

    void start_block() {
        block_sum_.clear(1);
        origin_ = head_.query_time(block_.begin + block_.count / 2);
        by_pairs_ = false;
        for (Index i = 0; i < block_.count; ++i) {
            query_times_[i] = head_.query_time(block_.begin + i) - origin_;
            by_pairs_ |= __builtin_fabs(query_times_[i]) > kMostCancellation * reach_;
        }
    }

    // For the block's queries; or for its output, with the two arguments exchanged, because the
    // output turns the other way.
    void add_queries(Matrix<T> d_x, Matrix<T> x) const {
        if (by_pairs_) return;
        add_rows<false>(d_x, x, block_.count, [&](Index i) { return query_times_[i]; }, {});
    }

    // For a tile's keys or values x. Also does d_x += factors rows, which is the block's share.
    void add_keys(Tile tile, Matrix<T> d_x, Matrix<T> x, Matrix<T> factors, Matrix<T> rows) const {
        const Index keys = tile.end - tile.begin, lane = tile.first_lane;
        const Index queries = smaller(tile.end_lane, block_.count) - lane;
        const auto time = [&](Index j) { return head_.key_time(tile.begin + j) - origin_; };
        if (!by_pairs_) {
            T times[kTileKeys];
            for (Index j = 0; j < keys; ++j) times[j] = time(j);
            multiply(share_, plain(factors), rows, keys, queries, head_.width, Into::kSet,
                     ahead(d_x, keys, head_.width), ahead(x, keys, head_.width));
            return add_rows<true>(share_, x, keys, [&](Index j) { return times[j]; }, d_x);
        }
        for (Index j = 0; j < keys; ++j) {
            const double key_time = time(j);
            for (Index i = 0; i < queries; ++i) {
                lagged_[j][i] = factors[j][i] * T(key_time - query_times_[lane + i]);
            }
        }
        multiply(share_, plain(lagged_), rows, keys, queries, head_.width);
        add_rows<false>(share_, x, keys, [](Index) { return 1; }, {});
        multiply(d_x, plain(factors), rows, keys, queries, head_.width, Into::kAdd);
    }

    void finish_block() const {
        for (Index c = 0; c < head_.width; c += 2) sum_[c] += block_sum_.data[c];
    }

    double of_channel(Index channel) const { return sum_[2 * channel]; }

private:
    static constexpr double kMostCancellation = kIsDouble<T> ? 1e4 : 16;

    // With Keep, d_x is also added to `kept`.
    template <bool Keep, class Time>
    ARRAYATTN_LOOP void add_rows(Matrix<T> d_x, Matrix<T> x, Index rows, Time time,
                                 Matrix<T> kept) const {
        for (Index c = 0; c < head_.width; c += kLanes<T>) {
            Vec<T> sum(0);
            for (Index i = 0; i < rows; ++i) {
                const Vec<T> parts = load(x[i] + c), d_parts = load(d_x[i] + c);
                const Vec<T> products = d_parts * shuffle<Neighbours>(parts, parts);
                sum = sum + (products - shuffle<Neighbours>(products, products)) * Vec<T>(time(i));
                if (Keep) add_to(kept[i] + c, d_parts);
            }
            add_to(block_sum_.data + c, sum);
        }
    }

    const Head<T>& head_;
    const Block<T>& block_;
    const Matrix<T> share_, lagged_, block_sum_;
    double* const sum_;
    double reach_, origin_, query_times_[kBlock<T>];
    bool by_pairs_;
};

}  // namespace
}  // namespace arrayattn
