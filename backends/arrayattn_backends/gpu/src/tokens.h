// What a recurrence's generated source calls. A warp has one token at a time, and a lane every 32nd
// feature of its vectors.

enum { kKeyItems = kWidth / 32, kValueItems = kValueWidth / 32 };
#define LIKE_K UNROLL for (int n = 0; n < kKeyItems; ++n)
#define LIKE_V UNROLL for (int n = 0; n < kValueItems; ++n)
using F = float;

struct Token {
    int lane, chunk, index, batch, head, position;
    Long row;  // its first
    bool live, has_restarted;
    // Over the chunk so far. The running total is total + fade * entering.
    float decay[kKeyItems], peak[kKeyItems], total[kKeyItems], fade[kKeyItems], entering[kKeyItems];
    float sums[kSums + 1];  // the lane's share of the gradients of a head's operands
};

INLINE int column_of(const LOCAL Token& at, int n) { return at.lane + 32 * n; }

INLINE bool counts(const LOCAL Token& at, int n, int width) {
    return at.live && column_of(at, n) < width;
}

INLINE float sum_of_lanes(float x) {
    UNROLL for (int mask = 16; mask > 0; mask /= 2) x += exchanged(x, mask);
    return x;
}

INLINE float largest_of_lanes(float x) {
    UNROLL for (int mask = 16; mask > 0; mask /= 2) x = op::maximum(x, exchanged(x, mask));
    return x;
}

template <class From>
INLINE float number_at(From array, const LOCAL Long* layout, const LOCAL Token& at, int entry) {
    return float(array[offset(layout, at.batch, at.head, at.position, entry)]);
}

// Past the width, the last feature is repeated. Nothing counts it.
template <class From>
INLINE float feature_at(From array, const LOCAL Long* layout, const LOCAL Token& at, int n,
                        int width) {
    return number_at(array, layout, at, smaller(column_of(at, n), width - 1));
}

// An array of results is contiguous, with zeros for a masked token.
template <class T>
INLINE void set_result(const LOCAL Call& call, GLOBAL T* array, const LOCAL Token& at, int n,
                       int width, float x) {
    const Long token = Long(at.index) * call.tokens + at.position;
    if (column_of(at, n) < width) array[token * width + column_of(at, n)] = T(at.live ? x : 0.0f);
}

// The place of a feature in one of the token's rows of scratch memory.
INLINE Long cell(const LOCAL Token& at, int slot, int n, int padded_width) {
    return (at.row + slot) * padded_width + column_of(at, n);
}

template <bool kByFeature, class To>
INLINE void set_decay(const LOCAL Call& call, LOCAL Token& at, To fades, int n, float decay) {
    if (!(kByFeature ? counts(at, n, call.width) : at.live)) decay = 0.0f;
    at.decay[n] += decay;
    UNROLL for (int slot = 0; slot < kSlots; ++slot) {
        const float fade = slot == 0 ? op::exp(decay) : 1.0f;
        if (kByFeature) fades[cell(at, slot, n, kWidth)] = fade;
        if (!kByFeature && column_of(at, n) == 0) fades[at.row + slot] = fade;
    }
}

INLINE float earlier_peak(LOCAL Token& at, int n, float x) {
    const float earlier = at.peak[n];
    if (at.live) at.peak[n] = op::maximum(earlier, x);
    return earlier;
}

INLINE float total_of(const LOCAL Token& at, int n) {
    return at.total[n] + at.fade[n] * at.entering[n];
}

INLINE void fade_total(LOCAL Token& at, int n, float decay) {
    const float fade = at.live ? op::exp(decay) : 1.0f;
    at.total[n] *= fade, at.fade[n] *= fade;
}

INLINE float running_total(LOCAL Token& at, int n, float decay, float x) {
    fade_total(at, n, decay);
    if (at.live) at.total[n] += x;
    return total_of(at, n);
}

INLINE float later_total(LOCAL Token& at, int n, float decay, float x) {
    if (at.live) at.total[n] += x;
    const float total = total_of(at, n);
    fade_total(at, n, decay);
    return total;
}

INLINE void forget(LOCAL Token& at) {
    LIKE_K at.peak[n] = LOWEST_PEAK, at.total[n] = at.entering[n] = 0.0f, at.fade[n] = 1.0f;
}

INLINE Token start_of(const LOCAL Call& call, int chunk) {
    Token at = {};
    at.lane = lane_of(call), at.chunk = chunk, at.index = chunk / call.chunks;
    at.batch = at.index / call.heads, at.head = at.index % call.heads;
    forget(at);
#if CARRIES
    at.position = chunk % call.chunks;  // these arrays have a row for each chunk
    LIKE_K {
        if (call.has_peak) at.peak[n] = feature_at(call.peak, call.peak_layout, at, n, call.width);
        if (call.has_total) {
            at.entering[n] = feature_at(call.total, call.total_layout, at, n, call.width);
        }
    }
#endif
    return at;
}

INLINE void move_to(const LOCAL Call& call, LOCAL Token& at, int position, Long row) {
    at.position = position, at.row = row;
    at.live = !call.has_key_mask || number_at(call.key_mask, call.key_mask_layout, at, 0) != 0.0f;
}

// What carry.h reads.
INLINE void set_summary(GLOBAL float* summaries, const LOCAL Token& at, int n, float own) {
    GLOBAL float* to = summaries + 2 * Long(at.chunk) * kWidth + column_of(at, n);
    to[0] = own, to[kWidth] = at.has_restarted ? -1.0f : at.fade[n];
}

INLINE void set_carried(const LOCAL Call& call, GLOBAL float* last, const LOCAL Token& at, int n,
                        float x) {
    const bool is_last = at.position == call.tokens - 1 && at.index % call.last_step == 0;
    if (is_last && column_of(at, n) < call.width) {
        last[Long(at.index / call.last_step) * call.width + column_of(at, n)] = x;
    }
}

INLINE void set_sums(GLOBAL float* sums, const LOCAL Token& at) {
    UNROLL for (int n = 0; n < kSums; ++n) {
        const float sum = sum_of_lanes(at.sums[n]);
        if (at.lane == 0) sums[Long(at.chunk) * kSums + n] = sum;
    }
}
