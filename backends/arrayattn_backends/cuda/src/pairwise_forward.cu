// The streaming softmax. The launcher defines FORWARD_ROWS, the queries of one block.
#include "pair.cuh"

using ForwardSweep = Sweep<false, FORWARD_ROWS>;
constexpr int WARP_ROWS = ForwardSweep::WARP_ROWS, R = ForwardSweep::R;
using Pairs = Sums<WARP_ROWS, TILE>;

// A row's peak moves only for a logit this far above it, which is rare.
constexpr float HEADROOM = 4.0f;
// One instruction can subtract the peak and change to base 2, but it rounds the peak. Up to this
// size that moves a share by at most 2^-16, which 16-bit data cannot show.
constexpr float MODEST = 256.0f;

union ForwardShared {
    ForwardSweep::Shared sweep;
    Finished<FORWARD_ROWS> finished;
};

struct Softmax {
    WeightedRows<WARP_ROWS, ANY_GAIN> out;
    float peak[R];
    float total[R];  // the four threads of a row each hold a part

    // Starts a row from so many logits that add no value.
    DEVICE void start(int r, float logit, int count) {
        peak[r] = fmaxf(logit, LOWEST);
        total[r] = 0.25f * count * exp_of(below_peak(logit, peak[r]));
    }

    // Turns logits into probabilities of an unknown total, and counts them.
    DEVICE void weigh(Pairs& logits) {
        float largest[R], offset[R];
        bool unusual = false;
        UNROLLED for (int r = 0; r < R; ++r) {
            largest[r] = logits.at[r][0];
            UNROLLED for (int c = 1; c < Pairs::C; ++c) {
                largest[r] = fmaxf(largest[r], logits.at[r][c]);
            }
            unusual |= largest[r] - peak[r] > HEADROOM || (NARROW && fabsf(peak[r]) > MODEST);
            offset[r] = -LOG2E * peak[r];
        }
        unusual = __any_sync(WHOLE_WARP, unusual);
        if (unusual) {
            float shrink[R];
            UNROLLED for (int r = 0; r < R; ++r) {
                const float higher = fmaxf(max_across<4>(largest[r]), peak[r]);
                shrink[r] = exp_of(peak[r] - higher);
                peak[r] = higher;
                total[r] *= shrink[r];
            }
            out.shrink(shrink);
        }
        if (unusual || !NARROW) {
            logits.each(
                [&](float& x, int r, int) { x = below_peak(x, peak[r]), offset[r] = 0.0f; });
        }
        logits.each([&](float& x, int r, int) {
            x = ptx::exp2(fmaf(x, LOG2E, offset[r]));
            total[r] += x;
        });
    }
};

// A sink, or the keys that are not streamed, count once: in the first split.
DEVICE void start(Softmax& softmax, const ForwardSweep& sweep) {
    const Pairwise& a = sweep.a;
    const bool has_sink = a.sinks.data && sweep.split == 0;
    const float sink = has_sink ? sweep.rows_of(a.sinks).at<float>() : LOWEST;
    UNROLLED for (int r = 0; r < R; ++r) softmax.start(r, sink, has_sink);
    if constexpr (FAR_FIELD) {
        const HeadWords<Far> of_head = head_words<Far>(a, sweep.head);
        UNROLLED for (int r = 0; r < R; ++r) {
            const int count = sweep.split == 0 ? sweep.far_keys(r) : 0;
            if (count == 0) continue;
            FarPair far(a, sweep.batch, sweep.head, of_head, sweep.row_of(r));
            softmax.start(r, Far::logit(far), count);
        }
    }
}

DEVICE void hide_columns(Pairs& pairs, const Visible<R>& visible, float hidden) {
    pairs.each([&](float& x, int, int c) { x = visible.has(visible.rows[0], c) ? x : hidden; });
}

DEVICE void hide(Pairs& pairs, const Visible<R>& visible, float hidden) {
    if (visible.by_row) {
        pairs.each([&](float& x, int r, int c) { x = visible(r, c) ? x : hidden; });
    } else if (visible.columns != ~0u) {
        hide_columns(pairs, visible, hidden);
    }
}

// Puts NaN where a spoiled key is not hidden.
DEVICE void spoil(Pairs& pairs, unsigned spoiled, float hidden) {
    if (!spoiled) return;
    pairs.each([&](float& x, int, int c) {
        if (Visible<R>::has(spoiled >> sum_column(0), c) && x != hidden) x = not_a_number();
    });
}

DEVICE void finish(const ForwardSweep& sweep, Softmax& softmax, Finished<FORWARD_ROWS>& finished) {
    const Pairwise& a = sweep.a;
    const bool whole = a.splits == 1;
    const auto partial = [&](int row) {
        const long long pair = static_cast<long long>(sweep.batch) * a.heads + sweep.head;
        return a.partial + ((pair * a.queries.length + row) * a.splits + sweep.split) * (WIDTH + 4);
    };
    float factor[R];
    UNROLLED for (int r = 0; r < R; ++r) {
        const float total = SOFTMAX ? sum_across<4>(softmax.total[r]) : 1.0f;
        factor[r] = softmax.out.unit[r] * a.kept_scale * (whole ? inverse_of(total) : 1.0f);
        const int row = sweep.row_of(r);
        if (row >= a.queries.length || lane() % 4 != 0) continue;
        (whole ? sweep.rows_of(a.peak).at<float>(row) : partial(row)[WIDTH]) = softmax.peak[r];
        (whole ? sweep.rows_of(a.total).at<float>(row) : partial(row)[WIDTH + 1]) = total;
    }
    finished.take(softmax.out.sums, [&](int r) { return factor[r]; });
    __syncthreads();

    const Frequencies frequencies(a, sweep.head);
    const int count = min(FORWARD_ROWS, a.queries.length - sweep.first_row);
    ROLLED for (int i = own_row(); i < count; i += THREADS / ROW_LANES) {
        const int row = sweep.first_row + i;
        if (whole) {
            store_output(a, sweep.batch, sweep.head, row, read(finished.rows[i]), frequencies);
        } else {
            write(partial(row), read(finished.rows[i]));
        }
    }
}

KERNEL(THREADS, 2) pairwise_forward(ARGUMENT Pairwise a) {
    ForwardShared& shared = shared_as<ForwardShared, SHARED_pairwise_forward>();
    const ForwardSweep sweep(a, shared.sweep);
    sweep.load_own();
    const OwnRows<WARP_ROWS, WIDTH <= 128, false> queries(sweep.own_rows(0));
    const HeadWords<Rule> of_head = head_words<Rule>(a, sweep.head);
    Softmax softmax;
    start(softmax, sweep);

    sweep.run([&](int tile, const ForwardSweep::Streamed& keys, const Visible<R>& visible) {
        const Pairs dots = queries.times(keys.features);
        Kept kept[R][Pairs::C];
        const auto pair = [&](int r, int c) {
            return Pair<ForwardSweep>(sweep, of_head, keys, tile, r, c, dots.at[r][c], kept[r][c]);
        };
        Pairs weights;
        weights.each([&](float& x, int r, int c) {
            auto at = pair(r, c);
            at.read_lags();
            x = SOFTMAX ? Rule::logit(at) : 1.0f;
        });
        hide(weights, visible, SOFTMAX ? -infinity() : 0.0f);
        if constexpr (SOFTMAX) {
            spoil(weights, sweep.spoiled_in(keys), -infinity());
            softmax.weigh(weights);
        }
        weights.each([&](float& x, int r, int c) {
            auto at = pair(r, c);
            at.own_probability = x;
            x = at.dropped(Rule::weight(at));
        });
        if constexpr (!SOFTMAX) spoil(weights, sweep.spoiled_in(keys), 0.0f);
        softmax.out.add(weights, keys.values);
    });
    finish(sweep, softmax, shared.finished);
}
