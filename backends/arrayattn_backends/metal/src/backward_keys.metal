// The gradients of k, v and key operands, for each query head. A threadgroup takes 32 keys.
//
// With `by_lag`, each pair counts times its lag, which is what omega's gradient is made of.

INLINE void run(const thread Call& call) {
    const int blocks = (call.keys + kRows - 1) / kRows, block = call.group % blocks;
    const Head head = head_with_terms(call, call.group / blocks, true);
    const int j = kRows * block + 8 * call.simd + row_of(call.lane);
    const int last = metal::min(kRows * (block + 1), call.keys) - 1;
    const int wanted = call.wanted & kOfKeys;
    const uint stream = stream_of(call, head);
    const Span span = queries_near(call, head, j);
    const Span all = {queries_near(call, head, kRows * block).first,
                      queries_near(call, head, last).stop};

    const bool is_real = j < call.keys && is_real_key(call, head, j);
    const Features key = or_stand_in(load(call, key_tokens(call, head), j, is_real));
    const Features value = or_stand_in(load(call, value_tokens(call, head), j, is_real));
    Features dk = {}, dv = {};
    Sums sums = {};
    for (int first = all.first; first < all.stop; first += kColumns) {
        first = next_listed(call, head, block, call.keys, first, call.queries);
        if (first >= all.stop) break;
        BARRIER;
        stage(call, head, call.tile, query_tokens(call, head), first, all.stop, false);
        stage(call, head, call.second_tile, cotangent_tokens(call, head), first, all.stop, false);
        BARRIER;
        int seen = 0;
        UNROLL for (int n = 0; n < kHeld; ++n) {
            const int i = first + column_of(call.lane, n);
            if (span.holds(i) && is_allowed(call, head, i, j)) seen |= 1 << n;
        }
        if (!metal::simd_any(seen != 0)) continue;

        const Pairs dots = products(call, key, call.tile);
        const Pairs d_weights = products(call, value, call.second_tile);
        Pairs d_dots = {}, weights = {};
        UNROLL for (int n = 0; n < kHeld; ++n) {
            if (!(seen >> n & 1)) continue;
            const int i = first + column_of(call.lane, n);
            const Pair pair = pulled(call, head, stream, i, j, dots.x[n], d_weights.x[n], wanted);
            const float factor = call.by_lag ? pair.time_lag() : 1.0f;
            d_dots.x[n] = pair.d_dot * factor, weights.x[n] = pair.weight * factor;
            add_gradients(sums, pair, kOfKeys);
        }
        if (call.wants_rows) add_weighted(call, dk, d_dots, call.tile);
        if (call.wants_values) add_weighted(call, dv, weights, call.second_tile);
    }

    const long row = long(head.index) * call.keys + j;
    finish(call, sums, kOfKeys, row, j < call.keys);
    if (j >= call.keys) return;
    UNROLL for (int n = 0; n < kWidth / 4; ++n) {
        dk.x[n] = dk.x[n] * call.scale + 2.0f * sums.x[kKeyNorm] * key.x[n];
    }
    store(call, dk, call.dk + row * call.width, call.width);
    store(call, dv, call.dv + row * call.value_width, call.value_width);
}
