// The factorised engine, backward. The queries make the summary's gradient, and the keys take it.
#pragma once

#include "factorised_forward.h"

namespace arrayattn {
namespace {

// Whole documents are done in the first pass. The keys of a part wait for the second.
template <class T>
struct BackwardPass {
    const KeyParts<T>& key_parts;
    typename Runs<T>::PartSums d_parts;  // what each part's queries give the summary's gradient
    bool is_first;
};

template <class T>
class FactorisedBackward {
public:
    FactorisedBackward(const BackwardPass<T>& pass, Scratch& scratch)
        : pass_(pass),
          runs_(pass.key_parts.runs),
          call_(runs_.call),
          keys_(call_, scratch),
          queries_(call_, scratch),
          summary_(call_.shape, scratch),
          d_summary_(call_.shape, scratch),
          gradient_(take_matrix<T>(scratch, kChunk, keys_.width)),
          columns_(take_matrix<T>(scratch, keys_.value_width, keys_.width)),
          cotangent_reader_(scratch, keys_.value_width, 0),
          k_writer_(scratch, keys_.width),
          v_writer_(scratch, keys_.value_width) {}

    void run(Index number) {
        const auto task = runs_.task(number, call_.shape.heads);
        const Run& run = *task.run;
        item_ = run.item, head_ = task.head, key_head_ = head_ / runs_.group();
        run_number_ = run.number;
        if (run.parts) return pull_part(run);
        if (!pass_.is_first || head_ % runs_.group() != 0) return;
        runs_.each_document(run, [&](Span document) { pull_document(document); });
    }

private:
    // For all the heads that share the keys.
    void pull_document(Span document) {
        summarise(keys_, item_, key_head_, document, summary_);
        for (Index i = 0; i < runs_.group(); ++i) {
            head_ = key_head_ * runs_.group() + i;
            pull_queries(document, d_summary_);
            pull_keys(document);
        }
    }

    void pull_part(const Run& run) {
        const Shape& shape = call_.shape;
        if (call_.stops.data) {
            summary_.clear();
            pass_.key_parts.merge(run, key_head_, summary_, keys_.peak);
        } else {
            summary_.read(call_.summary, shape, item_, key_head_);
        }
        if (pass_.is_first) {
            return pull_queries(runs_.span(run, shape.queries),
                                pass_.d_parts(run, run.part, head_));
        }
        d_summary_.clear();
        for (Index i = 0; i < run.parts; ++i) d_summary_.add(pass_.d_parts(run, i, head_));
        pull_keys(runs_.span(run, shape.keys));
    }

    void pull_queries(Span span, const Sums<T>& d_part) {
        transpose_values(summary_);
        d_part.clear();
        queries_.start(item_, head_, summary_);
        for (Index first = span.begin; first < span.end; first += kChunk) {
            const Index count = smaller(span.end - first, kChunk);
            const Matrix<T> cotangent = read_cotangent(first, count);
            match_values(cotangent, count, gradient_);
            queries_.backward(first, count, gradient_);
            add_queries(d_part, queries_.left, cotangent, count);
            add_rows(gradient_, count, d_part.total);
        }
        queries_.add_theta_gradient(run_number_);
    }

    void pull_keys(Span span) {
        transpose_values(d_summary_);
        for (Index first = span.begin; first < span.end; first += kChunk) {
            keys_.read(item_, key_head_, first, span.end);
            keys_.weigh(summary_.peak);
            match_values(keys_.v, keys_.count, gradient_);
            write_key_gradient();
            write_value_gradient();
        }
    }

    void add_rows(Matrix<T> rows, Index count, T* total) const {
        for (Index c = 0; c < keys_.width; c += kLanes<T>) {
            Vec<T> sum(0);
            for (Index i = 0; i < count; ++i) sum = sum + load(rows[i] + c);
            add_to(total + c, sum);
        }
    }

    Matrix<T> read_cotangent(Index first, Index count) const {
        const Strided<T> rows(call_.cotangent, item_, head_, call_.shape.value_width);
        return cotangent_reader_.read(rows, first, count);
    }

    void transpose_values(const Sums<T>& sums) const {
        transpose(sums.values, keys_.width, keys_.value_width, columns_);
    }

    // to[i][d] = rows[i].values[d], for the sums last transposed
    void match_values(Matrix<T> rows, Index count, Matrix<T> to) const {
        multiply(to, plain(rows), columns_, count, call_.shape.value_width, keys_.width, Into::kSet,
                 next_chunk(rows, keys_.value_width));
    }

    void add_queries(const Sums<T>& d_summary, Matrix<T> left, Matrix<T> cotangent,
                     Index count) const {
        multiply(d_summary.values, transposed(left), cotangent, call_.shape.width, count,
                 keys_.value_width, Into::kAdd);
    }

    // The weights' gradient is the sum of `gradient_` and that of the totals.
    ARRAYATTN_LOOP void write_key_gradient() const {
        const T* const d_total = d_summary_.total;
        const Strided<T> d_k(call_.d_k, item_, head_, call_.shape.width);
        const Matrix<T> k = keys_.k, weights = keys_.weights, gradient = gradient_;
        const bool linear = !call_.s.data;
        k_writer_.write(d_k, keys_.first, keys_.count, [&](Matrix<T> to) {
            for (Index j = 0; j < keys_.count; ++j) {
                for (Index c = 0; c < gradient.stride; c += kLanes<T>) {
                    const Vec<T> d_logit =
                        load(weights[j] + c) * (load(gradient[j] + c) + load(d_total + c));
                    store(to[j] + c,
                          linear ? d_logit * log_feature_slope(load(k[j] + c)) : d_logit);
                }
            }
        });
    }

    void write_value_gradient() const {
        const Strided<T> d_v(call_.d_v, item_, head_, call_.shape.value_width);
        const Matrix<T> d_k = Strided<T>(call_.d_k, item_, head_, call_.shape.width).as_matrix();
        v_writer_.write(d_v, keys_.first, keys_.count, [&](Matrix<T> to) {
            multiply(to, plain(keys_.weights), d_summary_.values, keys_.count, call_.shape.width,
                     keys_.value_width, Into::kSet, next_chunk(to, keys_.value_width),
                     next_chunk(d_k.from(keys_.first), keys_.width));
        });
    }

    const BackwardPass<T>& pass_;
    const Runs<T>& runs_;
    const FactorisedCall& call_;
    KeyChunk<T> keys_;
    QueryChunk<T> queries_;
    const Sums<T> summary_, d_summary_;
    const Matrix<T> gradient_, columns_;
    const ChunkReader<T> cotangent_reader_;
    const ChunkWriter<T> k_writer_, v_writer_;

    Index item_, head_, key_head_, run_number_;
};

template <class T>
void factorised(const FactorisedCall& call) {
    if (!call.cotangent.data) return factorised_forward<T>(call);
    Scratch scratch;
    const Runs<T> runs(call, scratch);
    // The forward pass kept the summary of a row that is not packed.
    const KeyParts<T> key_parts =
        call.stops.data ? summarise_parts(runs, scratch) : KeyParts<T>{runs, {call.shape}};
    BackwardPass<T> pass{key_parts, runs.reserve(scratch, call.shape.heads), true};
    run_workers<FactorisedBackward<T>>(runs.threads, runs.tasks(call.shape.heads), pass);
    if (!runs.has_parts()) return;
    pass.is_first = false;
    run_workers<FactorisedBackward<T>>(runs.threads, runs.tasks(call.shape.heads), pass);
}

}  // namespace
}  // namespace arrayattn
