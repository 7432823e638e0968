// The factorised engine, forward: summarise the keys, then apply the summary.
#pragma once

#include "factorised_queries.h"
#include "factorised_runs.h"

namespace arrayattn {
namespace {

// The runs, and the summary of each part's keys.
template <class T>
struct KeyParts {
    const Runs<T>& runs;
    typename Runs<T>::PartSums sums;

    // Adds the parts of the run's document to `summary`. `peak` is spare room.
    void merge(const Run& run, Index head, const Sums<T>& summary, T* peak) const {
        for (Index number = 0; number < run.parts; ++number) {
            const Sums<T> part = sums(run, number, head);
            for (Index c = 0; c < summary.width; c += kLanes<T>) {
                store(peak + c, larger(load(part.peak + c), load(summary.peak + c)));
            }
            summary.move_to(peak);
            summary.add(part);
        }
    }
};

template <class T>
void summarise(KeyChunk<T>& keys, Index item, Index head, Span span, const Sums<T>& summary) {
    summary.clear();
    for (Index first = span.begin; first < span.end; first += keys.count) {
        keys.read(item, head, first, span.end);
        keys.follow(summary);
        keys.add_to_summary(summary);
    }
}

template <class T>
class SummariseParts {
public:
    SummariseParts(const KeyParts<T>& parts, Scratch& scratch)
        : parts_(parts), keys_(parts.runs.call, scratch) {}

    void run(Index number) {
        const Shape& shape = parts_.runs.call.shape;
        const auto [run, head] = parts_.runs.task(number, shape.key_heads);
        if (!run->parts) return;
        summarise(keys_, run->item, head, parts_.runs.span(*run, shape.keys),
                  parts_.sums(*run, run->part, head));
    }

private:
    const KeyParts<T>& parts_;
    KeyChunk<T> keys_;
};

template <class T>
KeyParts<T> summarise_parts(const Runs<T>& runs, Scratch& scratch) {
    const Index heads = runs.call.shape.key_heads;
    const KeyParts<T> parts{runs, runs.reserve(scratch, heads)};
    if (runs.has_parts()) run_workers<SummariseParts<T>>(runs.threads, runs.tasks(heads), parts);
    return parts;
}

template <class T>
class ApplySummary {
public:
    ApplySummary(const KeyParts<T>& parts, Scratch& scratch)
        : parts_(parts),
          runs_(parts.runs),
          call_(runs_.call),
          keys_(call_, scratch),
          queries_(call_, scratch),
          summary_(call_.shape, scratch),
          writer_(scratch, keys_.value_width) {}

    void run(Index number) {
        const Shape& shape = call_.shape;
        const auto task = runs_.task(number, shape.heads);
        const Run& run = *task.run;
        const Index head = task.head, key_head = head / runs_.group();
        const bool leads_group = head % runs_.group() == 0;
        if (run.parts) {
            summary_.clear();
            parts_.merge(run, key_head, summary_, keys_.peak);
            attend(run.item, head, runs_.span(run, shape.queries));
        } else if (leads_group) {  // one summary serves all the heads that share the keys
            runs_.each_document(run, [&](Span document) {
                summarise(keys_, run.item, key_head, document, summary_);
                for (Index i = 0; i < runs_.group(); ++i) attend(run.item, head + i, document);
            });
        }
        if (leads_group && run.end == shape.keys && run.part + 1 >= run.parts) {
            summary_.write(call_.summary, shape, run.item, key_head);
        }
    }

private:
    void attend(Index item, Index head, Span span) {
        const Strided<T> out(call_.out, item, head, call_.shape.value_width);
        queries_.start(item, head, summary_);
        for (Index first = span.begin; first < span.end; first += kChunk) {
            const Index count = smaller(span.end - first, kChunk);
            queries_.forward(first, count);
            writer_.write(out, first, count, [&](Matrix<T> to) {
                multiply(to, plain(queries_.left), summary_.values, count, call_.shape.width,
                         keys_.value_width, Into::kSet, next_chunk(to, keys_.value_width));
            });
        }
    }

    const KeyParts<T>& parts_;
    const Runs<T>& runs_;
    const FactorisedCall& call_;
    KeyChunk<T> keys_;
    QueryChunk<T> queries_;
    const Sums<T> summary_;
    const ChunkWriter<T> writer_;
};

template <class T>
void factorised_forward(const FactorisedCall& call) {
    Scratch scratch;
    const Runs<T> runs(call, scratch);
    const KeyParts<T> parts = summarise_parts(runs, scratch);
    run_workers<ApplySummary<T>>(runs.threads, runs.tasks(call.shape.heads), parts);
}

}  // namespace
}  // namespace arrayattn
