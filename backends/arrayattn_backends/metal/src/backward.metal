// What the two backward sweeps share.

INLINE Tokens cotangent_tokens(const thread Call& call, const thread Head& head) {
    const constant long* strides = call.cotangent_strides;
    const long first = head_offset(strides, head.batch, head.head);
    return {call.cotangent + first, strides[2], strides[3], call.value_width};
}

// A pair with its weight and gradients. `d_weight` is the cotangent's product with its value.
INLINE Pair pulled(const thread Call& call, const thread Head& head, uint stream, int i, int j,
                   float product, float d_weight, int wanted) {
    // A query's peak, the reciprocal of its total, and its mean. If the row is not finite, the
    // second is NaN, or zero if its cotangent is.
    const device float* row = call.statistics + 3 * (long(head.index) * call.queries + i);
    const float factor = dropout(call, stream, head.start + i, j);
    Pair pair = pair_at(call, head, i, j, product);
    const float logit = Rule::logit(pair);
    if (kSoftmax) {
        const float probability = fast_exp(op::minimum(logit - row[0], 0.0f)) * row[1];
        pair.given_probability = logit == -INFINITY || row[1] == 0.0f ? 0.0f : probability;
    } else {
        pair.given_probability = row[1] == 0.0f ? 0.0f : 1.0f;
        if (!is_finite(row[1])) pair.given_probability = Rule::weight(pair) == 0.0f ? 0.0f : NAN;
    }
    pair.given_d_weight = d_weight * factor;
    pair.given_mean = kSoftmax ? row[2] : 0.0f;
    pair.wanted = wanted;
    Rule::pull(pair);
    pair.weight *= factor;
    return pair;
}

// A lane's share of the sums of the rule's gradients over its row. The last stays zero.
struct Sums { float x[Rule::kGradients + 1]; };

INLINE void add_gradients(thread Sums& sums, const thread Pair& pair, int chosen) {
    UNROLL for (int g = 0; g < Rule::kGradients; ++g) {
        if (chosen >> g & 1) sums.x[g] += pair.gradients[g];
    }
}

// Completes the sums, and stores them for a row that exists. `call.sums` is (B, H, N, gradients).
INLINE void finish(const thread Call& call, thread Sums& sums, int chosen, long row, bool exists) {
    const bool stores = exists && column_of(call.lane, 0) == 0;
    UNROLL for (int g = 0; g < Rule::kGradients; ++g) {
        if (chosen >> g & 1) sums.x[g] = row_sum(sums.x[g]);
        if (stores) call.sums[row * Rule::kGradients + g] = sums.x[g];
    }
}
