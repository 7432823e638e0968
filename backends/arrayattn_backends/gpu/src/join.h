// The state that enters each run of chunks, from the runs' affine maps. A block has a strip of its
// columns, and a thread one feature.

INLINE void run(const LOCAL Call& call) {
    const int strips = kValueWidth / kStrip, length = call.run_chunks * call.span;
    const int left = block_of(call) % strips * kStrip, index = block_of(call) / strips;
    const int d = smaller(place_of(call), kWidth - 1);
    SHARED float* whole = shared_of(call);
    const Initial initial = initial_of(call, index);
    float state[kStrip];
    UNROLL for (int e = 0; e < kStrip; ++e) state[e] = entry_of(initial, d, left + e);

    ROLLED for (int step = 0; step < call.runs; ++step) {
        const int part = call.backward ? call.runs - 1 - step : step;
        const Long number = Long(index) * call.runs + part;
        UNROLL for (int e = 0; e < kStrip; ++e) {
            if (place_of(call) >= kWidth) continue;
            call.entering[(number * kValueWidth + left + e) * kWidth + d] = state[e];
            whole[d * kStrip + e] = state[e];
        }
        BARRIER;
        const GLOBAL float* map = call.maps + number * (kValueWidth + kWidth) * kWidth + d;
        const int end = smaller((part + 1) * length, call.tokens) - 1;
        UNROLL for (int e = 0; e < kStrip; ++e) state[e] = 0.0f;
        if (document_start(call, index / call.heads, end) < part * length) {
            UNROLL_4 for (int from = 0; from < kWidth; ++from) {
                const float weight = map[(kValueWidth + from) * kWidth];
                const SHARED float* row = whole + from * kStrip;
                UNROLL for (int e = 0; e < kStrip; ++e) state[e] += weight * row[e];
            }
        }
        UNROLL for (int e = 0; e < kStrip; ++e) state[e] += map[(left + e) * kWidth];
        BARRIER;
    }
}
