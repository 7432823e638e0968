// The gradients of a chunk's terms, from the state before it and the gradient of the state after.

// One feature of a chunk's keys and decays.
struct Feature {
    float keys[kRows], fades[kRows], d_keys[kRows], d_decays[kRows];
};

// A reader takes `from_state` of the state, and `weights` of the keys that it has `seen`, all
// times the cotangent of what it read. This gives its gradient, and adds to the feature's. That of
// a decay is what had gathered before it times what reads through it, so nothing is subtracted.
template <class Weights>
INLINE float pull_reader(LOCAL Feature& own, float reader, uint seen, float from_state,
                         Weights weights, int stride) {
    float gathered[kRows], sum = from_state;
    UNROLL for (int first = 0; first < kRows; first += 8) {
        if ((seen >> first & 255u) == 0u) continue;
        UNROLL for (int j = first; j < first + 8; ++j) {
            gathered[j] = sum;
            const float taken = weights[j * stride] * own.keys[j];
            if (has_bit(seen, j)) sum = sum * own.fades[j] + taken;
        }
    }
    UNROLL for (int first = kRows - 8; first >= 0; first -= 8) {
        if ((seen >> first & 255u) == 0u) continue;
        UNROLL for (int j = first + 7; j >= first; --j) {
            const float weight = weights[j * stride];
            if (!has_bit(seen, j)) continue;
            own.d_keys[j] += weight * reader;
            reader *= own.fades[j];
            own.d_decays[j] += reader * gathered[j];
        }
    }
    return sum;
}

struct Bands {
    Band halves[2];
};

// Eight more columns of the product of a chunk's rows with 32 features of a state.
INLINE void add_columns(const LOCAL Call& call, LOCAL Bands& sums, const GLOBAL float* rows,
                        const GLOBAL float* state) {
    rows += tile_start(call, kValueWidth), state += square_start<false>(call, kWidth);
    const Tile upper = tile_at(rows, kValueWidth);
    const Tile lower = tile_at(rows + 16 * kValueWidth, kValueWidth);
    UNROLL for (int n = 0; n < 4; ++n) {
        const Floats<2> right = square_at<false>(state + 8 * n, kWidth);
        add_product<kExact>(sums.halves[0].tiles[n], upper, right);
        add_product<kExact>(sums.halves[1].tiles[n], lower, right);
    }
}

INLINE void put_bands(const LOCAL Call& call, Bands sums, GLOBAL float* to) {
    UNROLL for (int h = 0; h < 2; ++h) {
        put_band(call, sums.halves[h], to + 16 * h * kWidth, kWidth, 1);
    }
}

// What each vector takes of either state, left where its gradient will be. The result is the
// product of the lane's feature of the two states.
INLINE float meet_states(const LOCAL Call& call, int chunk) {
    const Long rows = Long(chunk) * kRows, values = rows * kValueWidth;
    const Long start = Long(chunk) * kValueWidth * kWidth + 32 * warp_of(call);
    Bands of_readers = {}, of_keys = {}, of_feedback = {};
    float overlap = 0.0f;
    ROLLED for (int e = 0; e < kValueWidth; e += 8) {
        const GLOBAL float* state = call.states + start + e * kWidth;
        const GLOBAL float* d_state = call.d_states + start + e * kWidth;
        UNROLL for (int i = 0; i < 8; ++i) {
            overlap += (state + lane_of(call))[i * kWidth] * (d_state + lane_of(call))[i * kWidth];
        }
        add_columns(call, of_readers, call.d_reads + values + e, state);
        add_columns(call, of_keys, call.written + values + e, d_state);
        if (call.has_feedback) add_columns(call, of_feedback, call.d_values + values + e, state);
    }
    const Long features = rows * kWidth + 32 * warp_of(call);
    put_bands(call, of_readers, call.d_readers + features);
    put_bands(call, of_keys, call.d_keys + features);
    if (call.has_feedback) put_bands(call, of_feedback, call.d_feedback + features);
    return overlap;
}

struct Reader {
    float value, from_state;
    uint seen;
};

// The chunk's readers, and after them its feedback.
INLINE Reader reader_of(const LOCAL Call& call, int chunk, int number) {
    const GLOBAL int* table = call.table + Long(chunk) * kTable + number % kRows;
    const Long at = (Long(chunk) * kRows + number % kRows) * kWidth + place_of(call);
    const GLOBAL float* values = number < kRows ? call.readers : call.feedback;
    const float from_state = (number < kRows ? call.d_readers : call.d_feedback)[at];
    const uint seen = uint(table[number < kRows ? kSeen : kFed]);
    return {values[at], table[kFirst] < 0 ? from_state : 0.0f, seen};
}

INLINE void run(const LOCAL Call& call) {
    const int chunk = block_of(call), warp = warp_of(call), place = place_of(call);
    const Long rows = Long(chunk) * kRows;
    const GLOBAL int* table = call.table + Long(chunk) * kTable;
    SHARED float* d_pairs = shared_of(call);  // a reader to a row
    if (call.has_feedback) {
        SHARED float* feeds = shared_of(call) + 2 * kSquare;
        UNROLL for (int i = 0; i < kRows / 4; ++i) {
            const int j = 4 * i + warp;
            feeds[j * kPitch + lane_of(call)] = call.feeds[(rows + j) * kRows + lane_of(call)];
        }
        BARRIER;
        ROLLED for (int e = place; e < kValueWidth; e += kGroup) {
            const Long column = rows * kValueWidth + e;
            solve<kValueWidth, true>(feeds, table, kRows, call.d_written + column,
                                     call.d_values + column);
        }
        GLOBAL_BARRIER;
    }

    if (warp < 2 || call.has_feedback) {
        const Long top = (rows + 16 * (warp % 2)) * kValueWidth;
        const GLOBAL float* left = warp < 2 ? call.d_reads + top : call.d_values + top;
        const GLOBAL float* right = call.written + rows * kValueWidth;
        const Band band = row_products<kValueWidth, kExact>(call, left, right);
        put_band(call, band, d_pairs + 16 * warp * kPitch, kPitch, 1);
    }
    const float overlap = place < kWidth ? meet_states(call, chunk) : 0.0f;
    GLOBAL_BARRIER;
    if (place >= kWidth) return;

    const Long column = rows * kWidth + place;
    Feature own = {};
    UNROLL for (int j = 0; j < kRows; ++j) {
        own.keys[j] = call.keys[column + j * kWidth];
        own.fades[j] = call.by_feature ? call.fades[column + j * kWidth] : call.fades[rows + j];
    }
    // The next state is one more reader, of the last document.
    const int last_first = table[kFirst + kRows - 1], count = call.has_feedback ? 2 * kRows : kRows;
    pull_reader(own, 1.0f, ~0u << larger(last_first, 0), last_first < 0 ? overlap : 0.0f,
                call.d_keys + column, kWidth);
    Reader ahead = reader_of(call, chunk, 0);
    ROLLED for (int i = 0; i < count; ++i) {
        const Reader reader = ahead;
        if (i + 1 < count) ahead = reader_of(call, chunk, i + 1);
        (i < kRows ? call.d_readers : call.d_feedback)[column + i % kRows * kWidth] =
            pull_reader(own, reader.value, reader.seen, reader.from_state, d_pairs + i * kPitch, 1);
    }
    UNROLL for (int j = 0; j < kRows; ++j) {
        call.d_keys[column + j * kWidth] = own.d_keys[j];
        if (call.wants_decay) call.d_decays[column + j * kWidth] = own.d_decays[j];
    }
}
