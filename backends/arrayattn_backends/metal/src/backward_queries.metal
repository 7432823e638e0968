// The gradients of q and of head, query, lag and pair operands. `groups` threadgroups share the
// blocks of a head's queries, and each has lag tables of its own.

// Adds a tile's gradients to a lag table that has 64 more places at each end, for clipped lags.
// Thread t takes the diagonals i - j = t modulo 64, so no two threads ever touch one place.
INLINE void add_diagonals(const thread Call& call, const thread Head& head, Pairs gradients,
                          int corner, device float* table, long reach) {
    BARRIER;
    UNROLL for (int n = 0; n < kHeld; ++n) {
        const int row = 8 * call.simd + row_of(call.lane);
        call.square[row * kColumns + column_of(call.lane, n)] = gradients.x[n];
    }
    BARRIER;
    const int t = place_in_group(call);
    const int below = ((t - corner + kColumns) & 63) - kColumns;  // a row less its column
    float total = 0.0f;
    for (int column = 0; column < kColumns; ++column) {
        const int row = column + below;
        if (0 <= row && row < kRows) total += call.square[row * kColumns + column];
    }
    const long lag = head.start + (corner + below);
    const long place = lag < -reach ? long(t) : lag > reach ? 2 * reach + 65 + t : reach + 64 + lag;
    if (t < 64) table[place] += total;
}

INLINE void sweep(const thread Call& call, const thread Head& head, int block) {
    const int i = kRows * block + 8 * call.simd + row_of(call.lane);
    const long row = long(head.index) * call.queries + i;
    const int wanted = call.wanted & (kOfQueries | kOfLags | kOfPairs);
    const uint stream = stream_of(call, head);
    const Span span = keys_near(call, head, i), all = keys_of_block(call, head, block);

    const bool exists = i < call.queries;
    const Features query = or_stand_in(load(call, query_tokens(call, head), i, exists));
    const Features cotangent = or_stand_in(load(call, cotangent_tokens(call, head), i, exists));
    Features dq = {};
    Sums sums = {};
    for (int first = all.first; first < all.stop; first += kColumns) {
        first = next_listed(call, head, block, call.queries, first, call.keys);
        if (first >= all.stop) break;
        BARRIER;
        stage(call, head, call.tile, key_tokens(call, head), first, all.stop, true);
        stage(call, head, call.second_tile, value_tokens(call, head), first, all.stop, true);
        BARRIER;
        const int seen = seen_keys(call, head, i, span, first);
        Pairs by_pair[Rule::kGradients + 1] = {};
        if (metal::simd_any(seen != 0)) {
            const Pairs dots = products(call, query, call.tile);
            const Pairs d_weights = products(call, cotangent, call.second_tile);
            Pairs d_dots = {};
            UNROLL for (int n = 0; n < kHeld; ++n) {
                if (!(seen >> n & 1)) continue;
                const int j = first + column_of(call.lane, n);
                const Pair pair =
                    pulled(call, head, stream, i, j, dots.x[n], d_weights.x[n], wanted);
                d_dots.x[n] = pair.d_dot;
                add_gradients(sums, pair, kOfQueries);
                UNROLL for (int g = 0; g < Rule::kGradients; ++g) {
                    by_pair[g].x[n] = pair.gradients[g];
                    if ((wanted & kOfPairs) >> g & 1) {
                        call.d_pairs[call.targets[2 * g] + row * call.keys + j] = pair.gradients[g];
                    }
                }
            }
            if (call.wants_rows) add_weighted(call, dq, d_dots, call.tile);
        }
        UNROLL for (int g = 0; g < Rule::kGradients; ++g) {
            if (!((wanted & kOfLags) >> g & 1)) continue;
            device float* table = call.d_lags + call.group * call.lag_places + call.targets[2 * g];
            const int corner = kRows * block - first;
            add_diagonals(call, head, by_pair[g], corner, table, call.targets[2 * g + 1]);
        }
    }

    finish(call, sums, kOfQueries, row, i < call.queries);
    const float by_norm = 2.0f * call.scale * sums.x[kQueryNorm];
    UNROLL for (int n = 0; n < kWidth / 4; ++n) {
        dq.x[n] = (dq.x[n] + by_norm * query.x[n]) * call.scale;
    }
    if (i < call.queries) store(call, dq, call.dq + row * call.width, call.width);
}

INLINE void run(const thread Call& call) {
    const Head head = head_with_terms(call, call.group / call.groups, true);
    const int last = (call.queries - 1) / kRows;
    for (int block = last - call.group % call.groups; block >= 0; block -= call.groups) {
        sweep(call, head, block);
    }
}
