// All of a chunk's step that needs no state. With S the state before the chunk, it leaves
//
//     written = solved_values + solved_feedback.S
//     reads = faded_readers.S + pairs.written
//     the next state = rate.S + faded_keys transposed.written
//
// `pairs` and `feeds` hold what each reader and each feedback takes of each key, a key to a row.

struct Sight {
    int first;
    uint seen, fed;
};

INLINE uint rows_between(int first, int stop) {
    return (stop < kRows ? (1u << stop) - 1u : ~0u) & ~0u << first;
}

INLINE Sight sight_of(const LOCAL Call& call, int chunk, int row) {
    const int start = chunk % call.chunks * call.span, token = row / call.slots;
    const int count = smaller(call.span, call.tokens - start), own = token * call.slots;
    const int batch = chunk / call.chunks / call.heads;
    const int opens = document_start(call, batch, start + smaller(token, count - 1));
    const int first = opens < start ? -1 : (opens - start) * call.slots;
    if (token >= count) return {first, 0u, 0u};
    const int stop = has_bit(call.before, row) ? own : own + call.slots;
    return {first, rows_between(larger(first, 0), stop), rows_between(larger(first, 0), own)};
}

// Under a decay for each feature, no matrix product is safe. A lane takes its reader back through
// the keys instead, for some of the features.
INLINE void sum_by_feature(const LOCAL Call& call, const GLOBAL float* readers, Long rows,
                           uint seen, int first, int count, SHARED float* to) {
    const GLOBAL float* keys = call.keys + rows * kWidth;
    const GLOBAL float* fades = call.fades + rows * kWidth;
    float sums[kRows] = {};
    ROLLED for (int d = first; d < first + count; d += 4) {
        Floats<4> reader = floats_at<4>(readers + lane_of(call) * kWidth + d);
        UNROLL for (int j = kRows - 1; j >= 0; --j) {
            const Floats<4> key = floats_at<4>(keys + j * kWidth + d);
            const Floats<4> fade = floats_at<4>(fades + j * kWidth + d);
            UNROLL for (int c = 0; c < 4; ++c) {
                sums[j] += reader.x[c] * key.x[c];
                if (has_bit(seen, j)) reader.x[c] *= fade.x[c];
            }
        }
    }
    UNROLL for (int j = 0; j < kRows; ++j) to[j * kPitch + lane_of(call)] = sums[j];
}

INLINE void run(const LOCAL Call& call) {
    const int chunk = block_of(call), warp = warp_of(call), lane = lane_of(call);
    const int place = place_of(call);
    const Long rows = Long(chunk) * kRows;
    GLOBAL int* table = call.table + Long(chunk) * kTable;
    const Sight sight = sight_of(call, chunk, lane);
    if (warp == 0) {
        table[kFirst + lane] = sight.first;
        table[kSeen + lane] = int(sight.seen), table[kFed + lane] = int(sight.fed);
    }

    // Two warps serve the readers and two the feedback. Without that, all may serve the readers.
    const int warps = call.by_feature && !call.has_feedback ? 4 : 2;
    const bool is_feedback = warp >= warps, has_work = call.has_feedback || !is_feedback;
    const GLOBAL float* readers = (is_feedback ? call.feedback : call.readers);
    const uint seen = is_feedback ? sight.fed : sight.seen;
    SHARED float* parts = shared_of(call) + (is_feedback ? 2 * kSquare : 0);
    if (has_work && call.by_feature) {
        const int part = warp % warps, count = kWidth / warps;
        sum_by_feature(call, readers + rows * kWidth, rows, seen, part * count, count,
                       parts + part * kSquare);
    } else if (has_work) {
        const int top = 16 * (warp % 2);
        const Band band = row_products<kWidth, true>(call, readers + (rows + top) * kWidth,
                                                     call.keys + rows * kWidth);
        put_band(call, band, parts + top, 1, kPitch);
    }
    GLOBAL_BARRIER;

    const int d = smaller(place, kWidth - 1);
    float fades[kRows];
    UNROLL for (int j = 0; j < kRows; ++j) {
        fades[j] = call.by_feature ? call.fades[(rows + j) * kWidth + d] : call.fades[rows + j];
    }
    if (has_work && warp % warps == 0) {
        GLOBAL float* kept = is_feedback ? call.feeds : call.pairs;
        float factor = 1.0f;
        UNROLL for (int j = kRows - 1; j >= 0; --j) {
            float sum = parts[j * kPitch + lane];
            UNROLL for (int part = 1; part < 4; ++part) {
                const bool is_written = call.by_feature && part < warps;
                if (is_written) sum += parts[part * kSquare + j * kPitch + lane];
            }
            sum = has_bit(seen, j) ? sum * factor : 0.0f;
            if (has_bit(seen, j) && !call.by_feature) factor *= fades[j];
            kept[(rows + j) * kRows + lane] = parts[j * kPitch + lane] = sum;
        }
    } else if (warp == 1) {
        uint seen_by = 0u;
        UNROLL_4 for (int i = 0; i < kRows; ++i) {
            seen_by |= (uint(table[kSeen + i]) >> lane & 1u) << i;
        }
        table[kSeenBy + lane] = int(seen_by);
    }
    BARRIER;

    const SHARED float* feeds = shared_of(call) + 2 * kSquare;
    if (place < kWidth) {
        const Long column = rows * kWidth + d;
        const int last_first = table[kFirst + kRows - 1];
        float x[kRows], y[kRows], later = 1.0f, earlier = 1.0f, through = 1.0f;
        UNROLL for (int j = 0; j < kRows; ++j) x[j] = call.keys[column + j * kWidth];
        UNROLL for (int j = kRows - 1; j >= 0; --j) {
            call.faded_keys[column + j * kWidth] = j >= last_first ? x[j] * later : 0.0f;
            later *= fades[j];
        }
        int continuing = 0;  // the rows that see the state come first
        UNROLL for (int j = 0; j < kRows; ++j) {
            continuing += int(table[kFirst + j] < 0);
            x[j] = call.readers[column + j * kWidth];
            y[j] = call.has_feedback ? call.feedback[column + j * kWidth] : 0.0f;
        }
        UNROLL for (int j = 0; j < kRows; ++j) {
            if (has_bit(call.starts, j)) earlier = through;
            through *= fades[j];
            const float reader = x[j] * (has_bit(call.before, j) ? earlier : through);
            call.faded_readers[column + j * kWidth] = j < continuing ? reader : 0.0f;
            if (!call.has_feedback) continue;
            call.solved_feedback[column + j * kWidth] = j < continuing ? y[j] * earlier : 0.0f;
        }
        if (call.has_feedback) {
            GLOBAL float* solved = call.solved_feedback + column;
            solve<kWidth, false>(feeds, table, continuing, solved, solved);
        }
    }
    ROLLED for (int e = place; call.has_feedback && e < kValueWidth; e += kGroup) {
        const Long column = rows * kValueWidth + e;
        solve<kValueWidth, false>(feeds, table, kRows, call.values + column,
                                  call.solved_values + column);
    }
}
