// A block of queries, one to a lane, and the tiles of keys that it visits.
#pragma once

#include "dense_mask.h"

namespace arrayattn {
namespace {

template <class T>
class Block {
public:
    Index begin, count, lanes;  // the first query, how many, and that number padded

    // `scale` is the product of these two. The second multiplies the dots, where it would otherwise
    // make the queries round again.
    const T early_scale, late_scale;
    const Tokens<T> q;  // rotated
    const Products<T> products;
    const Matrix<T> scores;  // a row for each key of the tile
    const SplitTimes<T> times;
    alignas(64) T norm2[kBlock<T>], peak[kBlock<T>], total[kBlock<T>], rescale[kBlock<T>];
    alignas(64) std::uint32_t hashes[kBlock<T>];
    // Going forward a query reaches its own row alone, so these are for a backward pass.
    bool has_spoiled_queries, is_spoiled[kBlock<T>];

    Block(Head<T>& head, Scratch& scratch)
        : early_scale(scales_late(head.call) ? 1 : head.call.scale),
          late_scale(scales_late(head.call) ? head.call.scale : 1),
          q(head.call, scratch, kBlock<T>, head.call.shape.width, kBlockOfQueries),
          products(head.call, scratch),
          scores(take_matrix<T>(scratch, kTileKeys, kBlock<T>)),
          times(scratch, kBlock<T>),
          head_(head),
          mask_(head, scratch) {}

    // Takes the next queries of the head's piece, from `first` on.
    void start(Index first) {
        runs_ = head_.runs_of(first);
        const Index left = smaller(head_.end, runs_.end_query) - first;
        if (first > head_.begin || head_.call.first.data) allow_interruption();
        begin = first;
        count = smaller(left, kBlock<T>);
        // A last block of one strip would run at half speed, so the last two share.
        if (left > kBlock<T> && left <= kBlock<T> + kStrip<T>) count -= kStrip<T>;
        lanes = padded<T>(count);
        read_queries();
        head_.fetch_block(begin, begin + count);
        if (measured_ranges_ != head_.ranges_found || measured_begin_ != first) measure_strips();
        measured_ranges_ = head_.ranges_found, measured_begin_ = first;
        if (!head_.call.mask.data) return;
        const Span window = head_.windows(begin, begin + count), hull = runs_.hull;
        mask_.read(begin, count, {larger(window.begin, hull.begin), smaller(window.end, hull.end)});
    }

    // The query in a lane. Spare lanes repeat the last one, and see no key.
    Index query(Index lane) const { return begin + smaller(lane, count - 1); }

    void hoist(Evaluator<T>& rule) const {
        rule.hoist_tokens(kQuery, rule.own(kQuery), count, norm2,
                          [&](Index i) { return begin + i; });
    }

    // Calls visit(tile) for each tile, after putting its dot products in `scores`.
    template <class Visit>
    void for_each_tile(Visit visit) const {
        int passed[kStrips<T>] = {};  // the spans of each strip that end before the tile
        const auto key_from = head_.numbering();
        const Span* run = runs_.first;
        for (Index key = head_.begin_key, end = key, tiles = 0;; ++tiles) {
            for (; key >= end; ++run) {
                if (run == runs_.stop) return;
                key = larger(key, key_from(run->begin));
                end = smaller(head_.end_key, key_from(run->end));
            }
            if (tiles % 4 == 3) allow_interruption();
            Tile tile{key, end, lanes, 0, 0, 0};
            for (Index lane = 0; lane < lanes; lane += kStrip<T>) {
                const Strip& strip = strips_[lane / kStrip<T>];
                int& next = passed[lane / kStrip<T>];
                while (next < strip.spans && strip.any[next].end <= key) ++next;
                if (next == strip.spans) continue;
                const bool live = key >= strip.any[next].begin;
                tile.end = smaller(tile.end, live ? strip.any[next].end : strip.any[next].begin);
                if (!live) continue;
                tile.first_lane = smaller(tile.first_lane, lane);
                tile.end_lane = smaller(lane + kStrip<T>, lanes);
            }
            if (tile.end_lane > 0) tile.end = smaller(tile.end, key + kTileKeys);
            if (tile.end_lane > 0 && head_.call.mask.data) mask_.narrow(tile);
            if (tile.end_lane > 0) {
                tile.end_query = smaller(tile.end_lane, count);
                head_.fetcher.step();
                products.dots(tile, head_.k, q, scores);
                scale_late(tile, scores);
                visit(tile);
            }
            key = tile.end;
        }
    }

    void scale_late(const Tile& tile, Matrix<T> x) const {
        for (Index i = 0; late_scale != 1 && i < tile.keys(); ++i) {
            scale_row(x[i] + tile.first_lane, tile.lanes(), late_scale);
        }
    }

    // Puts minus infinity where the vector of queries at `lane` may not see a key.
    ARRAYATTN_INLINE void hide(const Tile& tile, Index lane, Matrix<T> logits) const {
        if (tile.masked_strips >> lane / kStrip<T> & 1) mask_.hide(tile, lane, logits);
        const Strip& strip = strips_[lane / kStrip<T>];
        if (tile.begin >= strip.all.begin && tile.end <= strip.all.end) return;
        typename Vec<T>::Words first_key, key_count;
        std::memcpy(&first_key, first_key_ + lane, kVectorBytes);
        std::memcpy(&key_count, key_count_ + lane, kVectorBytes);
        auto place = Word<T>(tile.begin) - first_key;
        for (Index i = 0; i < tile.keys(); ++i, place += 1) {
            store<T>(logits[i], place < key_count ? load(logits[i]).raw : Vec<T>(-kInfinity).raw);
        }
    }

private:
    // The keys that all the queries of a strip see, and those that any of them sees. Neighbouring
    // queries may stand far apart in time, so the latter are several spans, in order.
    struct Strip {
        Span all, any[kStrip<T>];
        int spans;
    };

    static bool scales_late(const PairwiseCall& call) {
        int exponent;
        return uses_pairs<T>(call) && __builtin_frexp(call.scale, &exponent) != 0.5;
    }

    void read_queries() {
        const PairwiseCall& call = head_.call;
        read_rows(head_.queries(), count, InOrder{begin}, head_.query_turning(), early_scale,
                  q.rows);
        if (count < lanes) q.rows.from(count).clear(lanes - count);
        if (call.omega.data) q.round({0, count});
        has_spoiled_queries = call.cotangent.data && !is_finite(q.rows, count);
        for (Index i = 0; has_spoiled_queries && i < count; ++i) {
            is_spoiled[i] = !is_finite(q.rows.from(i), 1);
            if (is_spoiled[i]) stand_in(q.rows.from(i), call.shape.width, call.program->softmax);
        }
        q.prepare_dots({0, lanes});
        if (call.cotangent.data) q.prepare_sums({0, lanes});
        if (call.program->reads_query_norm2) {
            dot_rows(q.rows, q.rows, lanes, head_.width, norm2);
            scale_row(norm2, lanes, late_scale * late_scale);
        }
        hoist(head_.rule);
        for (Index i = 0; call.program->reads_time_lag && i < lanes; ++i) {
            times.set(i, head_.query_time(query(i)));
        }
        if (call.dropout_rate) {
            const Dropout<T> dropout(head_);
            for (Index i = 0; i < lanes; ++i) hashes[i] = dropout.of_query(head_.start + query(i));
        }
    }

    void measure_strips() {
        const Index offset = begin - head_.begin;
        for (Index i = count; i < lanes; ++i) first_key_[i] = key_count_[i] = 0;
        for (Index lane = 0; lane < lanes; lane += kStrip<T>) {
            Strip& strip = strips_[lane / kStrip<T>];
            // A spare lane's logit could be anything, so it is always hidden.
            Span all{0, count < lanes && count < lane + kStrip<T> ? 0 : INT64_MAX};
            int seen = 0;
            for (Index i = lane; i < smaller(lane + kStrip<T>, count); ++i) {
                first_key_[i] = head_.first_key[offset + i],
                key_count_[i] = head_.key_count[offset + i];
                const Span span{Index(first_key_[i]), Index(first_key_[i] + key_count_[i])};
                all = {larger(all.begin, span.begin), smaller(all.end, span.end)};
                if (span.begin == span.end) continue;
                Span& last = strip.any[larger(seen - 1, 0)];
                if (seen > 0 && last.begin <= span.begin && span.begin <= last.end) {
                    last.end = larger(last.end, span.end);
                    continue;
                }
                int at = seen++;
                for (; at > 0 && strip.any[at - 1].begin > span.begin; --at) {
                    strip.any[at] = strip.any[at - 1];
                }
                strip.any[at] = span;
            }
            strip.all = all, strip.spans = smaller(seen, 1);
            for (int i = 1; i < seen; ++i) {
                Span& last = strip.any[strip.spans - 1];
                if (strip.any[i].begin > last.end + kStrip<T>) {
                    strip.any[strip.spans++] = strip.any[i];
                } else {
                    last.end = larger(last.end, strip.any[i].end);
                }
            }
        }
    }

    Head<T>& head_;
    DenseMask<T> mask_;
    LiveRuns runs_;
    Index measured_ranges_ = 0, measured_begin_ = 0;
    Strip strips_[kStrips<T>];
    alignas(64) Word<T> first_key_[kBlock<T>], key_count_[kBlock<T>];
};

}  // namespace
}  // namespace arrayattn
