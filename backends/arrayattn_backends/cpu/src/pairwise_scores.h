// From a tile's dot products to its logits and weights, a vector of queries at a time.
#pragma once

#include "pairwise_block.h"

namespace arrayattn {
namespace {

template <class T>
ARRAYATTN_LOOP Vec<T> highest(Matrix<T> logits, Index rows, Vec<T> peak) {
    sweep<Wide<T>>(0, rows, [&](auto v, Index i) {
        peak = larger(fold<Maximum>(logits.template get<decltype(v)>(i)), peak);
    });
    return peak;
}

// Gives the sum of the probabilities.
template <class T>
ARRAYATTN_LOOP Vec<T> exponentiate(Matrix<T> logits, Index rows, Vec<T> peak,
                                   Matrix<T> probabilities) {
    Vec<T> total(0);
    sweep<Wide<T>>(0, rows, [&](auto v, Index i) {
        using V = decltype(v);
        const V probability = exp_of(logits.template get<V>(i) - V(peak));
        total = total + fold<Sum>(probability);
        probabilities.set(i, 0, probability);
    });
    return total;
}

// The weight of a logit, before division by the total.
template <class V, class T>
ARRAYATTN_INLINE V weight_under(Vec<T> peak, V logit) {
    return exp_of(smaller(V(0), logit - V(peak)));
}

template <class T>
class Scores {
public:
    Scores(Head<T>& head, Block<T>& block, Scratch& scratch)
        : head_(head),
          block_(block),
          rule_(head.rule),
          program_(head.rule.program),
          far_(head.call, head.call.far_program ? *head.call.far_program : kNoProgram, scratch) {
        for (int place = 0; place < program_.operand_count; ++place) {
            has_pair_operands_ |= program_.operands[place].kind == kPair;
        }
    }

    // Leaves the softmax's peak and total in the block, and calls use(tile) on each tile of
    // weights.
    template <class Use>
    void stream_softmax(Use use) {
        T peak, total;
        head_.seed_softmax(peak, total);
        for (Index lane = 0; lane < block_.lanes; lane += kLanes<T>) {
            store(block_.peak + lane, Vec<T>(peak)), store(block_.total + lane, Vec<T>(total));
        }
        for_each_far_logit([&](Evaluator<T>&, Index lane, Vec<T> count, Vec<T> logit) {
            store(block_.peak + lane, select(Vec<T>(0) < count, logit, Vec<T>(kLowest<T>)));
            store(block_.total + lane, count);
        });
        block_.for_each_tile([&](const Tile& tile) {
            start_tile(tile);
            for (Index lane = tile.first_lane; lane < tile.end_lane; lane += kLanes<T>) {
                weigh(tile, lane);
            }
            head_.fetcher.step();
            use(tile);
        });
    }

    // The far keys of each query share one logit.
    template <class Use>
    void for_each_far_logit(Use use) {
        if (!head_.has_far_keys) return;
        far_.set_head(head_.item, head_.head);
        block_.hoist(far_);
        for (Index lane = 0; lane < block_.lanes; lane += kLanes<T>) {
            Vec<T> dot(0);
            far_.use_lane(lane), far_.use(kDots, as_matrix(&dot));
            far_.run(kLogit, 1);
            const T* const counts = head_.far_count + (block_.begin - head_.begin) + lane;
            use(far_, lane, load_first(counts, 1, block_.count - lane, T(0)),
                load(far_.slot(kProbabilities)));
        }
    }

    // Gives every lane the terms of the tile's keys, and brings those of its lags near.
    ARRAYATTN_LOOP void start_tile(const Tile& tile) {
        const Bank<T> from = head_.key_terms, to = rule_.own(kKey);
        for (int slot = 0; slot < program_.sizes.floats[kKey]; ++slot) {
            const T* const terms = from.floats + slot * from.stride + tile.begin;
            T* const spread = to.floats + slot * kSlot<T>;
            for (Index i = 0; i < tile.keys(); ++i) store(spread + i * kLanes<T>, Vec<T>(terms[i]));
        }
        for (int slot = 0; slot < program_.sizes.ints[kKey]; ++slot) {
            const Index* const terms = from.ints + slot * from.stride + tile.begin;
            Index* const spread = to.ints + slot * kSlot<T>;
            for (Index i = 0; i < tile.keys(); ++i)
                store(spread + i * kLanes<T>, Ints<T>(terms[i]));
        }
        if (!rule_.has_terms(kLag) || head_.has_gaps(tile)) return;
        const Index least =
            head_.start + block_.begin + tile.first_lane - head_.position[tile.end - 1];
        const Index first = least - head_.tabled.begin - kRowsTogether;
        const Index vectors = padded<T>(kRowsTogether + tile.keys() + tile.lanes()) / kLanes<T>;
        copy_lags(vectors, [=](Index i) { return first + i * kLanes<T>; });
    }

    // Both passes get their logits here, bit for bit. If a logit is large, the least difference
    // would change its weight.
    ARRAYATTN_INLINE Matrix<T> logits(const Tile& tile, Index lane) {
        Matrix<T> found = block_.scores.from(0, lane);
        rule_.use(kDots, found), rule_.use_lane(lane);
        if (rule_.has_terms(kLag)) give_lags(tile, lane);
        if (program_.reads_time_lag) give_time_lags(tile, lane);
        if (has_pair_operands_) give_pair_operands(tile, lane);
        if (!program_.logit_is_dot)
            rule_.run(kLogit, tile.keys()), found = rule_.rows(kProbabilities);
        block_.hide(tile, lane, found);
        return found;
    }

    // Multiplies by dropout's factors, and leaves them in `kept` if that is given.
    ARRAYATTN_LOOP void drop(const Tile& tile, Index lane, Matrix<T> x,
                             Vec<T>* kept = nullptr) const {
        const Dropout<T> dropout(head_);
        const std::uint32_t* const of_keys = head_.key_hashes + tile.begin;
        for (Index i = 0; i < tile.keys(); ++i) {
            const Vec<T> factors = dropout.factors(block_.hashes + lane, of_keys[i]);
            store(x[i], load(x[i]) * factors);
            if (kept) kept[i] = factors;
        }
    }

private:
    static constexpr Program kNoProgram{};

    // One step of the streaming softmax. The dots become weights, and `rescale` says what the
    // output so far is worth under the new peak.
    ARRAYATTN_LOOP void weigh(const Tile& tile, Index lane) {
        head_.fetcher.step();
        const Matrix<T> found = logits(tile, lane), weights = block_.scores.from(0, lane);
        if (head_.has_spoiled_keys && program_.softmax) spoil(tile, lane, found, -kInfinity);
        const Vec<T> old_peak = load(block_.peak + lane),
                     peak = highest(found, tile.keys(), old_peak);
        const Vec<T> rescale = exp_of(old_peak - peak);
        const Matrix<T> probabilities = program_.has_gain ? rule_.rows(kProbabilities) : weights;
        const Vec<T> total = exponentiate(found, tile.keys(), peak, probabilities);
        store(block_.peak + lane, peak);
        store(block_.rescale + lane, rescale);
        store(block_.total + lane, load(block_.total + lane) * rescale + total);
        if (program_.has_gain) rule_.run(kWeight, tile.keys());
        if (head_.has_spoiled_keys && !program_.softmax) spoil(tile, lane, weights, 0);
        if (head_.call.dropout_rate) drop(tile, lane, weights);
    }

    // Gives a total of NaN to the queries for which a spoiled key's entry is not `hidden`.
    __attribute__((noinline)) void spoil(const Tile& tile, Index lane, Matrix<T> x, T hidden) {
        for (Index i = 0; i < tile.keys(); ++i) {
            for (Index l = 0; head_.is_spoiled[tile.begin + i] && l < kLanes<T>; ++l) {
                if (x[i][l] != hidden) block_.total[lane + l] = kNan;
            }
        }
    }

    // From one key to the next the lags of a vector of queries move by one place, unless keys are
    // missing in between.
    ARRAYATTN_INLINE void give_lags(const Tile& tile, Index lane) {
        if (!head_.has_gaps(tile)) {
            const Index first = kRowsTogether + tile.keys() - 1 + lane - tile.first_lane;
            return rule_.use(kLag, shifted(rule_.own(kLag), first, -1));
        }
        const Index column = head_.start + block_.begin + lane - head_.tabled.begin;
        copy_lags(tile.keys(),
                  [=, at = head_.position + tile.begin](Index i) { return column - at[i]; });
        rule_.use(kLag, rule_.own(kLag));
    }

    // Row i of each of the rule's lag terms comes from column(i) of the head's table.
    template <class Column>
    ARRAYATTN_LOOP void copy_lags(Index rows, Column column) const {
        const Bank<T> from = head_.lag_terms, to = rule_.own(kLag);
        for (int slot = 0; slot < program_.sizes.floats[kLag]; ++slot) {
            const T* const terms = from.floats + slot * from.stride;
            T* const near = to.floats + slot * kSlot<T>;
            for (Index i = 0; i < rows; ++i) store(near + i * kLanes<T>, load(terms + column(i)));
        }
        for (int slot = 0; slot < program_.sizes.ints[kLag]; ++slot) {
            const Index* const terms = from.ints + slot * from.stride;
            Index* const near = to.ints + slot * kSlot<T>;
            for (Index i = 0; i < rows; ++i)
                store(near + i * kLanes<T>, Ints<T>::from(terms + column(i)));
        }
    }

    ARRAYATTN_LOOP void give_time_lags(const Tile& tile, Index lane) const {
        const Vec<T> high = load(block_.times.high + lane), low = load(block_.times.low + lane);
        const SplitTimes<T> keys = head_.key_times;
        const Matrix<T> lags = rule_.rows(kGiven);
        for (Index i = 0, j = tile.begin; j < tile.end; ++i, ++j) {
            store(lags[i], (high - Vec<T>(keys.high[j])) + (low - Vec<T>(keys.low[j])));
        }
    }

    __attribute__((noinline)) void give_pair_operands(const Tile& tile, Index lane) const {
        const Index* const position = head_.position + tile.begin;
        for (int place = 0; place < program_.operand_count; ++place) {
            const auto [kind, type] = program_.operands[place];
            if (kind != kPair) continue;
            const Array& x = head_.call.operands[place].values;
            if (type == kFloat && x.stride[3] == 1 && !head_.has_gaps(tile)) {
                transpose_pairs(x, tile, lane, rule_.rows(kGiven, 1 + place));
                continue;
            }
            Index rows[kLanes<T>];
            for (Index l = 0; l < kLanes<T>; ++l) rows[l] = block_.query(lane + l) * x.stride[2];
            rule_.gather_operand(place, tile.keys() * kLanes<T>,
                                 [&, step = x.stride[3]](std::size_t i) {
                                     return rows[i % kLanes<T>] + position[i / kLanes<T>] * step;
                                 });
        }
    }

    // Each query's row is a stream of its own, which is more than the processor follows by itself.
    ARRAYATTN_LOOP void transpose_pairs(const Array& x, const Tile& tile, Index lane,
                                        Matrix<T> to) const {
        const T* const start = &element<T>(x, head_.item, head_.head) + head_.position[tile.begin];
        for (Index i = 0; i < tile.keys(); i += kLanes<T>) {
            Vec<T> square[kLanes<T>];
            ARRAYATTN_UNROLL
            for (int l = 0; l < kLanes<T>; ++l) {
                const T* const from = start + block_.query(lane + l) * x.stride[2] + i;
                __builtin_prefetch(from + 2 * kTileKeys, 0, 2);
                square[l] = load_first(from, 1, tile.keys() - i, T(0));
            }
            transpose_square(square);
            ARRAYATTN_UNROLL
            for (int l = 0; l < kLanes<T>; ++l) store(to[i + l], square[l]);
        }
    }

    Head<T>& head_;
    Block<T>& block_;
    Evaluator<T>& rule_;
    const Program& program_;
    Evaluator<T> far_;
    bool has_pair_operands_ = false;
};

}  // namespace
}  // namespace arrayattn
