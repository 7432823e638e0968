// How the factorised engine shares out a row of tokens among threads.
#pragma once

#include "factorised_keys.h"

namespace arrayattn {
namespace {

// A run is either some whole documents, which need nothing from elsewhere, or one part of a long
// document. Threads sum the parts apart and then merge them in order. A row that is not packed is
// one document.
struct Run {
    Index item, number;  // among the item's runs
    Index begin, end;    // of the documents' keys
    Index part, parts;   // no parts if the documents are whole
    Index first_slot;    // for the sums of the document's parts
};

struct Span {
    Index begin, end;
};

// Where the document that starts at `begin` ends.
inline Index document_end(const Array& stops, Index item, Index begin, Index end) {
    return stops.data ? clamp(element<std::int32_t>(stops, item, begin), begin + 1, end) : end;
}

template <class T>
class Runs {
public:
    const FactorisedCall& call;
    Threads threads;

    struct Task {
        const Run* run;
        Index head;
    };

    Runs(const FactorisedCall& c, Scratch& scratch)
        : call(c), runs_(take<Run>(scratch, c.shape.batch * c.most_runs)) {
        const Shape& shape = call.shape;
        const Index heads = shape.batch * shape.heads, tokens = larger(shape.queries, shape.keys);
        threads = choose_threads(
            call.threads, 2.0 * heads * (tokens + 8) * shape.width * (shape.value_width + 32));
        // Short runs between long documents can double the number that a packed row aims for.
        const Index most = threads.useful > 1 ? call.most_runs / (call.stops.data ? 2 : 1) : 1;
        const Index wanted = clamp(tokens / (4 * kChunk), 1, most);
        for (Index item = 0; item < shape.batch; ++item) divide(item, wanted);
    }

    bool has_parts() const { return slots_ > 0; }
    Index tasks(Index heads) const { return count_ * heads; }
    Task task(Index number, Index heads) const { return {runs_ + number / heads, number % heads}; }
    Index group() const { return call.shape.heads / call.shape.key_heads; }

    // A part's own keys, or queries, of which the row has `tokens`.
    Span span(const Run& run, Index tokens) const {
        const Index length = call.stops.data ? run.end - run.begin : tokens;
        const auto edge = [&](Index part) {
            const Index chunks = (length + kChunk - 1) / kChunk * part / run.parts;
            return run.begin + smaller(chunks * kChunk, length);
        };
        return {edge(run.part), edge(run.part + 1)};
    }

    template <class Visit>
    void each_document(const Run& run, Visit visit) const {
        for (Index begin = run.begin, end; begin < run.end; begin = end) {
            end = document_end(call.stops, run.item, begin, run.end);
            visit(Span{begin, end});
        }
    }

    // Room for the sums of every part, in each of so many heads.
    struct PartSums {
        const Shape& shape;
        Index heads;
        T* memory;

        Sums<T> operator()(const Run& run, Index part, Index head) const {
            return {shape,
                    memory + ((run.first_slot + part) * heads + head) * Sums<T>::size(shape)};
        }
    };
    PartSums reserve(Scratch& scratch, Index heads) const {
        return {call.shape, heads, take<T>(scratch, slots_ * heads * Sums<T>::size(call.shape))};
    }

private:
    // Aims for `wanted` runs. A document as long as the row would have that many parts.
    void divide(Index item, Index wanted) {
        const Index keys = call.shape.keys;
        Index number = 0, pending = 0;  // where the whole documents that have no run yet begin
        const auto close = [&](Index end) {
            if (pending < end) runs_[count_++] = {item, number++, pending, end, 0, 0, 0};
            pending = end;
        };
        for (Index begin = 0, end; begin < keys; begin = end) {
            end = document_end(call.stops, item, begin, keys);
            const Index parts = (end - begin) * wanted / keys;
            if (parts > 1 || !call.stops.data) {
                close(begin);
                for (Index part = 0; part < parts; ++part) {
                    runs_[count_++] = {item, number++, begin, end, part, parts, slots_};
                }
                slots_ += parts, pending = end;
            } else if ((end - pending) * wanted >= keys || end == keys) {
                close(end);
            }
        }
    }

    Run* const runs_;
    Index count_ = 0, slots_ = 0;
};

}  // namespace
}  // namespace arrayattn
