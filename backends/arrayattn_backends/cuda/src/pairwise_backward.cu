// The gradients, in two sweeps that each recompute the weights, so that no two blocks add to one
// number: one owns queries, and the other keys and values.
#include "operand_gradients.cuh"

using Gradients = WeightedRows<16, true, (WIDTH > 64 ? 32 : WIDTH)>;

struct Ending {
    Finished<BLOCK_ROWS> finished;
    float d_norm2[BLOCK_ROWS];
    float d_omega[THREADS / ROW_LANES][WIDTH / 2];
    float of_warp[WARPS][32];
};

template <bool OwnsKeys>
union BackwardShared {
    struct {
        SweepShared<OwnsKeys, BLOCK_ROWS> sweep;
        float squares[WANTS_TABLE && !OwnsKeys ? WARPS * sizeof(Square) / 4 : 4];
    } during;
    Ending ending;
};

// Where registers are short, the pairs on one diagonal follow each other. Their lag's terms are
// then held only briefly.
template <class Visit>
DEVICE void each_pair(Pairs& pairs, Visit visit) {
    if constexpr (CROWDED) {
        UNROLLED for (int c = 0; c < Pairs::C; ++c) {
            const int below = (c + 2) % Pairs::C;
            visit(pairs.at[0][c], 0, c);
            visit(pairs.at[1][below], 1, below);
        }
    } else {
        pairs.each(visit);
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
        if constexpr (READS_NORMS && !Values) {
            const Eight x = finite_part(load(features, row, true));
            const float twice = ending.d_norm2[i] * (OwnsKeys ? 2.0f : 2.0f * a.scale * a.scale);
            UNROLLED for (int j = 0; j < 8; ++j) gradient[j] += twice * x[j];
        }
        if (Values ? a.rotate_values != 0 : a.omega.data != nullptr) {
            gradient = Rotation(frequencies, time_of<OwnsKeys>(a, sweep.batch, row))(gradient);
        }
        store(target, row, narrowed(gradient));
    }
}

// A pair of rows turns by omega times its lag, so omega's gradient is the cross product of each own
// row with the others' sum, weighted by lag. Weighting each row's gradient by its own time would be
// the same on paper, but those terms cancel, and the error would grow with the length.
// The queries' sweep covers the scores, and the keys' sweep covers the values.
template <bool OwnsKeys>
DEVICE void store_omega_gradient(const BackwardSweep<OwnsKeys>& sweep, Ending& ending) {
    const Pairwise& a = sweep.a;
    const Rows rows = sweep.ready(OwnsKeys ? sweep.own.ready_values : sweep.own.ready_features);
    const bool rotated = !OwnsKeys || a.rotate_values;
    const int count = rotated ? min(BLOCK_ROWS, sweep.own.length - sweep.first_row) : 0;
    float sums[4] = {};
    ROLLED for (int i = own_row(); i < count; i += THREADS / ROW_LANES) {
        const Eight x = read(ending.finished.rows[i]);
        const Eight y = finite_part(load(rows, sweep.first_row + i, true));
        UNROLLED for (int c = 0; c < 4; ++c) {
            sums[c] += x[2 * c] * y[2 * c + 1] - x[2 * c + 1] * y[2 * c];
        }
    }
    UNROLLED for (int c = 0; c < 4; ++c) ending.d_omega[own_row()][own_column() / 2 + c] = sums[c];
    __syncthreads();

    if (thread() >= a.omega.width) return;
    const long long query_blocks = sweep.blocks_of(a.queries);
    const long long block = sweep.batch * (query_blocks + sweep.blocks_of(a.keys)) +
                            (OwnsKeys ? query_blocks : 0) + sweep.block;
    float sum = 0.0f;
    for (int row = 0; row < THREADS / ROW_LANES; ++row) sum += ending.d_omega[row][thread()];
    a.d_omega[(block * a.heads + sweep.head) * a.omega.width + thread()] = OwnsKeys ? -sum : sum;
}

template <bool OwnsKeys>
DEVICE void sweep_backward(const Pairwise& a, BackwardShared<OwnsKeys>& shared) {
    using S = BackwardSweep<OwnsKeys>;
    using T = Terms<false>;
    constexpr bool WANTS_FEATURES = OwnsKeys ? WANTS_K : WANTS_Q;
    const S sweep(a, shared.during.sweep);
    sweep.load_own();
    // While registers last.
    constexpr bool HELD = WIDTH == 64 && !READS_NORMS && !WANTS_OMEGA && !READS_PAIRS;
    const OwnRows<16, HELD, OwnsKeys> features(sweep.own_rows(0)), values(sweep.own_rows(1));
    const HeadWords<Rule> of_head = head_words<Rule>(a, sweep.head);

    Gradients d_features, d_values, lagged;
    Partial partial = {};
    if constexpr (FAR_FIELD && !OwnsKeys) add_far_field(sweep, partial);

    sweep.run([&](int tile, const typename S::Streamed& streamed, const Visible<2>& visible) {
        // These become the gradient of q.k, and the weight of the value.
        Pairs dots = features.times(streamed.features), d_weights = {};
        if constexpr (READS_D_WEIGHTS) d_weights = values.times(streamed.values);
        Pairs by_lag, of_lag[PLACES];
        each_pair(dots, [&](float& dot, int r, int c) {
            Kept kept;
            Pair<S> pair(sweep, of_head, streamed, tile, r, c, dot, kept);
            pair.read_lags();
            const float d_weight =
                DROPOUT ? pair.dropped(d_weights.at[r][c] * a.kept_scale) : d_weights.at[r][c];
            Pull<OwnsKeys> at = {pair, partial, of_lag, d_weight, 0.0f, 0.0f};
            const float peak = at.query_float(T::PEAK);
            at.own_probability = 1.0f;
            const float probability =
                SOFTMAX ? probability_from(Rule::logit(at), peak, at.query_float(T::LOG_SCALE))
                        : select(Rule::weight(at) != 0.0f, peak, 1.0f);
            at.own_probability = select(visible(r, c), probability, 0.0f);
            Rule::pull(at);
            dot = at.d_dot, d_weights.at[r][c] = at.dropped(at.weight);
            if (WANTS_OMEGA)
                by_lag.at[r][c] = (OwnsKeys ? d_weights.at[r][c] : dot) * at.time_lag();
        });
        if constexpr (READS_PAIRS && !OwnsKeys) {
            UNROLLED for (int i = 0; i < OPERANDS; ++i) {
                if (summed_by(i) == Summed::pair) store_pairs(sweep, tile, i, of_lag[i]);
            }
        }
        if constexpr (WANTS_TABLE && !OwnsKeys) {
            Square& square = reinterpret_cast<Square*>(shared.during.squares)[warp()];
            UNROLLED for (int i = 0; i < OPERANDS; ++i) {
                if (summed_by(i) != Summed::lag) continue;
                add_diagonals(sweep, tile, i, of_lag[i], partial.clipped[i], square);
            }
        }
        if constexpr (WANTS_OMEGA)
            lagged.add(by_lag, OwnsKeys ? streamed.values : streamed.features);
        if constexpr (WANTS_FEATURES) d_features.add(dots, streamed.features);
        if constexpr (OwnsKeys && WANTS_V) d_values.add(d_weights, streamed.values);
    });

    Ending& ending = shared.ending;
    const auto publish = [&](const Gradients& gradients, float scale) {
        __syncthreads();
        ending.finished.take(gradients.sums, [&](int r) { return scale * gradients.unit[r]; });
        __syncthreads();
    };
    if constexpr (WANTS_OMEGA) {
        publish(lagged, OwnsKeys ? a.kept_scale : a.scale);
        store_omega_gradient(sweep, ending);
    }
    if constexpr (WANTS_FEATURES) {
        UNROLLED for (int r = 0; READS_NORMS && r < 2; ++r) {
            const float sum = sum_across<4>(partial.of_row[OF_NORM2][r]);
            if (lane() % 4 == 0) ending.d_norm2[16 * warp() + sum_row(r)] = sum;
        }
        publish(d_features, a.scale);
        store_gradients<OwnsKeys, false>(sweep, ending);
    }
    if constexpr (OwnsKeys && WANTS_V) {
        publish(d_values, a.kept_scale);
        store_gradients<OwnsKeys, true>(sweep, ending);
    }
    store_operand_gradients(sweep, partial, ending.of_warp);
}

KERNEL(THREADS, 2) query_gradients(ARGUMENT Pairwise a) {
    sweep_backward(a, shared_as<BackwardShared<false>, SHARED_query_gradients>());
}

KERNEL(THREADS, 2) key_gradients(ARGUMENT Pairwise a) {
    sweep_backward(a, shared_as<BackwardShared<true>, SHARED_key_gradients>());
}
