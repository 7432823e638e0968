// AGF and linear attention: sum the keys of each run, merge the runs, then attend.
#include "factorised_sums.cuh"

constexpr int STREAMING_BLOCKS = WIDTH == 64 ? 2 : 1;

KERNEL(THREADS, STREAMING_BLOCKS) sum_keys(ARGUMENT Factorised a) {
    summarise(Run(a, a.keys), a.parts, shared_as<StreamingShared, SHARED_sum_keys>());
}

// A thread follows one entry of `values` through the runs; those of column 0 also keep the rest.
KERNEL(THREADS, 1) merge_runs(ARGUMENT Merge a) {
    const int columns = a.parts.values.width;
    const unsigned blocks = (a.width * columns + THREADS - 1) / THREADS, pair = blockIdx.x / blocks;
    const int entry = blockIdx.x % blocks * THREADS + thread(), d = entry / columns,
              e = entry % columns;
    const int batch = pair / a.heads, head = pair % a.heads;
    if (d >= a.width) return;

    float peak = LOWEST, total = 0.0f, value = 0.0f;
    const auto add = [&](const Summaries& from, long long index) {
        const float other = Rows(from.peak, index, head).at<float>(d), higher = fmaxf(peak, other);
        const float mine = exp_of(peak - higher), theirs = exp_of(other - higher);
        total = mine * total + theirs * Rows(from.total, index, head).at<float>(d);
        value = mine * value + theirs * Rows(from.values, index, head).at<float>(d, e);
        peak = higher;
    };
    const auto put = [&](const Summaries& to, long long index) {
        Rows(to.values, index, head).at<float>(d, e) = value;
        if (e > 0) return;
        Rows(to.peak, index, head).at<float>(d) = peak;
        Rows(to.total, index, head).at<float>(d) = total;
    };
    const auto part = [&](int i) { return static_cast<long long>(batch) * a.runs + i; };
    const auto document = [&](int i) {
        const int begin = i / 2 * a.run, end = min(begin + a.run, a.keys);
        return Rows(a.first, batch, 0).at<int>(i % 2 ? end - 1 : begin);
    };
    ROLLED for (int i = 0, waiting = 0; i < a.runs; ++i) {
        add(a.parts, part(i));
        if (!a.first.data || (i + 1 < a.runs && document(i + 1) == document(i))) continue;
        ROLLED for (; waiting <= i; ++waiting) put(a.seen, part(waiting));
        peak = LOWEST, total = value = 0.0f;
    }
    put(a.whole, batch);
}

DEVICE Eight left_factor(const Factorised& a, const Stored& q, const Stored& s,
                         const Features& features, const float* totals, const Eight& share) {
    Eight left = unfiltered(a, widened(q), features, totals, share);
    if (a.s.data) {
        const Eight x = sigmoid(widened(s));
        Eight filter, term, previous = {};
        UNROLLED for (int i = 0; i < 8; ++i) filter[i] = features.theta[0], term[i] = 1.0f;
        _Pragma("unroll 2") for (int n = 0; n < a.order; ++n) {
            const float* step = a.recurrence + 3 * n;
            const float coefficient = features.theta[n + 1];
            UNROLLED for (int i = 0; i < 8; ++i) {
                const float next = (step[0] * x[i] + step[1]) * term[i] - step[2] * previous[i];
                previous[i] = term[i], term[i] = next;
                filter[i] += coefficient * next;
            }
        }
        UNROLLED for (int i = 0; i < 8; ++i) left[i] *= filter[i];
    }
    return operands(left);
}

DEVICE void apply_summary(const Run& run, StreamingShared& shared) {
    const Factorised& a = run.a;
    const Rows queries = run.rows_of(a.q), gates = run.rows_of(a.s), out = run.rows_of(a.out);

    Stored next_q[2], next_s[2];
    const auto fetch_row = [&](int start, int p) {
        const int row = start + p * ROWS_AT_ONCE + own_row();
        next_q[p] = fetch(queries, row, row < run.end);
        next_s[p] = fetch(gates, row, row < run.end);
    };
    UNROLLED for (int p = 0; p < 2; ++p) fetch_row(run.begin, p);
    load_incoming(run, a.incoming, shared.features, shared.state);
    __syncthreads();
    const Eight share = inverses_of(read(shared.features.total));

    ROLLED for (int start = run.begin; start < run.end; start += STEP) {
        UNROLLED for (int p = 0; p < 2; ++p) {
            const Stored q = next_q[p], s = next_s[p];
            fetch_row(start + STEP, p);
            write(shared.factor.at[p * ROWS_AT_ONCE + own_row()],
                  left_factor(a, q, s, shared.features, shared.features.total, share));
        }
        __syncthreads();
        BlockSums<STEP, WIDTH> sums;
        sums.add<WIDTH>(shared.factor.plain(), shared.state.plain());
        sums.write_to(shared.values);
        __syncthreads();
        UNROLLED for (int p = 0; p < 2; ++p) {
            const int i = p * ROWS_AT_ONCE + own_row();
            if (start + i < run.end) store(out, start + i, narrowed(read(shared.values.at[i])));
        }
    }
}

KERNEL(THREADS, STREAMING_BLOCKS) attend_whole(ARGUMENT Factorised a) {
    apply_summary(Run(a, a.queries), shared_as<StreamingShared, SHARED_attend_whole>());
}

// `incoming` is room for one summary in each block.
KERNEL(THREADS, 1) attend_documents(ARGUMENT Factorised a) {
    StreamingShared& shared = shared_as<StreamingShared, SHARED_attend_documents>();
    Run::each_inner_document(a, [&](const Run& run) {
        summarise(run, a.incoming, shared);
        __syncthreads();
        apply_summary(run, shared);
        __syncthreads();
    });
}
