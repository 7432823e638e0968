// All of RPC's iterations in one call, forward or backward. Its twins in Python are `Rpc.pursue`
// and `Rpc.backward`. Where heads are short or many, a thread takes one through every iteration
// while it is in the cache.
#pragma once

#include "pairwise.h"
#include "pursuit.h"
#include "symmetric.h"

namespace arrayattn {
namespace {

struct OneHead {
    Index item, head;
};

// For all of a call's heads, or for one of them on one thread.
template <class T>
class Iterations {
public:
    Iterations(const RpcCall& call, const OneHead* only)
        : call_(call),
          first_(only ? *only : OneHead{0, 0}),
          attention_(narrowed_call(only)),
          shape_(attention_.shape),
          symmetric_(attention_, scratch_),
          slopes_(take<double>(scratch_, shape_.batch * shape_.heads * shape_.keys)) {
        step_.shape = shape_, step_.threads = attention_.threads, step_.k = attention_.k;
        step_.threshold = take_array(1);
        for_each_head([&](Index item, Index head) { find_thresholds(item, head); });
    }

    void run() { attention_.cotangent.data ? backward() : forward(); }

private:
    Array own(Array x) const {
        if (x.data) x.data = &element<T>(x, first_.item, first_.head);
        return x;
    }
    Iteration kept(Index number) const {
        const Iteration& x = call_.kept[number];
        return {own(x.cleaned), own(x.low), own(x.peak), own(x.total), own(x.pending)};
    }
    PairwiseCall narrowed_call(bool is_one_head) const {
        PairwiseCall x = call_.attention;
        if (!is_one_head) return x;
        x.shape.batch = x.shape.heads = x.shape.key_heads = x.shape.value_heads = x.threads = 1;
        x.k.data = own(x.k).data, x.v.data = own(x.v).data,
        x.cotangent.data = own(x.cotangent).data;
        x.out = own(x.out), x.d_k = own(x.d_k), x.d_v = own(x.d_v);
        if (x.key_mask.data) x.key_mask.data = &element<unsigned char>(x.key_mask, first_.item);
        return x;
    }

    Array take_array(Index width) {
        const Index head = shape_.keys * width;
        return {take<T>(scratch_, shape_.batch * shape_.heads * head),
                {shape_.heads * head, head, width, 1}};
    }
    // For two contiguous arrays.
    void add(const Array& x, const Array& to, Index width) const {
        const T* const from = static_cast<T*>(x.data);
        T* const sums = static_cast<T*>(to.data);
        const Index size = shape_.batch * shape_.heads * shape_.keys * width;
        Index i = 0;
        for (; i + kLanes<T> <= size; i += kLanes<T>) add_to(sums + i, load(from + i));
        for (; i < size; ++i) sums[i] += from[i];
    }
    template <class Use>
    void for_each_head(Use use) const {
        for (Index item = 0; item < shape_.batch; ++item) {
            for (Index head = 0; head < shape_.heads; ++head) use(item, head);
        }
    }
    double* slopes_of(Index item, Index head) const {
        return slopes_ + (item * shape_.heads + head) * shape_.keys;
    }
    bool is_causal() const { return attention_.right == 0; }

    // One for each row, from the mean of |k| over the head or, if causal, up to that row. Its slope
    // is its derivative by the sum of those |k|.
    void find_thresholds(Index item, Index head) const {
        const Strided<T> k(step_.k, item, head, shape_.width);
        const Array& key_mask = attention_.key_mask;
        T* const thresholds = &element<T>(step_.threshold, item, head);
        double* const slopes = slopes_of(item, head);
        double size = 0, entries = 0;
        const auto set = [&](Index i) {
            const double mean = size / entries, largest = -kLowest<T>;
            const double t = call_.inverse ? call_.weight / mean : call_.weight * mean;
            thresholds[i] = size == 0 || t > largest ? largest : t;
            slopes[i] = size == 0 ? 0 : thresholds[i] / (call_.inverse ? -size : size);
        };
        for (Index i = 0; i < shape_.keys; ++i) {
            allow_interruption_at(i);
            Vec<T> sum(0);
            for (Index c = 0; c < k.width; c += kLanes<T>) sum = sum + magnitude(k.get(i, c));
            size += reduce<Sum>(sum);
            if (!key_mask.data || element<unsigned char>(key_mask, item, i)) entries += k.width;
            if (is_causal()) set(i);
        }
        if (is_causal()) return;
        set(0);
        for (Index i = 1; i < shape_.keys; ++i)
            thresholds[i] = thresholds[0], slopes[i] = slopes[0];
    }

    void attend_to(const Iteration& x) {
        attention_.q = attention_.k = {x.cleaned, Format::kWorking};
        attention_.out = x.low, attention_.peak = x.peak, attention_.total = x.total;
    }

    void forward() {
        Iteration x{};
        if (!call_.kept) {
            x = {take_array(shape_.width), attention_.out, take_array(1), take_array(1),
                 take_array(shape_.width)};
        }
        for (Index number = 0; number < call_.iterations; ++number) {
            if (call_.kept) x = kept(number);
            step_.cleaned = x.cleaned, step_.next = x.pending;
            pursuit<T>(step_);
            attend_to(x);
            if (!symmetric_.forward(attention_)) pairwise<T>(attention_);
            step_.low = x.low, step_.pending = x.pending;
        }
    }

    void backward() {
        const Index width = shape_.width, last = call_.iterations - 1;
        const Array d_k = attention_.d_k, d_v = attention_.d_v, d_threshold = take_array(1);
        const Array share = take_array(width), threshold_share = take_array(1);
        const Array d_low = take_array(width), d_pending = take_array(width);
        step_.d_cleaned = attention_.d_k = take_array(width);
        attention_.d_q = take_array(width);
        for (Index number = last; number >= 0; --number) {
            const bool adds = number < last;
            attend_to(kept(number));
            attention_.d_v = d_v;
            if (!symmetric_.backward(attention_, adds)) {
                if (adds) attention_.d_v = share;
                pairwise<T>(attention_);
                add(attention_.d_q, attention_.d_k, width);
                if (adds) add(share, d_v, width);
            }
            const Iteration before = number > 0 ? kept(number - 1) : Iteration{};
            step_.low = before.low, step_.pending = before.pending;
            step_.d_low = d_low, step_.d_pending = d_pending;
            step_.d_k = adds ? share : d_k,
            step_.d_threshold = adds ? threshold_share : d_threshold;
            pursuit<T>(step_);
            if (adds) add(share, d_k, width), add(threshold_share, d_threshold, 1);
            attention_.cotangent = {d_low, Format::kWorking}, step_.d_next = d_pending;
        }
        for_each_head([&](Index item, Index head) {
            pull_thresholds(item, head, &element<T>(d_threshold, item, head),
                            Strided<T>(d_k, item, head, width));
        });
    }

    // A threshold with no gradient gives none, whatever its slope. Nor does a key that is not
    // finite.
    void pull_thresholds(Index item, Index head, const T* d_thresholds, Strided<T> d_k) const {
        const Strided<T> k(step_.k, item, head, shape_.width);
        const double* const slopes = slopes_of(item, head);
        double d_size = 0;
        const auto take_in = [&](Index i) {
            if (d_thresholds[i] != 0) d_size += d_thresholds[i] * slopes[i];
        };
        for (Index i = 0; !is_causal() && i < shape_.keys; ++i) take_in(i);
        for (Index i = shape_.keys - 1; i >= 0; --i) {
            allow_interruption_at(i);
            if (is_causal()) take_in(i);
            for (Index c = 0; c < k.width; c += kLanes<T>) {
                const Vec<T> x = k.get(i, c), zero(0), one(1);
                const Vec<T> sign = select(zero < x, one, select(x < zero, -one, zero));
                const Vec<T> of_finite = select(magnitude(x) < Vec<T>(kInfinity), sign, zero);
                d_k.set(i, c, d_k.get(i, c) + Vec<T>(d_size) * of_finite);
            }
        }
    }

    Scratch scratch_;
    const RpcCall& call_;
    const OneHead first_;
    PairwiseCall attention_;
    const Shape shape_;
    const SymmetricAttention<T> symmetric_;
    double* const slopes_;
    PursuitCall step_{};
};

template <class T>
struct IterateOneHead {
    const RpcCall& call;

    IterateOneHead(const RpcCall& whole, Scratch&) : call(whole) {}

    void run(Index task) const {
        const OneHead only{task / call.attention.shape.heads, task % call.attention.shape.heads};
        Iterations<T>(call, &only).run();
    }
};

template <class T>
void rpc(const RpcCall& call) {
    const PairwiseCall& attention = call.attention;
    const Shape& shape = attention.shape;
    const Index heads = shape.batch * shape.heads;
    const double pairs = 1.0 * call.iterations * heads * shape.keys * (shape.keys + 32);
    const double per_pair = (2 * shape.width + 32) * (attention.cotangent.data ? 2.5 : 1);
    const Threads threads = choose_threads(attention.threads, pairs * per_pair);
    const bool balanced = heads % threads.useful == 0 || heads >= 4 * threads.useful;
    if (balanced || is_short_and_whole<T>(attention)) {
        return run_workers<IterateOneHead<T>>(threads, heads, call);
    }
    Iterations<T>(call, nullptr).run();
}

}  // namespace
}  // namespace arrayattn
