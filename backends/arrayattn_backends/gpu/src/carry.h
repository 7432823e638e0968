// The running peak or total that enters each chunk, from what each adds and from its fade, which is
// below zero if a document starts in it. A thread follows one feature of one head.

enum { kBatch = 8 };  // chunks whose loads are in flight together

INLINE Long chunk_at(const LOCAL Call& call, int step) {
    return Long(block_of(call)) * call.chunks + (call.backward ? call.chunks - 1 - step : step);
}

INLINE void run(const LOCAL Call& call) {
    const int d = place_of(call), batch = block_of(call) / call.heads;
    if (d >= kWidth) return;
    float value = call.is_peak ? LOWEST_PEAK : 0.0f, excess = 0.0f;
    if (call.has_initial && d < call.width) {
        value = call.initial[offset(call.initial_layout, batch, block_of(call) % call.heads, 0, d)];
    }
    ROLLED for (int done = 0; done < call.chunks; done += kBatch) {
        float own[kBatch], fades[kBatch];
        UNROLL for (int i = 0; i < kBatch; ++i) {
            const Long chunk = chunk_at(call, smaller(done + i, call.chunks - 1));
            own[i] = call.summaries[2 * chunk * kWidth + d];
            fades[i] = call.summaries[(2 * chunk + 1) * kWidth + d];
        }
        UNROLL for (int i = 0; i < kBatch; ++i) {
            if (done + i >= call.chunks) continue;
            call.entering[chunk_at(call, done + i) * kWidth + d] = value;
            if (fades[i] < 0.0f) {
                value = own[i], excess = 0.0f;
            } else if (call.is_peak) {
                value = op::maximum(value, own[i]);
            } else {
                fade_and_add(value, excess, fades[i] == 1.0f ? rate_of(0.0f) : fades[i], own[i]);
            }
        }
    }
}
