// The factorised engine's right factor. A thread follows one feature of one head along the tokens.
// With `peak` the highest of a document's logits, a token's weight is exp(logit - peak).

struct Key { float logit, slope; };

INLINE Key key_at(const thread Call& call, int token, long at) {
    const float k = !call.has_key_mask || call.key_mask[token] ? call.k[at] : -INFINITY;
    if (call.is_linear && k > 0.0f) return {metal::precise::log(1.0f + k), 1.0f / (1.0f + k)};
    return {k, 1.0f};
}

INLINE void run(const thread Call& call) {
    const int feature = place_in_grid(call), index = feature / call.width;
    if (index >= call.batch * call.heads) return;
    const int row = index / call.heads * call.tokens;
    const long start = long(index) * call.tokens * call.width + feature % call.width;

    for (int first = 0, stop = 0; first < call.tokens; first = stop) {
        stop = call.stops[row + first];
        float peak = -FLT_MAX;
        for (int n = first; n < stop; ++n) {
            peak = metal::max(peak, key_at(call, row + n, start + n * call.width).logit);
        }
        Sum total = {};
        for (int n = first; n < stop; ++n) {
            const long at = start + n * call.width;
            const Key key = key_at(call, row + n, at);
            const float weight = metal::precise::exp(key.logit - peak);
            total.add(weight);
            call.weights[at] = weight, call.slopes[at] = weight * key.slope;
        }
        for (int n = first; n < stop; ++n) {
            call.peaks[start + n * call.width] = peak;
            call.totals[start + n * call.width] = total.value;
        }
    }
}
