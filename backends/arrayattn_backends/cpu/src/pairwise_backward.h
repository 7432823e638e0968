// The pairwise engine, backward. Each tile's weights are computed again from the saved peak.
#pragma once

#include "leaf_gradients.h"
#include "omega_gradient.h"
#include "pairwise_scores.h"

namespace arrayattn {
namespace {

template <class T>
class PairwiseBackward {
public:
    PairwiseBackward(const PairwisePlan& plan, Scratch& scratch)
        : plan_(plan),
          call_(*plan.call),
          wants_omega_(call_.d_omega.data),
          needs_q_(call_.d_q.data || wants_omega_),
          needs_k_(call_.d_k.data || wants_omega_),
          needs_v_(call_.d_v.data || (wants_omega_ && call_.rotate_values)),
          head_(call_, scratch),
          block_(head_, scratch),
          scores_(head_, block_, scratch),
          leaves_(head_, block_, scratch),
          d_out_(call_, scratch, kBlock<T>, call_.shape.value_width, kBlockOfQueries),
          d_weights_(take_matrix<T>(scratch, kTileKeys, kBlock<T>)),
          out_(take_matrix<T>(scratch, kBlock<T>, head_.value_width)),
          d_q_(take_matrix<T>(scratch, kBlock<T>, head_.width)),
          d_q_columns_(take_matrix<T>(scratch, head_.width, kBlock<T>)),
          d_k_(take_matrix<T>(scratch, needs_k_ ? call_.shape.keys : 0, head_.width)),
          d_v_(take_matrix<T>(scratch, needs_v_ ? call_.shape.keys : 0, head_.value_width)),
          d_omega_(head_, block_, scratch) {}

    void run(Index claim) {
        head_.for_each_task(plan_, claim, [&](Index number) { run_task(number); });
    }

private:
    // Tasks add their shares of a gradient in order, which keeps the result repeatable.
    void run_task(Index number) {
        PairwiseTask& task = plan_.tasks[number];
        if (call_.shares_pair_gradient && number >= plan_.runs) {
            wait_until_finished(plan_.tasks[number - plan_.runs].finished);
        }
        leaves_.start_task();
        if (wants_omega_) d_omega_.start_task();
        for_each_piece(call_, task, [&](const Piece& piece) {
            head_.take_piece(piece);
            // A dense gradient is added as it is found, so there can be no second try.
            if (!pull_blocks(leaves_.any_dense)) pull_blocks(true);
            if (piece.begin == task.begin && task.begin > 0) {
                wait_until_finished(plan_.tasks[number - 1].finished);
            }
            write_keys();
            leaves_.finish_piece();
            if (wants_omega_) d_omega_.finish_piece();
        });
        leaves_.finish_task();
        if (wants_omega_) d_omega_.finish_task();
        mark_finished(task.finished);
    }

    // Gives up, with false, if omega's gradient turns out to need the slower sum by pairs.
    bool pull_blocks(bool by_pairs) {
        head_.template for_each_chunk<kBlock<T>>([&](Span some) {
            if (needs_k_) d_k_.from(some.begin).clear(some.end - some.begin);
            if (needs_v_) d_v_.from(some.begin).clear(some.end - some.begin);
        });
        leaves_.start_piece();
        if (wants_omega_) d_omega_.start_piece(by_pairs);

        for (Index first = head_.begin; first < head_.end; first += block_.count) {
            block_.start(first);
            if (wants_omega_) d_omega_.start_block();
            read_statistics();
            read_cotangent();
            head_.fetcher.step();
            pull_block();
            write_queries();
            if (wants_omega_ && !d_omega_.finish_block()) return false;
        }
        return true;
    }

    void read_statistics() {
        // Going forward, few queries were summed in another order, and so to other logits.
        if (has_few_queries<T>(call_) && call_.program->softmax) {
            scores_.stream_softmax([](const Tile&) {});
        } else {
            read_lanes(call_.peak, block_.peak), read_lanes(call_.total, block_.total);
        }
        for (Index lane = 0; lane < block_.lanes; lane += kLanes<T>) {
            const Vec<T> total = load(block_.total + lane);
            store(per_total_ + lane, unless_zero(total, reciprocal(total)));
        }
    }

    void read_lanes(const Array& x, T* to) const {
        for (Index lane = 0; lane < block_.lanes; lane += kLanes<T>) {
            const T* const from = &head_.of_token(x, block_.begin + lane);
            store(to + lane, load_first(from, x.stride[2], block_.count - lane, T(0)));
        }
    }

    void read_cotangent() {
        const Index count = block_.count, lanes = block_.lanes;
        const Source<T> out({call_.out, Format::kWorking}, head_.item, head_.head, d_out_.width);
        const Source<T> cotangent(call_.cotangent, head_.item, head_.head, d_out_.width);
        const Turning<T> turning = head_.query_turning(call_.rotate_values);
        read_rows(out, count, InOrder{block_.begin}, turning, T(1), out_);
        read_rows(cotangent, count, InOrder{block_.begin}, turning, T(1), d_out_.rows);
        clear_empty_rows(d_out_.rows);
        if (count < lanes) d_out_.rows.from(count).clear(lanes - count);
        if (call_.rotate_values) d_out_.round({0, count});

        dot_rows(d_out_.rows, out_, count, head_.value_width, mean_);
        for (Index i = 0; call_.d_lse.data && i < count; ++i) {
            if (block_.total[i] != 0) mean_[i] -= head_.of_token(call_.d_lse, block_.begin + i);
        }
        has_spoiled_rows_ = block_.has_spoiled_queries || !is_finite(Matrix<T>{mean_, lanes}, 1) ||
                            !is_finite(Matrix<T>{block_.total, lanes}, 1);
        if (has_spoiled_rows_) clear_spoiled_rows();
        if (!call_.program->softmax) Matrix<T>{mean_, kBlock<T>}.clear(1);
        d_out_.prepare_dots({0, lanes}), d_out_.prepare_sums({0, lanes});
        if (wants_omega_ && call_.rotate_values) d_omega_.add_queries(out_, d_out_.rows);
    }

    // A row that is not finite gives NaN to the keys that it counts, and nothing to the others. If
    // its cotangent is zero, it gives nothing to any.
    __attribute__((noinline)) void clear_spoiled_rows() {
        for (Index i = 0; i < block_.lanes; ++i) {
            rows_[i] = Row::kSound;
            if (i >= block_.count) continue;
            const bool spoiled_query = block_.has_spoiled_queries && block_.is_spoiled[i];
            if (!spoiled_query && __builtin_isfinite(mean_[i] + block_.total[i])) continue;
            const bool unused =
                is_zero(d_out_.rows[i], head_.value_width) &&
                (!call_.d_lse.data || head_.of_token(call_.d_lse, block_.begin + i) == 0);
            rows_[i] = unused || block_.total[i] == 0 ? Row::kUnused : Row::kSpoiled;
            d_out_.rows.from(i).clear(1), out_.from(i).clear(1);
            block_.total[i] = rows_[i] == Row::kSpoiled;
            block_.peak[i] = per_total_[i] = mean_[i] = 0;
        }
    }

    void pull_block() {
        const bool needs_d_weights = needs_q_ || needs_k_ || leaves_.any;
        d_q_columns_.clear(head_.width);
        leaves_.clear_sums(head_.rule);
        scores_.for_each_far_logit([&](Evaluator<T>& far, Index lane, Vec<T> count, Vec<T> logit) {
            if (lane == 0) leaves_.clear_sums(far);
            const Vec<T> probability =
                weight_under(load(block_.peak + lane), logit) * load(per_total_ + lane);
            Vec<T> d_weight(0);
            store(far.slot(kProbabilities), unless_zero(count, count * probability));
            far.use(kDWeights, as_matrix(&d_weight)), far.use(kMeans, Matrix<T>{mean_ + lane, 0});
            far.run(kPull, 1);
            leaves_.add_far(far, lane);
        });
        block_.for_each_tile([&](const Tile& tile) {
            if (needs_d_weights) block_.products.dots(tile, head_.v, d_out_, d_weights_);
            scores_.start_tile(tile);
            for (Index lane = tile.first_lane; lane < tile.end_lane; lane += kLanes<T>)
                pull(tile, lane);
            block_.scale_late(tile, d_weights_);
            if (needs_v_)
                add_to_keys(tile, d_v_, head_.v, block_.scores, d_out_, call_.rotate_values);
            if (needs_k_) add_to_keys(tile, d_k_, head_.k, d_weights_, block_.q, true);
            if (needs_q_) block_.products.sum_over_keys(tile, d_weights_, head_.k, d_q_columns_);
        });
    }

    // Turns dots into weights, and d_weights into the dots' gradients, for the queries at `lane`.
    ARRAYATTN_LOOP void pull(const Tile& tile, Index lane) {
        Evaluator<T>& rule = head_.rule;
        head_.fetcher.step();
        const Matrix<T> logits = scores_.logits(tile, lane);
        const Matrix<T> probabilities = rule.rows(kProbabilities);
        const Vec<T> peak = load(block_.peak + lane), per_total = load(per_total_ + lane);
        const Matrix<T> weights = block_.scores.from(0, lane), d_weights = d_weights_.from(0, lane);
        if (has_spoiled_rows_) {
            normalise_with_care(tile, lane, logits, probabilities, d_weights);
        } else {
            sweep<Wide<T>>(0, tile.keys(), [&](auto v, Index i) {
                using V = decltype(v);
                const V weight = weight_under(peak, logits.template get<V>(i));
                probabilities.set(i, 0, weight * V(per_total));
            });
        }
        if (call_.dropout_rate) scores_.drop(tile, lane, d_weights, kept_);
        rule.use(kDWeights, d_weights), rule.use(kMeans, Matrix<T>{mean_ + lane, 0});
        rule.run(kPull, tile.keys());
        if (has_spoiled_rows_ && !call_.program->softmax)
            spoil_weights(tile, lane, weights, d_weights);
        for (Index i = 0; call_.dropout_rate && i < tile.keys(); ++i) {
            store(weights[i], load(weights[i]) * kept_[i]);
        }
        if (leaves_.any) leaves_.add_column(tile, lane);
    }

    __attribute__((noinline)) void normalise_with_care(const Tile& tile, Index lane,
                                                       Matrix<T> logits, Matrix<T> probabilities,
                                                       Matrix<T> d_weights) const {
        const Vec<T> peak = load(block_.peak + lane), per_total = load(per_total_ + lane);
        for (Index i = 0; i < tile.keys(); ++i) {
            const Vec<T> logit = load(logits[i]);
            store(probabilities[i], weight_under(peak, logit) * per_total);
            for (Index l = 0; l < kLanes<T>; ++l) {
                if (rows_[lane + l] == Row::kSound) continue;
                const bool counts = rows_[lane + l] == Row::kSpoiled && logit.raw[l] != -kInfinity;
                probabilities[i][l] = !counts ? 0 : call_.program->softmax ? kNan : 1;
                d_weights[i][l] = counts ? kNan : 0;
            }
        }
    }

    // Without a softmax, only its weight tells whether a pair counts.
    __attribute__((noinline)) void spoil_weights(const Tile& tile, Index lane, Matrix<T> weights,
                                                 Matrix<T> d_dots) const {
        for (Index l = 0; l < kLanes<T>; ++l) {
            for (Index i = 0; rows_[lane + l] == Row::kSpoiled && i < tile.keys(); ++i) {
                weights[i][l] = d_dots[i][l] = weights[i][l] == 0 ? 0 : kNan;
            }
        }
    }

    void add_to_keys(const Tile& tile, Matrix<T> d_x, const Tokens<T>& x, Matrix<T> factors,
                     const Tokens<T>& queries, bool rotated) {
        head_.fetcher.step();
        d_x = d_x.from(tile.begin);
        if (rotated && wants_omega_) {
            return d_omega_.add_keys(tile, d_x, x.rows.from(tile.begin), factors, queries);
        }
        block_.products.sum_over_queries(tile, factors, queries, d_x, Into::kAdd);
    }

    void write_queries() {
        head_.fetcher.step();
        transpose(d_q_columns_, head_.width, block_.lanes, d_q_);
        if (wants_omega_) d_omega_.add_queries(d_q_, block_.q.rows);
        leaves_.finish_block(d_q_);
        if (!call_.d_q.data) return;
        clear_empty_rows(d_q_);
        write_rows(d_q_, block_.count, InOrder{block_.begin}, head_.query_turning(),
                   Always<T>{block_.early_scale}, head_.like_q(call_.d_q));
    }

    // Those of queries that see no key, whatever they hold.
    void clear_empty_rows(Matrix<T> x) const {
        for (Index lane = 0; lane < block_.lanes; lane += kLanes<T>) {
            if (!any_lane(load(block_.total + lane).raw == 0)) continue;
            for (Index i = lane; i < lane + kLanes<T>; ++i) {
                if (block_.total[i] == 0) x.from(i).clear(1);
            }
        }
    }

    // A piece is the first to write the keys that no earlier query can see, and adds to the rest.
    void write_keys() {
        const Index first_new = end_of_sight(call_, head_.item, head_.begin);
        Index written = first_new;
        const auto clear_up_to = [&](Index position) {
            if (written < position) clear_keys(written, position - written);
            written = larger(written, position + 1);
        };
        head_.template for_each_chunk<kBlock<T>>([&](Span some) {
            const Index first = some.begin, count = some.end - first;
            const Listed at{head_.position + first};
            if (at(0) <= written && at(count - 1) - at(0) == count - 1) {
                written = larger(written, at(count - 1) + 1);
            } else {
                for (Index j = 0; j < count; ++j) clear_up_to(at(j));
            }
            leaves_.finish_keys(first, count, needs_k_ ? d_k_ : Matrix<T>{});
            if (call_.d_k.data) {
                write_rows(d_k_.from(first), count, at, head_.key_turning(), Always<T>{1},
                           head_.like_q(call_.d_k), first_new);
            }
            if (call_.d_v.data) {
                write_rows(d_v_.from(first), count, at, head_.key_turning(call_.rotate_values),
                           Always<T>{1}, head_.like_out(call_.d_v), first_new);
            }
        });
        clear_up_to(end_of_sight(call_, head_.item, head_.end));
    }

    void clear_keys(Index position, Index count) const {
        if (call_.d_k.data) head_.like_q(call_.d_k).as_matrix().from(position).clear(count);
        if (call_.d_v.data) head_.like_out(call_.d_v).as_matrix().from(position).clear(count);
    }

    const PairwisePlan& plan_;
    const PairwiseCall& call_;
    const bool wants_omega_, needs_q_, needs_k_, needs_v_;
    Head<T> head_;
    Block<T> block_;
    Scores<T> scores_;
    LeafGradients<T> leaves_;
    const Tokens<T> d_out_;
    const Matrix<T> d_weights_, out_, d_q_, d_q_columns_, d_k_, d_v_;
    OmegaGradient<T> d_omega_;
    alignas(64) T per_total_[kBlock<T>], mean_[kBlock<T>];
    Vec<T> kept_[kTileKeys];
    bool has_spoiled_rows_;
    enum class Row : char { kSound, kSpoiled, kUnused } rows_[kBlock<T>];  // only if there are any
};

}  // namespace
}  // namespace arrayattn
