// The gradients, in two sweeps that each recompute the weights, so that no two blocks add to one
// number: one owns queries and also sums the parameters' gradients, the other owns keys and values.
#include "sweep.cuh"

constexpr int BLOCK_ROWS = 64;

template <bool OwnsKeys>
using BackwardSweep = Sweep<OwnsKeys, BLOCK_ROWS, true>;

struct Ending {
    Finished<BLOCK_ROWS> finished;
    float d_norm2[BLOCK_ROWS];
    float d_omega[THREADS / ROW_LANES][WIDTH / 2];
    float d_noise[THREADS / 32][6];
};

union BackwardShared {
    SweepShared<BLOCK_ROWS, true> sweep;
    Ending ending;
};

// A thread's sums, apart from the gradients of whole rows.
struct Partial {
    float d_norm2[2];
    rfa::Noise<float> d_noise;
    float d_alibi;
};

// The cap matters only where rounding swamps the logits, and there it keeps the weight finite.
DEVICE float weight_of(float logit, const Tokens& queries, int i) {
    return exp_of(fminf(below_peak(logit, queries.peak[i]), HEADROOM)) * queries.share[i];
}

DEVICE rfa::PairGradient<float> score_backward(bool student, const rfa::Head<float>& parameters,
                                               const rfa::Lag<float>& lag,
                                               const rfa::LagSlopes<float>& slopes,
                                               const rfa::Score<float>& s, float dot,
                                               float key_norm2, float d_logit, float d_decay,
                                               rfa::Noise<float>& d_noise) {
    return student ? rfa::score_backward<true>(parameters, lag, slopes, s, dot, key_norm2, d_logit,
                                               d_decay, d_noise)
                   : rfa::score_backward<false>(parameters, lag, slopes, s, dot, key_norm2, d_logit,
                                                d_decay, d_noise);
}

DEVICE void add_far_field(const BackwardSweep<false>& sweep, const rfa::Head<float>& parameters,
                          Partial& partial) {
    rfa::LagSlopes<float> slopes;
    const rfa::Lag<float> far = rfa::far_terms(parameters, slopes);
    const Tokens& queries = sweep.own_tokens();
    const bool student = sweep.a.student;
    UNROLLED for (int r = 0; r < 2; ++r) {
        const int count = sweep.far_keys(sweep.warp_row() + sum_row(r)), i = sweep.own_token(r);
        if (count == 0 || lane() % 4 != 0) continue;
        const auto s = score(student, parameters, far, 0.0f, queries.norm2[i], 0.0f);
        const float d_logit = -queries.delta[i] * count * weight_of(s.logit, queries, i);
        partial.d_norm2[r] += score_backward(student, parameters, far, slopes, s, 0.0f, 0.0f,
                                             d_logit, 0.0f, partial.d_noise).query_norm2;
    }
}

// On entry `dots` is q.k and `flows` is cotangent.v. On return they are the gradient of q.k and the
// weight of the value.
template <bool OwnsKeys>
DEVICE void differentiate(const BackwardSweep<OwnsKeys>& sweep, int tile,
                          const typename BackwardSweep<OwnsKeys>::Streamed& streamed,
                          const rfa::Head<float>& parameters, float slope, Sums<16, TILE>& dots,
                          Sums<16, TILE>& flows, Partial& partial) {
    const unsigned hidden = sweep.hidden_pairs(tile, streamed);
    const Tokens& queries = OwnsKeys ? streamed.tokens : sweep.own_tokens();
    const Tokens& keys = OwnsKeys ? sweep.own_tokens() : streamed.tokens;
    const auto query_of = [&](int r, int c) {
        return OwnsKeys ? sum_column(c) : sweep.own_token(r);
    };
    const auto key_of = [&](int r, int c) { return OwnsKeys ? sweep.own_token(r) : sum_column(c); };
    const auto weight = [&](float logit, int r, int c) {
        return select(hidden >> (8 * r + c) & 1, 0.0f, weight_of(logit, queries, query_of(r, c)));
    };

    if constexpr (ROBUST) {
        with_rule(sweep.a, [&](auto timed, bool student) {
            dots.each([&](float& dot, int r, int c) {
                const int i = query_of(r, c);
                const float key_norm2 = keys.norm2[key_of(r, c)];
                rfa::LagSlopes<float> slopes;
                const auto lag =
                    sweep.template lag<decltype(timed)::value>(parameters, streamed, r, c, slopes);
                const auto s = score(student, parameters, lag, dot, queries.norm2[i], key_norm2);
                const float p = weight(s.logit, r, c), flow = flows.at[r][c];
                const float d_logit = p * (lag.decay * flow - queries.delta[i]);
                const auto d = score_backward(student, parameters, lag, slopes, s, dot, key_norm2,
                                              d_logit, p * flow, partial.d_noise);
                partial.d_norm2[r] += OwnsKeys ? d.key_norm2 : d.query_norm2;
                dot = d.dot;
                flows.at[r][c] = p * lag.decay;
            });
        });
    } else {
        sweep.dot_logits(dots, tile, slope);
        dots.each([&](float& x, int r, int c) {
            const float p = weight(x, r, c);
            x = p * (flows.at[r][c] - queries.delta[query_of(r, c)]);
            flows.at[r][c] = p;
        });
        if (!OwnsKeys && sweep.a.alibi.data) {
            dots.each(
                [&](float x, int r, int c) { partial.d_alibi -= x * sweep.distance(tile, r, c); });
        }
    }
}

// Takes the finished gradients of the ready rows back to the rows as they were given.
template <bool OwnsKeys, bool Values>
DEVICE void store_gradients(const BackwardSweep<OwnsKeys>& sweep, const Ending& ending) {
    const Pairwise& a = sweep.a;
    const Side& own = sweep.own;
    const Rows features = sweep.ready(own.ready_features);
    const Rows target = sweep.rows_of(Values ? own.d_values : own.d_features);
    const Frequencies frequencies(a, sweep.head);
    const int count = min(BLOCK_ROWS, own.length - sweep.first_row);
    ROLLED for (int i = own_row(); i < count; i += THREADS / ROW_LANES) {
        const int row = sweep.first_row + i;
        Eight gradient = read(ending.finished.rows[i]);
        if constexpr (ROBUST && !Values) {
            const Eight x = load(features, row, true);
            UNROLLED for (int j = 0; j < 8; ++j) gradient[j] += 2.0f * ending.d_norm2[i] * x[j];
        }
        if (ROBUST && (Values ? a.rotate_values != 0 : a.omega.data != nullptr)) {
            gradient = Rotation(frequencies, time_of(own, sweep.batch, row))(gradient);
        }
        store(target, row, narrowed(gradient));
    }
}

// A pair of rows turns by omega times its lag, so omega's gradient is the cross product of each own
// row with the others' sum, weighted by lag. Weighting each row's gradient by its own time would be
// the same on paper, but those terms cancel, and the error would grow with the length.
// The queries' sweep covers the scores, and the keys' sweep covers the values.
template <bool OwnsKeys>
DEVICE Sums<16, TILE> times_lag(const BackwardSweep<OwnsKeys>& sweep, int tile,
                                const typename BackwardSweep<OwnsKeys>::Streamed& streamed,
                                Sums<16, TILE> weights) {
    if (sweep.a.lags) {
        weights.each([&](float& w, int r, int c) { w *= sweep.places_apart(tile, r, c); });
    } else {
        weights.each([&](float& w, int r, int c) { w *= sweep.time_apart(streamed, r, c); });
    }
    return weights;
}

template <bool OwnsKeys>
DEVICE void sum_cross_products(const BackwardSweep<OwnsKeys>& sweep, Ending& ending) {
    const Rows rows = sweep.ready(OwnsKeys ? sweep.own.ready_values : sweep.own.ready_features);
    const bool rotated = !OwnsKeys || sweep.a.rotate_values;
    const int count = rotated ? min(BLOCK_ROWS, sweep.own.length - sweep.first_row) : 0;
    float sums[4] = {};
    ROLLED for (int i = own_row(); i < count; i += THREADS / ROW_LANES) {
        const Eight x = read(ending.finished.rows[i]), y = load(rows, sweep.first_row + i, true);
        UNROLLED for (int c = 0; c < 4; ++c)
            sums[c] += x[2 * c] * y[2 * c + 1] - x[2 * c + 1] * y[2 * c];
    }
    UNROLLED for (int c = 0; c < 4; ++c) ending.d_omega[own_row()][own_column() / 2 + c] = sums[c];
}

template <bool OwnsKeys>
DEVICE void store_parameter_gradients(const BackwardSweep<OwnsKeys>& sweep, Ending& ending,
                                      const Partial& partial) {
    const Pairwise& a = sweep.a;
    constexpr int COUNT = ROBUST ? 6 : 1;
    if constexpr (!OwnsKeys) {
        const rfa::Noise<float>& d = partial.d_noise;
        const float sums[6] = {
            ROBUST ? d.mu : partial.d_alibi, d.sigma2, d.eta2, d.gamma2, d.nu, d.tau};
        UNROLLED for (int i = 0; i < COUNT; ++i) {
            const float sum = sum_across<32>(sums[i]);
            if (lane() == 0) ending.d_noise[warp()][i] = sum;
        }
    }
    __syncthreads();

    const long long batch = sweep.batch;
    const int query_blocks = sweep.blocks_of(a.queries), i = thread();
    if (ROBUST && i < a.omega.width) {
        const long long block = batch * (query_blocks + sweep.blocks_of(a.keys)) +
                                (OwnsKeys ? query_blocks : 0) + sweep.block;
        float sum = 0.0f;
        for (int row = 0; row < THREADS / ROW_LANES; ++row) sum += ending.d_omega[row][i];
        a.d_omega[(block * a.heads + sweep.head) * a.omega.width + i] = sum;
    }
    if (!OwnsKeys && a.d_noise && i < COUNT) {
        const long long block = batch * query_blocks + sweep.block;
        float sum = 0.0f;
        for (int w = 0; w < THREADS / 32; ++w) sum += ending.d_noise[w][i];
        a.d_noise[(block * COUNT + i) * a.heads + sweep.head] = sum;
    }
}

template <bool OwnsKeys>
DEVICE void sweep_backward(const Pairwise& a, BackwardShared& shared) {
    const BackwardSweep<OwnsKeys> sweep(a, shared.sweep);
    sweep.load_own();
    constexpr bool HELD = WIDTH == 64 && !ROBUST;
    const OwnRows<16, HELD> features(sweep.own_rows(0)), values(sweep.own_rows(1));

    Gradients d_features, d_values, lagged;
    Partial partial = {};
    rfa::Head<float> parameters = {};
    float slope = 0.0f;
    if constexpr (ROBUST) {
        parameters = head_parameters(a, sweep.head);
        if constexpr (!OwnsKeys) add_far_field(sweep, parameters, partial);
    } else if (a.alibi.data) {
        slope = sweep.rows_of(a.alibi).template at<float>();
    }

    sweep.run([&](int tile, const auto& streamed) {
        Sums<16, TILE> dots = features.times(streamed.features);
        Sums<16, TILE> flows = values.times(streamed.values);
        differentiate(sweep, tile, streamed, parameters, slope, dots, flows, partial);
        if constexpr (ROBUST) {
            lagged.add(times_lag(sweep, tile, streamed, OwnsKeys ? flows : dots),
                       OwnsKeys ? streamed.values : streamed.features);
        }
        d_features.add(dots, streamed.features);
        if constexpr (OwnsKeys) d_values.add(flows, streamed.values);
    });

    Ending& ending = shared.ending;
    const auto publish = [&](const Gradients& gradients, float scale) {
        __syncthreads();
        ending.finished.take(gradients.sums, [&](int r) { return scale * gradients.factor(r); });
        __syncthreads();
    };
    if constexpr (ROBUST) {
        UNROLLED for (int r = 0; r < 2; ++r) {
            const float sum = sum_across<4>(partial.d_norm2[r]);
            if (lane() % 4 == 0) ending.d_norm2[16 * warp() + sum_row(r)] = sum;
        }
        publish(lagged, 1.0f);
        sum_cross_products(sweep, ending);
    }
    publish(d_features, ROBUST ? 1.0f : a.scale);
    store_gradients<OwnsKeys, false>(sweep, ending);
    if constexpr (OwnsKeys) {
        publish(d_values, 1.0f);
        store_gradients<OwnsKeys, true>(sweep, ending);
    }
    store_parameter_gradients(sweep, ending, partial);
}

KERNEL(THREADS, 2) query_gradients(ARGUMENT Pairwise a) {
    sweep_backward<false>(a, shared_as<BackwardShared, SHARED_query_gradients>());
}

KERNEL(THREADS, 2) key_gradients(ARGUMENT Pairwise a) {
    sweep_backward<true>(a, shared_as<BackwardShared, SHARED_key_gradients>());
}
