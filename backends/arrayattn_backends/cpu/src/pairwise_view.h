// One piece of a pairwise call: where its tokens stand, and where its arrays are.
#pragma once

#include "evaluator.h"
#include "fetcher.h"
#include "rotation.h"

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
    Fetcher fetcher;
    bool fetches_tasks = false;  // rather than blocks of queries

    View(const PairwiseCall& c, Scratch& scratch, Index remembered_phases)
        : call(c),
          width(padded<T>(c.shape.width)),
          value_width(padded<T>(c.shape.value_width)),
          phases(c, scratch, remembered_phases) {}

    void look_at(const Piece& piece) {
        Piece::operator=(piece);
        phases.set_head(call, head);
    }

    // Calls run(number) for the tasks that a thread takes at once. They are short heads, which
    // follow each other too closely for the processor to see what they will read.
    template <class Run>
    void for_each_task(const PairwisePlan& plan, Index claim, Run run) {
        const Index stop = smaller((claim + 1) * plan.together, plan.count);
        fetches_tasks = plan.together > 1;
        for (Index number = claim * plan.together; number < stop; ++number) {
            // On one thread the next claim is known too.
            if (fetches_tasks && number + 1 < (plan.threads.useful == 1 ? plan.count : stop)) {
                fetch_task(plan.tasks[number + 1]);
            }
            run(number);
        }
    }

    // The results of queries [from, to), and the inputs of as many again.
    void fetch_block(Index from, Index to) {
        if (fetches_tasks) return;
        const Index next = smaller(to - from, end - to), heads = call.shape.heads;
        const Index D = call.shape.width, Dv = call.shape.value_width;
        const auto fetch = [&](const Data& x, Index row, Index rows, Index columns) {
            fetch_rows(x, item, head, heads, row, rows, columns);
        };
        fetcher.start_round();
        if (call.cotangent.data) {
            fetch({call.d_q, Format::kWorking}, from, to - from, D);
            fetch(call.cotangent, to, next, Dv), fetch({call.out, Format::kWorking}, to, next, Dv);
        } else {
            fetch({call.out, Format::kWorking}, from, to - from, Dv);
        }
        fetch(call.q, to, next, D);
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
    void write_outputs(Index query, Index count, const Matrix<T>& sums, const T* peak,
                       T* total) const {
        T *const peaks = &of_token(call.peak, query), *const totals = &of_token(call.total, query);
        const bool softmax = call.program->softmax;
        for (Index i = 0; i < count; i += kLanes<T>) {
            const Vec<T> sum = load_first(total + i, 1, count - i, T(1));
            const Vec<T> kept = softmax ? sum : select(Vec<T>(0) < sum, Vec<T>(1), sum);
            store_first(totals + i, count - i, kept);
            store_first(peaks + i, count - i,
                        unless_zero(sum, load_first(peak + i, 1, count - i, T(0))));
            store_first(total + i, count - i, unless_zero(sum, reciprocal(kept)));
            if (!any_lane(sum.raw == 0)) continue;
            for (Index l = 0; l < kLanes<T>; ++l) {
                if (sum.raw[l] == 0) sums.from(i + l).clear(1);
            }
        }
        write_rows(
            sums, count, InOrder{query}, query_turning(call.rotate_values),
            [=](Index i) { return total[i]; }, like_out(call.out));
    }

private:
    ARRAYATTN_INLINE void fetch_rows(const Data& x, Index of_item, Index of_head, Index heads,
                                     Index row, Index rows, Index columns) {
        if (!x.data) return;
        if (heads != call.shape.heads) of_head /= call.shape.heads / heads;
        fetcher.add(Source<T>(x, of_item, of_head, columns).ahead(row, rows));
    }
    void fetch_task(const PairwiseTask& task) {
        const auto [B, H, Hk, Hv, Nq, Nk, D, Dv] = call.shape;
        const auto fetch = [&](const Data& x, Index heads, Index rows, Index columns) {
            fetch_rows(x, task.item, task.head, heads, 0, rows, columns);
        };
        fetcher.start_round();
        fetch(call.k, Hk, Nk, D), fetch(call.v, Hv, Nk, Dv), fetch(call.q, H, Nq, D);
        fetch({call.out, Format::kWorking}, H, Nq, Dv);
        if (!call.cotangent.data) return;
        fetch(call.cotangent, H, Nq, Dv), fetch({call.d_q, Format::kWorking}, H, Nq, D);
        fetch({call.d_k, Format::kWorking}, H, Nk, D),
            fetch({call.d_v, Format::kWorking}, H, Nk, Dv);
    }

    Turning<T> turning(bool turns, const Array& times, Index shift) const {
        const double* const of_item = times.data ? &element<double>(times, item) : nullptr;
        return {turns && phases.rows.data ? &phases : nullptr, of_item, times.stride[1], shift};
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
