// The streaming softmax. The launcher defines FORWARD_ROWS, the queries of one block.
#include "sweep.cuh"

using ForwardSweep = Sweep<false, FORWARD_ROWS, false>;
constexpr int WARP_ROWS = ForwardSweep::WARP_ROWS, R = WARP_ROWS / 8;

union ForwardShared {
    ForwardSweep::Shared sweep;
    Finished<FORWARD_ROWS> finished;
};

struct Softmax {
    Sums<WARP_ROWS, WIDTH> out = {};
    float peak[R];
    float total[R];  // the four threads of a row each hold a part

    // Turns logits into weights, and counts them.
    DEVICE void weigh(Sums<WARP_ROWS, TILE>& logits) {
        float largest[R];
        bool rising = false;
        UNROLLED for (int r = 0; r < R; ++r) largest[r] = peak[r];
        logits.each([&](float logit, int r, int) { largest[r] = fmaxf(largest[r], logit); });
        UNROLLED for (int r = 0; r < R; ++r) rising |= largest[r] - peak[r] > HEADROOM;
        if (__any_sync(WHOLE_WARP, rising)) {
            float shrink[R];
            UNROLLED for (int r = 0; r < R; ++r) {
                const float higher = max_across<4>(largest[r]);
                shrink[r] = exp_of(peak[r] - higher);
                peak[r] = higher;
                total[r] *= shrink[r];
            }
            out.each([&](float& sum, int r, int) { sum *= shrink[r]; });
        }
        logits.each([&](float& x, int r, int) {
            x = exp_of(below_peak(x, peak[r]));
            total[r] += x;
        });
    }
};

// The keys that are not streamed all have one logit and add no value, so the softmax starts there.
DEVICE void start_from_far_field(Softmax& softmax, const ForwardSweep& sweep,
                                 const rfa::Head<float>& parameters) {
    rfa::LagSlopes<float> unused;
    const rfa::Lag<float> far = rfa::far_terms(parameters, unused);
    UNROLLED for (int r = 0; r < R; ++r) {
        const int count = sweep.far_keys(sweep.warp_row() + sum_row(r));
        if (count == 0) continue;
        const float norm2 = sweep.own_tokens().norm2[sweep.own_token(r)];
        softmax.peak[r] = score(sweep.a.student, parameters, far, 0.0f, norm2, 0.0f).logit;
        softmax.total[r] = 0.25f * count;
    }
}

DEVICE void finish(const ForwardSweep& sweep, Softmax& softmax, Finished<FORWARD_ROWS>& finished) {
    const Pairwise& a = sweep.a;
    UNROLLED for (int r = 0; r < R; ++r) {
        softmax.total[r] = sum_across<4>(softmax.total[r]);
        const int row = sweep.warp_row() + sum_row(r);
        if (row < a.queries.length && lane() % 4 == 0) {
            sweep.rows_of(a.peak).at<float>(row) = softmax.peak[r];
            sweep.rows_of(a.total).at<float>(row) = softmax.total[r];
        }
    }
    finished.take(softmax.out, [&](int r) { return share_of(softmax.total[r]); });
    __syncthreads();

    const Frequencies frequencies(a, sweep.head);
    const Rows out = sweep.rows_of(a.out);
    const int count = min(FORWARD_ROWS, a.queries.length - sweep.first_row);
    ROLLED for (int i = own_row(); i < count; i += THREADS / ROW_LANES) {
        const int row = sweep.first_row + i;
        Eight x = read(finished.rows[i]);
        if (ROBUST && a.rotate_values) {
            x = Rotation(frequencies, time_of(a.queries, sweep.batch, row))(x);
        }
        store(out, row, narrowed(x));
    }
}

KERNEL(THREADS, 2) pairwise_forward(ARGUMENT Pairwise a) {
    ForwardShared& shared = shared_as<ForwardShared, SHARED_pairwise_forward>();
    const ForwardSweep sweep(a, shared.sweep);
    sweep.load_own();
    const OwnRows<WARP_ROWS, true> queries(sweep.own_rows(0));

    Softmax softmax;
    UNROLLED for (int r = 0; r < R; ++r) softmax.peak[r] = LOWEST, softmax.total[r] = 0.0f;
    rfa::Head<float> parameters = {};
    float slope = 0.0f;
    if constexpr (ROBUST) {
        parameters = head_parameters(a, sweep.head);
        start_from_far_field(softmax, sweep, parameters);
    } else if (a.alibi.data) {
        slope = sweep.rows_of(a.alibi).at<float>();
    }

    sweep.run([&](int tile, const ForwardSweep::Streamed& keys) {
        const unsigned hidden = sweep.hidden_pairs(tile, keys);
        Sums<WARP_ROWS, TILE> pairs = queries.times(keys.features);
        Sums<WARP_ROWS, TILE> decays;
        if constexpr (ROBUST) {
            with_rule(a, [&](auto timed, bool student) {
                pairs.each([&](float& x, int r, int c) {
                    rfa::LagSlopes<float> unused;
                    const auto lag =
                        sweep.lag<decltype(timed)::value>(parameters, keys, r, c, unused);
                    const float query_norm2 = sweep.own_tokens().norm2[sweep.own_token(r)];
                    const float key_norm2 = keys.tokens.norm2[sum_column(c)];
                    x = score(student, parameters, lag, x, query_norm2, key_norm2).logit;
                    decays.at[r][c] = lag.decay;
                });
            });
        } else {
            sweep.dot_logits(pairs, tile, slope);
        }
        if (__any_sync(WHOLE_WARP, hidden)) {
            pairs.each(
                [&](float& x, int r, int c) { x = hidden >> (8 * r + c) & 1 ? -infinity() : x; });
        }
        softmax.weigh(pairs);
        if constexpr (ROBUST) pairs.each([&](float& x, int r, int c) { x *= decays.at[r][c]; });
        add_weighted(softmax.out, pairs, keys.values);
    });
    finish(sweep, softmax, shared.finished);
}
