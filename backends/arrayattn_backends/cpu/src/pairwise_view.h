// One piece of a pairwise call: where its tokens stand, and where its arrays are.
#pragma once

#include "rotation.h"
#include "rule.h"

namespace arrayattn {
namespace {

// Calls use(piece) for each of a task's documents. The first comes last, because it alone may share
// keys with the run before, and so have to wait for it.
template <class Use>
void for_each_piece(const PairwiseCall& call, const PairwiseTask& task, Use use) {
    for (Index end = task.end; end > task.begin;) {
        const Piece piece = last_piece(call, task.item, task.head, task.begin, end);
        use(piece);
        end = piece.begin;
    }
}

// Short heads follow each other too closely for the processor to see what they will read.
template <class T>
void prefetch_task(const PairwiseCall& call, const PairwiseTask& task) {
    const Shape& shape = call.shape;
    const auto fetch = [&](const Data& x, Index heads, Index rows, Index width) {
        if (!x.data) return;
        const Index head = heads == shape.heads ? task.head : task.head / (shape.heads / heads);
        const Ahead all = Source<T>(x, task.item, head, width).ahead(0, rows);
        for (Index byte = 0; byte < all.bytes; byte += 64)
            __builtin_prefetch(all.next + byte, 0, 2);
        asm volatile("");  // or GCC finds that this has no effect
    };
    const Index H = shape.heads, Nq = shape.queries, Nk = shape.keys, D = shape.width,
                Dv = shape.value_width;
    fetch(call.k, shape.key_heads, Nk, D), fetch(call.v, shape.value_heads, Nk, Dv);
    fetch(call.q, H, Nq, D), fetch({call.out, Format::kWorking}, H, Nq, Dv);
    fetch(call.cotangent, H, Nq, Dv), fetch({call.d_q, Format::kWorking}, H, Nq, D);
    fetch({call.d_k, Format::kWorking}, H, Nk, D), fetch({call.d_v, Format::kWorking}, H, Nk, Dv);
}

// Calls run(number) for the tasks that a thread takes at once.
template <class T, class Run>
void for_each_task(const PairwisePlan& plan, Index claim, Run run) {
    const Index end = smaller((claim + 1) * plan.together, plan.count);
    for (Index number = claim * plan.together; number < end; ++number) {
        if (number + 1 < end) prefetch_task<T>(*plan.call, plan.tasks[number + 1]);
        run(number);
    }
}

// A call with this few queries would leave most lanes empty, so it puts its keys in them.
template <class T>
bool has_few_queries(const PairwiseCall& call) {
    return call.shape.queries <= larger(1, kLanes<T> / 4);
}

template <class T>
struct View : Piece {
    const PairwiseCall& call;
    const Index width, value_width;  // padded
    Phases<T> phases;

    View(const PairwiseCall& c, Scratch& scratch, Index remembered_phases)
        : call(c),
          width(padded<T>(c.shape.width)),
          value_width(padded<T>(c.shape.value_width)),
          phases(c, scratch, remembered_phases) {}

    void look_at(const Piece& piece) {
        Piece::operator=(piece);
        phases.set_head(call, head);
    }

    // The positions in the windows of queries [from, to).
    Span windows(Index from, Index to) const {
        const Index low = clamp(start + from - call.left, first, stop);
        return {low, clamp(start + to + call.right, low, stop)};
    }
    LiveRuns runs_of(Index query) const { return live_runs(call, item, head, query); }
    bool is_allowed(Index position) const {
        return !call.key_mask.data || element<unsigned char>(call.key_mask, item, position);
    }

    double query_time(Index i) const {
        return call.query_times.data ? element<double>(call.query_times, item, i)
                                     : start + i - first;
    }
    double time_at(Index position) const {
        return call.key_times.data ? element<double>(call.key_times, item, position)
                                   : position - first;
    }
    Turning<T> query_turning(bool turns = true) const {
        return turning(turns, call.query_times, start - first);
    }
    Turning<T> key_turning(bool turns = true) const {
        return turning(turns, call.key_times, -first);
    }

    Source<T> queries() const { return {call.q, item, head, call.shape.width}; }
    Source<T> keys() const {
        return {call.k, item, shared(call.shape.key_heads), call.shape.width};
    }
    Source<T> values() const {
        return {call.v, item, shared(call.shape.value_heads), call.shape.value_width};
    }
    Strided<T> like_q(const Array& x) const { return {x, item, head, call.shape.width}; }
    Strided<T> like_out(const Array& x) const { return {x, item, head, call.shape.value_width}; }
    T& of_token(const Array& x, Index i) const { return element<T>(x, item, head, i); }

    // The softmax's peak and total before any key.
    void seed_softmax(T& peak, T& total) const {
        peak = kLowest<T>, total = 0;
        if (!call.sinks.data) return;
        const Vec<T> sink(element<T>(call.sinks, head)), highest = larger(sink, Vec<T>(peak));
        peak = highest.raw[0], total = exp_of(sink - highest).raw[0];
    }

    // For `count` queries from `query` on. `sums` are their weighted values. This spoils `total`.
    void write_outputs(Index query, Index count, Matrix<T> sums, const T* peak, T* total) const {
        T *const peaks = &of_token(call.peak, query), *const totals = &of_token(call.total, query);
        const bool softmax = call.program->softmax;
        for (Index i = 0; i < count; ++i) {
            totals[i] = softmax || !(total[i] > 0) ? total[i] : 1;
            peaks[i] = total[i] == 0 ? 0 : peak[i];
            if (total[i] == 0) sums.from(i).clear(1);
            total[i] = total[i] == 0 ? 0 : 1 / totals[i];
        }
        write_rows(
            sums, count, InOrder{query}, query_turning(call.rotate_values),
            [=](Index i) { return total[i]; }, like_out(call.out));
    }

private:
    Turning<T> turning(bool turns, const Array& times, Index shift) const {
        const double* const of_item = times.data ? &element<double>(times, item) : nullptr;
        return {turns ? phases : Phases<T>(), of_item, times.stride[1], shift};
    }
    Index shared(Index heads) const {
        return heads == call.shape.heads ? head : head / (call.shape.heads / heads);
    }
};

// Times as sums of two T, whose differences stay accurate far from zero.
template <class T>
struct SplitTimes {
    T *high, *low;

    SplitTimes(Scratch& scratch, Index count)
        : high(take<T>(scratch, 2 * count)), low(high + count) {}
    ARRAYATTN_INLINE void set(Index i, double time) const {
        high[i] = T(time);
        low[i] = T(time - high[i]);
    }
};

template <class T>
ARRAYATTN_INLINE Ints<T> counting_from(Index first) {
    static constexpr Index kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return Ints<T>(first) + Ints<T>::from(kNumbers);
}

}  // namespace
}  // namespace arrayattn
