// Each document's tokens read the sum of its outer products:
//
//     state[c][o] = sum over the tokens of inner[c] * outer[o]
//     out[o] = sum over c of reader[c] * state[c][o]
//
// `extra` is one more row of the state, whose inner and reader are one. Eight lanes share a column
// o, and each holds every eighth c.

enum { kHeld = kWidth / 8, kColumnsInGroup = kThreads / 8 };

INLINE void run(const thread Call& call) {
    const int groups = (call.outer_width + kColumnsInGroup - 1) / kColumnsInGroup;
    const int index = call.group / groups, part = call.lane % 8;
    const int column = call.group % groups * kColumnsInGroup + place_in_group(call) / 8;
    const int o = metal::min(column, call.outer_width - 1);  // spare lanes repeat the last column
    const bool stores = part == 0 && column == o;

    // Query heads that share a key head come in runs of `sharing`.
    const long own = long(index) * call.tokens, shared = long(index / call.sharing) * call.tokens;
    const long read = call.backward ? shared : own, written = call.backward ? own : shared;

    for (int first = 0, stop = 0; first < call.tokens; first = stop) {
        stop = call.stops[index / call.heads * call.tokens + first];
        Sum state[kHeld] = {}, extra = {};
        for (int token = first; token < stop; ++token) {
            const device float* inner = call.inner + (written + token) * call.inner_width;
            const float outer = call.outer[(written + token) * call.outer_width + o];
            UNROLL for (int n = 0; n < kHeld; ++n) {
                if (8 * n + part < call.inner_width) state[n].add(inner[8 * n + part] * outer);
            }
            if (call.has_extra) extra.add(call.extra[(own + token) * call.outer_width + o]);
        }
        for (int token = first; token < stop; ++token) {
            const device float* reader = call.reader + (read + token) * call.inner_width;
            float total = 0.0f;
            UNROLL for (int n = 0; n < kHeld; ++n) {
                if (8 * n + part < call.inner_width) total += reader[8 * n + part] * state[n].value;
            }
            UNROLL for (int bit = 1; bit < 8; bit *= 2) {
                total += metal::simd_shuffle_xor(total, ushort(bit));
            }
            if (stores) call.out[(own + token) * call.outer_width + o] = total + extra.value;
        }
    }
}
