// The factorised engine, forward: summarise the keys, then apply the summary; or scan causally.
#pragma once

#include "factorised_queries.h"

namespace arrayattn {
namespace {

// With few heads, each is cut into segments that threads sum apart and then merge in order.
template <class T>
struct Segments {
    const FactorisedCall& call;
    Threads threads;
    Index count;  // to a head
    T* memory;    // Sums for each segment of each head

    struct Task {
        Index item, head, segment;
    };

    Segments(const FactorisedCall& c, Index most) : call(c), count(1), memory(nullptr) {
        const Shape& shape = call.shape;
        const Index heads = shape.batch * shape.heads, tokens = larger(shape.queries, shape.keys);
        threads = choose_threads(
            call.threads, 2.0 * heads * (tokens + 8) * shape.width * (shape.value_width + 32));
        // A causal segment needs a summary of those before it, which is extra work.
        const Index wanted = call.causal ? threads.useful / heads : most;
        if (threads.useful > 1) count = clamp(smaller(wanted, tokens / (4 * kChunk)), 1, most);
    }

    Index tasks(Index heads) const { return call.shape.batch * heads * count; }
    Task task(Index number, Index heads) const {
        return {number / count / heads, number / count % heads, number % count};
    }
    Index begin(Index segment, Index tokens) const {
        return smaller((tokens + kChunk - 1) / kChunk * segment / count * kChunk, tokens);
    }
    Index key_head(Index head) const { return head / (call.shape.heads / call.shape.key_heads); }

    void reserve(Scratch& scratch, Index heads) {
        memory = take<T>(scratch, tasks(heads) * Sums<T>::size(call.shape));
    }
    Sums<T> sums(Task task, Index heads) const {
        const Index number = (task.item * heads + task.head) * count + task.segment;
        return {call.shape, memory + number * Sums<T>::size(call.shape)};
    }
};

template <class T>
class SummariseKeys {
public:
    SummariseKeys(const Segments<T>& segments, Scratch& scratch)
        : segments_(segments), keys_(segments.call, scratch) {}

    void run(Index number) {
        const Shape& shape = segments_.call.shape;
        const auto task = segments_.task(number, shape.key_heads);
        const Sums<T> summary = segments_.sums(task, shape.key_heads);
        const Index end = segments_.begin(task.segment + 1, shape.keys);
        summary.clear();
        for (Index j = segments_.begin(task.segment, shape.keys); j < end; j += keys_.count) {
            keys_.read(task.item, task.head, j, end);
            keys_.follow(summary, false);
            keys_.add_to_summary(summary);
        }
    }

private:
    const Segments<T>& segments_;
    KeyChunk<T> keys_;
};

template <class T>
class ApplySummary {
public:
    ApplySummary(const Segments<T>& segments, Scratch& scratch)
        : segments_(segments),
          call_(segments.call),
          keys_(call_, scratch),
          queries_(call_, scratch),
          summary_(call_.shape, scratch),
          totals_(take_matrix<T>(scratch, kChunk, keys_.width)),
          matches_(take_matrix<T>(scratch, kChunk, kChunk)),
          writer_(scratch, keys_.value_width) {}

    void run(Index number) {
        const Shape& shape = call_.shape;
        const auto task = segments_.task(number, shape.heads);
        const Index key_head = segments_.key_head(task.head);
        const Index begin = segments_.begin(task.segment, shape.queries);
        const Index end = segments_.begin(task.segment + 1, shape.queries);
        const Strided<T> out(call_.out, task.item, task.head, shape.value_width);

        merge(task.item, key_head, call_.causal ? task.segment : segments_.count);
        queries_.start(task.item, task.head);
        call_.causal ? scan(task.item, key_head, begin, end, out) : apply(begin, end, out);
        const bool leads_group = task.head == key_head * (shape.heads / shape.key_heads);
        if (leads_group && task.segment == segments_.count - 1) {
            summary_.write(call_.summary, shape, task.item, key_head);
        }
    }

private:
    void merge(Index item, Index head, Index segments) {
        call_.past.peak.data ? summary_.read(call_.past, call_.shape, item, head)
                             : summary_.clear();
        for (Index segment = 0; segment < segments; ++segment) {
            const Sums<T> part = segments_.sums({item, head, segment}, call_.shape.key_heads);
            for (Index c = 0; c < keys_.width; c += kLanes<T>) {
                store(keys_.peak + c, larger(load(part.peak + c), load(summary_.peak + c)));
            }
            summary_.move_to(keys_.peak);
            summary_.add(part);
        }
    }

    void apply_summary(Matrix<T> out, Index count) const {
        multiply(out, plain(queries_.left), summary_.values, count, call_.shape.width,
                 keys_.value_width, Into::kSet, queries_.next_q(),
                 next_chunk(out, keys_.value_width));
    }

    void apply(Index begin, Index end, Strided<T> out) {
        queries_.set_keys({summary_.total, 0}, 1, summary_.peak);
        for (Index first = begin; first < end; first += kChunk) {
            const Index count = smaller(end - first, kChunk);
            queries_.forward(first, count);
            writer_.write(out, first, count, [&](Matrix<T> to) { apply_summary(to, count); });
        }
    }

    void scan(Index item, Index head, Index begin, Index end, Strided<T> out) {
        for (Index first = begin; first < end; first += keys_.count) {
            keys_.read(item, head, first, end);
            keys_.follow(summary_, true);
            const Index count = keys_.count;
            keys_.running_totals(summary_, totals_);
            queries_.set_keys(totals_, count, summary_.peak);
            queries_.forward(first, count);
            keys_.match_weights(queries_.left, matches_);
            writer_.write(out, first, count, [&](Matrix<T> to) {
                apply_summary(to, count);
                multiply(to, plain(matches_), keys_.v, count, count, keys_.value_width, Into::kAdd);
            });
            keys_.add_to_summary(summary_);
        }
    }

    const Segments<T>& segments_;
    const FactorisedCall& call_;
    KeyChunk<T> keys_;
    QueryChunk<T> queries_;
    const Sums<T> summary_;
    const Matrix<T> totals_, matches_;
    const ChunkWriter<T> writer_;
};

template <class T>
void factorised_forward(const FactorisedCall& call) {
    Scratch scratch;
    Segments<T> segments(call, call.most_segments);
    if (!call.causal || segments.count > 1) {
        segments.reserve(scratch, call.shape.key_heads);
        run_workers<SummariseKeys<T>>(segments.threads, segments.tasks(call.shape.key_heads),
                                      segments);
    }
    run_workers<ApplySummary<T>>(segments.threads, segments.tasks(call.shape.heads), segments);
}

}  // namespace
}  // namespace arrayattn
