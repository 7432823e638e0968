// The gradients, in two sweeps. The first repeats the forward pass and gives those of the queries.
// For each run it also sums what its queries ask of the keys: left_i cotangent_i of the values,
// and the gradient of total_i. Those sums are a summary too, whose peak is minus the keys' peak, so
// merge_runs joins them. The second sweep takes them back through the keys.
#include "factorised_sums.cuh"

struct QueryShared {
    Features features;
    ChunkRows cotangent, d_left;
    State state;
    float d_theta[WARPS][MOST_TERMS];
};

// Returns the filter, stores the gradient of s, and adds that of theta to the warp's sums.
DEVICE Eight filter_backward(const Run& run, int row, bool live, const float* theta,
                             const Eight& d_filter, float* d_theta) {
    const Factorised& a = run.a;
    const Eight x = sigmoid(load(run.rows_of(a.s), row, live));
    Eight filter = {}, slope = {}, term, previous = {}, term_slope = {}, previous_slope = {};
    UNROLLED for (int i = 0; i < 8; ++i) term[i] = 1.0f;
    ROLLED for (int n = 0;; ++n) {
        const float coefficient = theta[n];
        float sum = 0.0f;
        UNROLLED for (int i = 0; i < 8; ++i) {
            filter[i] += coefficient * term[i];
            slope[i] += coefficient * term_slope[i];
            sum += d_filter[i] * term[i];
        }
        sum = sum_across<32>(sum);
        if (lane() == 0) d_theta[n] += sum;
        if (n == a.order) break;
        const float* step = a.recurrence + 3 * n;
        UNROLLED for (int i = 0; i < 8; ++i) {
            const float factor = step[0] * x[i] + step[1];
            const float next = factor * term[i] - step[2] * previous[i];
            const float next_slope =
                step[0] * term[i] + factor * term_slope[i] - step[2] * previous_slope[i];
            previous[i] = term[i], previous_slope[i] = term_slope[i];
            term[i] = next, term_slope[i] = next_slope;
        }
    }
    UNROLLED for (int i = 0; i < 8; ++i) slope[i] *= d_filter[i] * x[i] * (1.0f - x[i]);
    if (live) store(run.rows_of(a.d_s), row, narrowed(slope));
    return filter;
}

struct QueryTerms {
    Eight left, d_total;
};

// Stores one query's gradients.
DEVICE QueryTerms query_backward(const Run& run, int row, bool live, const Features& features,
                                 const float* d_lefts, float* d_theta) {
    const Factorised& a = run.a;
    const float* totals = features.total;
    const Stored q = fetch(run.rows_of(a.q), row, live);
    Eight left = unfiltered(a, widened(q), features, totals, inverses_of(read(totals)));
    // The gradient of log(left): first without the filter, where it is also the filter's gradient.
    Eight d_log = read(d_lefts);
    UNROLLED for (int i = 0; i < 8; ++i) {
        left[i] = live ? left[i] : 0.0f;
        d_log[i] = live ? d_log[i] * left[i] : 0.0f;
    }
    Eight filter;
    UNROLLED for (int i = 0; i < 8; ++i) filter[i] = 1.0f;
    if (a.s.data) filter = filter_backward(run, row, live, features.theta, d_log, d_theta);

    float sum = 0.0f;
    UNROLLED for (int i = 0; i < 8; ++i) d_log[i] *= filter[i], sum += d_log[i];
    sum = sum_across<ROW_LANES>(sum);
    const Eight total = read(totals), x = widened(q);
    QueryTerms terms;
    Eight d_q;
    UNROLLED for (int i = 0; i < 8; ++i) {
        d_q[i] = (d_log[i] - left[i] * total[i] * sum) * logit_slope(a, x[i]);
        terms.left[i] = left[i] * filter[i];
        terms.d_total[i] = a.s.data ? -d_log[i] * inverse_of(total[i]) : -left[i] * sum;
    }
    if (live) store(run.rows_of(a.d_q), row, narrowed(d_q));
    return terms;
}

// Returns the run's share of the gradient of theta[thread()].
DEVICE float sweep_queries(const Run& run, QueryShared& shared) {
    const Factorised& a = run.a;
    const int d = thread();
    load_incoming(run, a.incoming, shared.features, shared.state);
    for (int n = lane(); n < MOST_TERMS; n += 32) shared.d_theta[warp()][n] = 0.0f;
    __syncthreads();
    StateSums asked;
    Eight asked_total = {};

    ROLLED for (int start = run.begin; start < run.end; start += CHUNK) {
        const int count = min(CHUNK, run.end - start);
        ROLLED for (int i = own_row(); i < CHUNK; i += ROWS_AT_ONCE) {
            write(shared.cotangent.at[i], load(run.rows_of(a.out), start + i, i < count));
        }
        __syncthreads();
        BlockSums<CHUNK, WIDTH> d_left;
        d_left.add<WIDTH>(shared.cotangent.plain(), shared.state.transposed());
        d_left.write_to(shared.d_left);
        __syncthreads();

        ChunkRows& left = shared.d_left;  // each thread overwrites only what it has read
        ROLLED for (int i = own_row(); i < CHUNK; i += ROWS_AT_ONCE) {
            const QueryTerms terms = query_backward(run, start + i, i < count, shared.features,
                                                    shared.d_left.at[i], shared.d_theta[warp()]);
            UNROLLED for (int j = 0; j < 8; ++j) asked_total[j] += terms.d_total[j];
            write(left.at[i], operands(terms.left));
        }
        __syncthreads();
        asked.add<CHUNK>(left.transposed(), shared.cotangent.plain());
        __syncthreads();
    }

    store_part(run, a.parts, d < WIDTH ? -shared.features.peak[d] : 0.0f, asked_total, asked,
               shared.cotangent, shared.state);
    float d_theta = 0.0f;
    for (int w = 0; d <= a.order && w < WARPS; ++w) d_theta += shared.d_theta[w][d];
    return d_theta;
}

DEVICE void store_theta_gradient(const Run& run, float d_theta) {
    const Factorised& a = run.a;
    if (!a.s.data || thread() > a.order) return;
    a.d_theta[(run.part() * a.heads + run.head) * (a.order + 1) + thread()] = d_theta;
}

KERNEL(THREADS, 1) left_gradients(ARGUMENT Factorised a) {
    const Run run(a, a.queries);
    store_theta_gradient(run, sweep_queries(run, shared_as<QueryShared, SHARED_left_gradients>()));
}

struct KeyShared {
    Features features;
    ChunkRows right, values;
    State state;
};

DEVICE void sweep_keys(const Run& run, const Summaries& incoming, KeyShared& shared) {
    const Factorised& a = run.a;
    Features& features = shared.features;
    load_incoming(run, incoming, features, shared.state);
    __syncthreads();

    // A thread fills the very entries that it stored last, so no barrier parts the two.
    ROLLED for (int start = run.begin; start < run.end; start += CHUNK) {
        const int stop = min(start + CHUNK, run.end);
        ROLLED for (int i = own_row(); i < CHUNK; i += ROWS_AT_ONCE) {
            const int row = start + i;
            const bool live = run.key_is_live(row, stop);
            Eight right = logits_of(a, load(run.keys(), row, live), live);
            const Eight minus_peak = read(features.peak);
            UNROLLED for (int j = 0; j < 8; ++j) right[j] = exp_of(right[j] + minus_peak[j]);
            write(shared.right.at[i], operands(right));
            write(shared.values.at[i], load(run.values(), row, live));
        }
        __syncthreads();
        BlockSums<CHUNK, WIDTH> d_values, d_right;
        d_values.add<WIDTH>(shared.right.plain(), shared.state.plain());
        d_right.add<WIDTH>(shared.values.plain(), shared.state.transposed());
        __syncthreads();
        d_values.write_to(shared.values);
        d_right.write_to(shared.right, [&](float sum, int i, int j) {
            return (sum + features.total[j]) * shared.right.at[i][j];
        });
        __syncthreads();

        ROLLED for (int i = own_row(); i < stop - start; i += ROWS_AT_ONCE) {
            const int row = start + i;
            Eight d_k = read(shared.right.at[i]);
            if (!a.s.data) {
                const Eight k = load(run.keys(), row, run.key_is_live(row, stop));
                UNROLLED for (int j = 0; j < 8; ++j) d_k[j] *= logit_slope(a, k[j]);
            }
            store(run.rows_of(a.d_k), row, narrowed(d_k));
            store(run.rows_of(a.d_v), row, narrowed(read(shared.values.at[i])));
        }
    }
}

KERNEL(THREADS, WIDTH == 64 ? 2 : 1) right_gradients(ARGUMENT Factorised a) {
    sweep_keys(Run(a, a.keys), a.incoming, shared_as<KeyShared, SHARED_right_gradients>());
}

union DocumentShared {
    StreamingShared streaming;
    QueryShared queries;
    KeyShared keys;
};

// `parts` is room for one summary in each block, and so is `incoming`.
KERNEL(THREADS, 1) document_gradients(ARGUMENT Factorised a) {
    DocumentShared& shared = shared_as<DocumentShared, SHARED_document_gradients>();
    float d_theta = 0.0f;
    Run::each_inner_document(a, [&](const Run& run) {
        summarise(run, a.incoming, shared.streaming);
        __syncthreads();
        d_theta += sweep_queries(run, shared.queries);
        __syncthreads();
        sweep_keys(run, a.parts, shared.keys);
        __syncthreads();
    });
    store_theta_gradient(Run(a), d_theta);
}
