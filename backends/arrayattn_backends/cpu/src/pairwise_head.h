// What a piece knows of its head: which keys each query sees, and those keys, packed.
//
// Masked keys are left out as the keys are numbered, so no later step can touch one. In that
// numbering every query sees one range of keys: its window, less the far field on either side.
#pragma once

#include "dropout.h"
#include "far_cutoff.h"
#include "pairwise_products.h"
#include "spoiled.h"

namespace arrayattn {
namespace {

template <class T>
class Head : public View<T> {
public:
    using View<T>::call, View<T>::begin, View<T>::end;

    Evaluator<T> rule;

    // For query begin + i: its first key, its number of keys, and its number of far keys.
    Word<T>*const first_key, *const key_count;
    T* const far_count;
    bool has_far_keys;
    Index ranges_found = 0;  // how many times those have changed

    // By key number. Only keys in [begin_key, end_key) are seen, and only live chunks are packed.
    Index begin_key, end_key;
    Index* const position;
    const Tokens<T> k, v;
    const Bank<T> key_terms;
    const SplitTimes<T> key_times;
    std::uint32_t* const key_hashes;
    bool has_spoiled_keys;
    bool* const is_spoiled;  // only if there are any

    // The offsets that tiles may read, and the terms of those from `tabled.begin` on.
    Span offsets, tabled{0, 0};
    const Bank<T> lag_terms;

    Head(const PairwiseCall& c, Scratch& scratch)
        : View<T>(c, scratch, smaller(c.shape.keys, kMostPhases)),
          rule(c, *c.program, scratch),
          first_key(take<Word<T>>(scratch, c.shape.queries)),
          key_count(take<Word<T>>(scratch, c.shape.queries)),
          far_count(take<T>(scratch, c.shape.queries)),
          position(take<Index>(scratch, c.shape.keys)),
          k(c, scratch, c.shape.keys, c.shape.width, kKeys),
          v(c, scratch, c.shape.keys, c.shape.value_width, c.wide_out ? kKeysSummedWide : kKeys),
          key_terms(take_bank<T>(scratch, *c.program, kKey, c.shape.keys + kLanes<T>)),
          key_times(scratch, c.program->reads_time_lag ? c.shape.keys : 0),
          key_hashes(take<std::uint32_t>(scratch, c.dropout_rate ? c.shape.keys : 0)),
          is_spoiled(take<bool>(scratch, c.shape.keys)),
          lag_terms(take_bank<T>(scratch, *c.program, kLag, most_offsets(c))),
          is_visited_(take<bool>(scratch, c.live.starts ? c.shape.keys / kChunk + 1 : 0)),
          allowed_before_(take<Index>(scratch, c.key_mask.data ? c.shape.keys + 1 : 0)),
          key_norm2_(take<T>(scratch, c.shape.keys + kLanes<T>)),
          spare_rows_(take<T>(scratch, kLanes<T> * larger(this->width, this->value_width))) {}

    static Index most_offsets(const PairwiseCall& call) {
        return padded<T>(call.shape.queries + call.shape.keys + kRowsTogether) + 3 * kLanes<T>;
    }

    double key_time(Index j) const { return this->time_at(position[j]); }
    bool has_gaps(const Tile& tile) const {
        return position[tile.end - 1] - position[tile.begin] != tile.keys() - 1;
    }

    // Gives the number of the first allowed key at or after a position.
    struct Numbering {
        Span span;
        const Index* before;

        Index operator()(Index p) const {
            p = clamp(p, span.begin, span.end);
            return before ? before[p] : p - span.begin;
        }
    };
    Numbering numbering() const {
        return {positions_, call.key_mask.data ? allowed_before_ : nullptr};
    }

    // Calls use(keys) for the packed keys, at most `Most` at a time.
    template <Index Most, class Use>
    ARRAYATTN_INLINE void for_each_chunk(Use use) const {
        static_assert(kChunk % Most == 0);
        for (Span some{begin_key, 0}; some.begin < end_key; some.begin = some.end) {
            if (some.end > 0) allow_interruption();
            some.end = smaller((some.begin | (Most - 1)) + 1, end_key);
            if (!call.live.starts || is_visited_[some.begin / kChunk]) use(some);
        }
    }

    void take_piece(const Piece& piece) {
        // Short heads would otherwise spend a tenth of their time on finding the same ranges.
        const bool is_like_last = has_plain_ranges_ && piece.begin == begin && piece.end == end &&
                                  piece.start == this->start && piece.first == this->first &&
                                  piece.stop == this->stop;
        this->look_at(piece);
        rule.set_head(piece.item, piece.head);
        if (!is_like_last) number_keys();
        const double far = call.far_program ? cutoff() : -1;
        if (!is_like_last || far >= 0) find_ranges(far), ++ranges_found;
        has_plain_ranges_ = !(far >= 0) && !call.key_mask.data && !call.live.starts;
        offsets = {0, 0};
        if (begin_key == end_key) return;
        if (call.live.starts) mark_chunks();
        pack();
        fill_lags();
    }

private:
    static constexpr Index kMostPhases = 512, kChunk = 64;

    bool* const is_visited_;  // for each chunk of keys, if there is a list
    Index* const allowed_before_;
    T *const key_norm2_, *const spare_rows_;
    Span positions_;  // in this piece's windows
    Index allowed_, tabled_head_ = -1;
    bool has_plain_ranges_ = false;  // which follow from the piece's positions alone

    void number_keys() {
        const Span span = positions_ = this->windows(begin, end);
        Index count = 0;
        if (call.key_mask.data) {
            for (Index p = span.begin; p < span.end; ++p) {
                allowed_before_[p] = count;
                if (this->is_allowed(p)) position[count++] = p;
            }
            allowed_before_[span.end] = count;
        } else {
            for (Index p = span.begin; p < span.end; ++p) position[count++] = p;
        }
        allowed_ = count;
    }

    // The first key in [low, high) whose time passes the test, or `high`. Times are sorted.
    template <class Test>
    Index first_key_where(Index low, Index high, Test test) const {
        while (low < high) {
            const Index middle = low + (high - low) / 2;
            test(key_time(middle)) ? high = middle : low = middle + 1;
        }
        return low;
    }

    // The lag beyond which keys are only counted, or -1.
    double cutoff() const {
        if (allowed_ == 0) return -1;
        const double earliest = key_time(0), latest = key_time(allowed_ - 1);
        const double shortest = shortest_cutoff<T>(call, this->head);
        if (!call.key_times.data && larger(call.left, call.right) <= shortest) return -1;
        bool may_help = false;
        for (Index i = end - 1; i >= begin && !may_help; --i) {
            const double time = this->query_time(i);
            may_help = time - earliest > shortest || latest - time > shortest;
        }
        if (!may_help || !__builtin_isfinite(latest - earliest)) return -1;
        for (Index j = 1; call.key_times.data && j < allowed_; ++j) {
            if (!(key_time(j - 1) <= key_time(j))) return -1;
        }

        const Listed key_row{position};
        const double query =
            norms(this->queries(), end - begin, InOrder{begin}, spare_rows_).largest;
        const double key = norms(this->keys(), allowed_, key_row, spare_rows_).largest;
        const Norms values = norms(this->values(), allowed_, key_row, spare_rows_);
        const double spread = values.largest == 0 ? 1 : values.largest / values.smallest;
        return far_cutoff(*this, query * __builtin_fabs(call.scale), key, spread);
    }

    void find_ranges(double cutoff) {
        const Index steps = cutoff < 0x1p42 ? Index(cutoff) : Index(1) << 42;
        const Index left = call.left, right = call.right, count = end - begin;
        const Numbering key_from = numbering();
        LiveRuns runs{nullptr, nullptr, {0, INT64_MAX}, call.live.starts ? begin : end};
        Span seen{allowed_, 0};
        has_far_keys = false;
        for (Index i = 0, p = this->start + begin; i < count; ++i, ++p) {
            allow_interruption_at(i);
            if (begin + i == runs.end_query) runs = this->runs_of(begin + i);
            Index low = key_from(larger(p - left, runs.hull.begin));
            Index high = larger(low, key_from(smaller(p + right + 1, runs.hull.end)));
            const Index in_window = high - low;
            if (cutoff >= 0 && call.key_times.data) {
                // Written so that a NaN time has no far keys.
                const double time = this->query_time(begin + i);
                low = first_key_where(low, high, [=](double t) { return !(time - t > cutoff); });
                high = first_key_where(low, high, [=](double t) { return t - time > cutoff; });
            } else if (cutoff >= 0) {
                low = clamp(key_from(p - steps), low, high);
                high = clamp(key_from(p + steps + 1), low, high);
            }
            first_key[i] = low, key_count[i] = high - low;
            if (cutoff >= 0) has_far_keys |= (far_count[i] = in_window - (high - low)) > 0;
            if (low < high) seen = {smaller(seen.begin, low), larger(seen.end, high)};
        }
        begin_key = smaller(seen.begin, seen.end), end_key = seen.end;
    }

    void mark_chunks() const {
        const Numbering key_from = numbering();
        std::memset(is_visited_, 0, allowed_ / kChunk + 1);
        for (Index query = begin; query < end;) {
            const LiveRuns runs = this->runs_of(query);
            for (const Span* run = runs.first; run < runs.stop; ++run) {
                const Index first = key_from(run->begin), last = key_from(run->end) - 1;
                for (Index n = first / kChunk; first <= last && n <= last / kChunk; ++n) {
                    is_visited_[n] = true;
                }
            }
            query = runs.end_query;
        }
    }

    void pack() {
        const Source<T> keys = this->keys(), values = this->values();
        const bool backward = call.cotangent.data;
        has_spoiled_keys = false;
        for_each_chunk<kChunk>([&](Span some) {
            const Listed at{position + some.begin};
            const Index count = some.end - some.begin;
            read_rows(keys, count, at, this->key_turning(), T(1), k.rows.from(some.begin));
            read_rows(values, count, at, this->key_turning(call.rotate_values), T(1),
                      v.rows.from(some.begin));
            this->fetcher.step();
            if (call.omega.data) k.round(some);
            if (call.rotate_values) v.round(some);
            if (!are_finite(some.begin, count)) clear_spoiled(some);
            k.prepare_dots(some);
            if (backward) v.prepare_dots(some);
            (backward ? k : v).prepare_sums(some);
            if (call.program->reads_key_norm2) {
                const Matrix<T> rows = k.rows.from(some.begin);
                dot_rows(rows, rows, count, this->width, key_norm2_ + some.begin);
            }
        });
        rule.hoist_tokens(kKey, shifted(key_terms, begin_key, 0), end_key - begin_key,
                          key_norm2_ + begin_key, [&](Index j) { return position[begin_key + j]; });
        for (Index j = begin_key; call.program->reads_time_lag && j < end_key; ++j) {
            key_times.set(j, key_time(j));
        }
        if (call.dropout_rate) {
            const Dropout<T> dropout(*this);
            for (Index j = begin_key; j < end_key; ++j) key_hashes[j] = dropout.of_key(position[j]);
        }
    }

    bool are_finite(Index first, Index count) const {
        return is_finite(k.rows.from(first), count) && is_finite(v.rows.from(first), count);
    }

    __attribute__((noinline)) void clear_spoiled(Span some) {
        if (!has_spoiled_keys) std::memset(is_spoiled + begin_key, 0, end_key - begin_key);
        has_spoiled_keys = true;
        for (Index j = some.begin; j < some.end; ++j) {
            is_spoiled[j] = !are_finite(j, 1);
            if (!is_spoiled[j]) continue;
            if (!is_finite(k.rows.from(j), 1)) {
                stand_in(k.rows.from(j), call.shape.width, call.program->softmax);
            }
            v.rows.from(j).clear(1);
        }
    }

    // A tile's keys are inside the window of its block, though not of each query.
    void fill_lags() {
        const Index least = this->start + begin - position[end_key - 1];
        const Index most = this->start + end - position[begin_key];
        offsets = {larger(least, -call.right - kBlock<T>) - kRowsTogether,
                   smaller(most, call.left + kBlock<T>) + kLanes<T>};
        const bool is_covered = tabled.begin <= offsets.begin && offsets.end <= tabled.end;
        if (is_covered && tabled_head_ == this->head) return;
        tabled = offsets, tabled_head_ = this->head;
        rule.hoist_lags(lag_terms, tabled.end - tabled.begin,
                        [first = tabled.begin](Index i) { return counting_from<T>(first + i); });
    }
};

}  // namespace
}  // namespace arrayattn
