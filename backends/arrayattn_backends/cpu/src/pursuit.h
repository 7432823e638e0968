// RPC's elementwise step between two attentions:
//
//   Z = pending - low,   X = k - low + Z,   S = shrink(X, threshold)
//   cleaned = k - S - Z,   next = Z + k - S
#pragma once

#include "matrices.h"
#include "pairwise_call.h"

namespace arrayattn {
namespace {

template <class T>
class PursuitStep {
public:
    PursuitStep(const PursuitCall& call, Scratch&) : call_(call) {}

    void run(Index task) {
        item_ = task / call_.shape.heads, head_ = task % call_.shape.heads;
        const auto is_whole = [&](const Array& x) {
            return !x.data || Strided<T>(x, item_, head_, call_.shape.width).is_matrix();
        };
        if (is_whole(call_.k) && is_whole(call_.low) && is_whole(call_.pending) &&
            is_whole(call_.d_cleaned) && is_whole(call_.d_next)) {
            return call_.d_cleaned.data ? backward<true>() : forward<true>();
        }
        call_.d_cleaned.data ? backward<false>() : forward<false>();
    }

private:
    using V = Vec<T>;

    // One head of an array, which may be known to hold whole vectors. An absent one reads as zeros.
    template <bool kIsWhole>
    struct Rows {
        Strided<T> x;

        ARRAYATTN_INLINE V get(Index i, Index c) const {
            return !x.data ? V(0) : kIsWhole ? load(x.as_matrix()[i] + c) : x.get(i, c);
        }
        ARRAYATTN_INLINE void set(Index i, Index c, V value) const {
            kIsWhole ? store(x.as_matrix()[i] + c, value) : x.set(i, c, value);
        }
    };
    Strided<T> rows(const Array& x) const { return {x, item_, head_, call_.shape.width}; }
    V threshold(Index row) const { return V(element<T>(call_.threshold, item_, head_, row)); }

    template <bool kIsWhole>
    ARRAYATTN_LOOP void forward() const {
        const Rows<kIsWhole> ks{rows(call_.k)}, lows{rows(call_.low)},
            pendings{rows(call_.pending)};
        const Rows<kIsWhole> cleaned{rows(call_.cleaned)}, next{rows(call_.next)};
        for (Index i = 0; i < call_.shape.keys; ++i) {
            allow_interruption_at(i);
            const V t = threshold(i);
            for (Index c = 0; c < ks.x.width; c += kLanes<T>) {
                const V k = ks.get(i, c), low = lows.get(i, c), z = pendings.get(i, c) - low;
                const V x = k - low + z, kept = k - (x - smaller(larger(x, -t), t));
                cleaned.set(i, c, kept - z);
                next.set(i, c, kept + z);
            }
        }
    }

    template <bool kIsWhole>
    ARRAYATTN_LOOP void backward() const {
        const Rows<kIsWhole> ks{rows(call_.k)}, lows{rows(call_.low)},
            pendings{rows(call_.pending)};
        const Rows<kIsWhole> d_cleaneds{rows(call_.d_cleaned)}, d_nexts{rows(call_.d_next)};
        const Rows<kIsWhole> d_k{rows(call_.d_k)}, d_low{rows(call_.d_low)};
        const Rows<kIsWhole> d_pending{rows(call_.d_pending)};
        const bool shared_threshold = call_.d_threshold.stride[2] == 0;
        double sum = 0;
        for (Index i = 0; i < call_.shape.keys; ++i) {
            allow_interruption_at(i);
            const V t = threshold(i);
            V d_t(0);
            for (Index c = 0; c < ks.x.width; c += kLanes<T>) {
                const V low = lows.get(i, c), x = ks.get(i, c) - low + (pendings.get(i, c) - low);
                const V d_cleaned = d_cleaneds.get(i, c), d_next = d_nexts.get(i, c);
                const V d_kept = d_cleaned + d_next, d_x = select(t < magnitude(x), -d_kept, V(0));
                d_t = d_t + select(x < V(0), d_x, -d_x);
                d_k.set(i, c, d_kept + d_x);
                if (!lows.x.data) continue;
                const V d_z = d_next - d_cleaned + d_x;
                d_pending.set(i, c, d_z);
                d_low.set(i, c, -(d_z + d_x));
            }
            sum = (shared_threshold ? sum : 0) + reduce<Sum>(d_t);
            element<T>(call_.d_threshold, item_, head_, i) = sum;
        }
    }

    const PursuitCall& call_;
    Index item_, head_;
};

template <class T>
void pursuit(const PursuitCall& call) {
    const Shape& shape = call.shape;
    const Index heads = shape.batch * shape.heads;
    const Threads threads = choose_threads(call.threads, 32.0 * heads * shape.keys * shape.width);
    run_workers<PursuitStep<T>>(threads, heads, call);
}

}  // namespace
}  // namespace arrayattn
