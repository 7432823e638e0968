// The streaming softmax. A threadgroup takes 32 queries, and one of `splits` parts of their keys.

INLINE void run(const thread Call& call) {
    const int blocks = (call.queries + kRows - 1) / kRows, split = call.group % call.splits;
    const int block = blocks - 1 - call.group / call.splits % blocks;  // the longest rows first
    const Head head = head_with_terms(call, call.group / call.splits / blocks, false);
    const int i = kRows * block + 8 * call.simd + row_of(call.lane);
    const bool leads_row = column_of(call.lane, 0) == 0;
    const uint stream = stream_of(call, head);
    const Span span = keys_near(call, head, i), all = keys_of_block(call, head, block);

    const Features query = load(call, query_tokens(call, head), i, i < call.queries);
    Features out = {};
    float peak = -FLT_MAX, total = 0.0f;
    if (call.has_sinks && split == 0) {
        peak = metal::max(call.sinks[head.head], peak);
        if (leads_row) total = fast_exp(call.sinks[head.head] - peak);
    }

    if (place_in_group(call) < kColumns) call.spoiled[place_in_group(call)] = -1;
    const int step = kColumns * call.splits;
    for (int first = all.first + kColumns * split; first < all.stop; first += step) {
        first = next_listed(call, head, block, call.queries, first, call.keys);
        if (first >= all.stop) break;
        BARRIER;
        stage(call, head, call.tile, key_tokens(call, head), first, all.stop, true);
        stage(call, head, call.second_tile, value_tokens(call, head), first, all.stop, true);
        BARRIER;
        const int seen = seen_keys(call, head, i, span, first);
        if (!metal::simd_any(seen != 0)) continue;

        const Pairs dots = products(call, query, call.tile);
        Pair pairs[kHeld];
        Pairs logits, weights;
        float highest = peak;
        UNROLL for (int n = 0; n < kHeld; ++n) {
            pairs[n] = pair_at(call, head, i, first + column_of(call.lane, n), dots.x[n]);
            logits.x[n] = (seen >> n & 1) ? Rule::logit(pairs[n]) : -INFINITY;
            highest = metal::max(highest, logits.x[n]);
        }
        highest = row_max(highest);
        const float rescale = fast_exp(peak - highest);
        float added = 0.0f;
        UNROLL for (int n = 0; n < kHeld; ++n) {
            weights.x[n] = 0.0f;
            if (seen >> n & 1) {
                pairs[n].given_probability = kSoftmax ? fast_exp(logits.x[n] - highest) : 1.0f;
                added += pairs[n].given_probability;
                const float factor = dropout(call, stream, head.start + i, pairs[n].j);
                weights.x[n] = Rule::weight(pairs[n]) * factor;
            }
        }
        if (metal::simd_any(call.spoiled[call.lane % kColumns] == first)) {
            UNROLL for (int n = 0; n < kHeld; ++n) {
                const bool counts = kSoftmax ? logits.x[n] != -INFINITY : weights.x[n] != 0.0f;
                if (counts && call.spoiled[column_of(call.lane, n)] == first) {
                    added = weights.x[n] = NAN;
                }
            }
        }
        peak = highest, total = total * rescale + added;
        UNROLL for (int n = 0; n < kWidth / 4; ++n) out.x[n] *= rescale;
        add_weighted(call, out, weights, call.second_tile);
    }

    float spoiled = 0.0f;  // a rule may make finite weights of an infinite query
    UNROLL for (int n = 0; n < kWidth / 4; ++n) spoiled = is_finite(query.x[n]) ? spoiled : NAN;
    total = row_sum(total), spoiled = row_sum(spoiled);
    if (i >= call.queries) return;
    if (total == 0.0f) spoiled = 0.0f;
    total += spoiled;
    const long row = (long(split) * call.batch * call.heads + head.index) * call.queries + i;
    const float share = kSoftmax ? 1.0f / nonzero(total) : 1.0f + spoiled;
    UNROLL for (int n = 0; n < kWidth / 4; ++n) out.x[n] *= share;
    store(call, out, call.out + row * call.value_width, call.value_width);
    if (leads_row) call.peaks[row] = peak, call.totals[row] = total;
}
