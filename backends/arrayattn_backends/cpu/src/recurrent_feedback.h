// The recurrent engine's inner loop where a write waits for a read. No tile can then run ahead of
// the others, so a whole strip of the state takes each step in turn, from the cache.
#pragma once

#include "recurrent_loops.h"

namespace arrayattn {
namespace {

// Steps queue up until one needs another's result, and then share a pass over the strip.
template <class T, int kWide>
class StripWalk {
public:
    StripWalk(const Walk<T>& walk, T* state, Index panel)
        : walk_(walk),
          state_(state),
          panel_(panel),
          row_stride_(walk.links[kWrite][0].by_row.stride),
          stride_(walk.links[kWrite][0].in_lanes.stride) {}

    template <bool kForward>
    ARRAYATTN_LOOP void run() {
        for (Index n = 0; n < walk_.tokens; ++n) {
            const Index t = kForward ? n : walk_.tokens - 1 - n, next = kForward ? t + 1 : t - 1;
            walk_.upcoming->ask((walk_.lines_a_group + kGroup - 1) / kGroup);
            if (walk_.overlaps && n + 1 < walk_.tokens && !walk_.applies[t] &&
                !walk_.applies[next]) {
                walk_.upcoming->ask((walk_.lines_a_group + kGroup - 1) / kGroup);
                take_two<kForward>(t, next);
                ++n;
                continue;
            }
            take<!kForward>(kForward ? kBefore : kAfter, t);
            if (kForward) decay(t);
            take<kForward>(kWrite, t);
            if (!kForward) decay(t);
            take<!kForward>(kForward ? kAfter : kBefore, t);
        }
        finish();
    }

private:
    using V = Vec<T>;
    static constexpr int kRoom = 6;

    struct Queued {
        const T *by_row, *addend;
        T* in_lanes;
    };

    ARRAYATTN_INLINE void queue(bool writes, const Link<T>& link, Index t) {
        const T* const addend = link.addend.data ? link.addend.at(panel_, t) : nullptr;
        queued_[count_] = Queued{link.by_row.at(0, t), addend, link.in_lanes.at(panel_, t)};
        writes_ |= unsigned(writes) << count_++;
    }

    template <bool kWrites>
    ARRAYATTN_INLINE void take(int moment, Index t) {
        for (int n = 0; n < walk_.count[moment]; ++n) {
            const bool has_reads = writes_ != (1u << count_) - 1;
            if (count_ >= kRoom - 2 || (kWrites && has_reads)) finish();
            queue(kWrites, walk_.links[moment][n], t);
        }
    }

    // Two tokens for one pass, which halves the loads and stores of the state. The second's value
    // is read before the first's is written, and then gets what it missed.
    template <bool kForward>
    ARRAYATTN_INLINE void take_two(Index t, Index next) {
        const Link<T>&feedback = walk_.links[kBefore][0], &key = walk_.links[kWrite][0];
        const Link<T>* const query = walk_.count[kAfter] ? walk_.links[kAfter] : nullptr;
        if (count_ > (kForward ? 4 : 2)) finish();
        for (Index n = 0, token = t; n < 2; ++n, token = next) {
            if (!kForward && query) queue(true, *query, token);
            queue(false, kForward ? feedback : key, token);
        }
        finish();
        const V overlap(walk_.overlaps[kForward ? next : t]);
        ARRAYATTN_UNROLL
        for (int w = 0; w < kWide; ++w) {
            T* const second = key.in_lanes.at(panel_ + w, next);
            store(second,
                  multiply_add(overlap, load(key.in_lanes.at(panel_ + w, t)), load(second)));
        }
        for (Index n = 0, token = t; n < 2; ++n, token = next) {
            queue(true, kForward ? key : feedback, token);
            if (kForward && query) queue(false, *query, token);
        }
    }

    // It joins the steps that follow it.
    ARRAYATTN_INLINE void decay(Index t) {
        if (!walk_.applies[t]) return;
        finish();
        factor_ = walk_.factor.at(0, t);
    }

    // The bits of a pattern, from the lowest, say which of its steps write.
    __attribute__((noinline)) void finish() {
        if (!factor_ && count_ == 6 && writes_ == 0b000101) {
            pass<false, 6, 0b000101>(queued_);
        } else if (!factor_ && count_ == 6 && writes_ == 0b010111) {
            pass<false, 6, 0b010111>(queued_);
        } else {
            for (int done = 0; done < count_ || factor_; factor_ = nullptr) {
                const Queued* const first = queued_ + done;
                int writes = 0, reads = 0;
                for (; done < count_ && writes < 2 && (writes_ >> done & 1); ++done) ++writes;
                for (; done < count_ && reads < 2 && !(writes_ >> done & 1); ++done) ++reads;
                factor_ ? with_writes<true>(first, writes, reads)
                        : with_writes<false>(first, writes, reads);
            }
        }
        count_ = writes_ = 0;
    }
    template <bool kDecays>
    ARRAYATTN_INLINE void with_writes(const Queued* steps, int writes, int reads) const {
        if (writes == 0) return with_reads<kDecays, 0>(steps, reads);
        writes == 1 ? with_reads<kDecays, 1>(steps, reads) : with_reads<kDecays, 2>(steps, reads);
    }
    template <bool kDecays, int kWrites>
    ARRAYATTN_INLINE void with_reads(const Queued* steps, int reads) const {
        constexpr unsigned kPattern = (1u << kWrites) - 1;
        if (reads == 1) return pass<kDecays, kWrites + 1, kPattern>(steps);
        if (reads == 2) return pass<kDecays, kWrites + 2, kPattern>(steps);
        if constexpr (kDecays || kWrites) pass<kDecays, kWrites, kPattern>(steps);
    }

    template <bool kDecays, int kSteps, unsigned kPattern>
    __attribute__((noinline)) void pass(const Queued* steps) const {
        V lanes[kSteps + 1][kWide];  // what a step writes, or its sum so far
        const T *by_row[kSteps + 1], *factor = factor_;
        ARRAYATTN_UNROLL
        for (int n = 0; n < kSteps; ++n) {
            by_row[n] = steps[n].by_row;
            ARRAYATTN_UNROLL
            for (int w = 0; w < kWide; ++w) {
                lanes[n][w] = kPattern >> n & 1 ? load(steps[n].in_lanes + w * stride_) : V(0);
            }
        }
        T* row = state_;
        const Index row_stride = row_stride_, factor_stride = walk_.factor.stride;
        for (Index at = 0, left = walk_.rows; left > 0; left -= kLanes<T>, at += row_stride) {
            ARRAYATTN_UNROLL
            for (int r = 0; r < kLanes<T>; ++r, row += kWide * kLanes<T>) {
                V x[kWide];
                ARRAYATTN_UNROLL
                for (int w = 0; w < kWide; ++w) {
                    x[w] = rounded(load(row + w * kLanes<T>));
                    if (kDecays) x[w] = rounded(x[w] * V(factor[r]));
                }
                ARRAYATTN_UNROLL
                for (int n = 0; n < kSteps; ++n) {
                    const V number(by_row[n][at + r]);
                    ARRAYATTN_UNROLL
                    for (int w = 0; w < kWide; ++w) {
                        // In place, or GCC copies registers to and fro.
                        V& to = kPattern >> n & 1 ? x[w] : lanes[n][w];
                        to = rounded(
                            multiply_add(number, kPattern >> n & 1 ? lanes[n][w] : x[w], to));
                    }
                }
                ARRAYATTN_UNROLL
                for (int w = 0; (kDecays || kPattern) && w < kWide; ++w)
                    store(row + w * kLanes<T>, x[w]);
            }
            if (kDecays) factor += factor_stride;
        }
        ARRAYATTN_UNROLL
        for (int n = 0; n < kSteps; ++n) {
            ARRAYATTN_UNROLL
            for (int w = 0; w < kWide; ++w) {
                if (kPattern >> n & 1) continue;
                const T* const addend = steps[n].addend;
                const V sum = addend ? lanes[n][w] + load(addend + w * stride_) : lanes[n][w];
                store(steps[n].in_lanes + w * stride_, sum);
            }
        }
    }

    const Walk<T>& walk_;
    T* const state_;
    const Index panel_, row_stride_, stride_;
    Queued queued_[kRoom];
    int count_ = 0;
    unsigned writes_ = 0;
    const T* factor_ = nullptr;
};

}  // namespace
}  // namespace arrayattn
