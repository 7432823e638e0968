// Takes a strip of the state's columns through a run of chunks, as prepare.h says. Going back, the
// state's gradient takes the same steps with the keys and the feedback exchanged:
//
//     d_written = pairs transposed.d_reads + faded_keys.dS
//     the earlier dS = rate.dS + solved_feedback transposed.d_written
//                              + faded_readers transposed.d_reads
//
// Each warp holds a quarter of the features, transposed, so that its sums are a left factor as they
// lie. A launch that `summarises` finds each run's affine map for join.h: what the run makes of a
// state of zeros and, in further strips, what it makes of the identity when nothing is given.

enum { kTiles = kWidth / 32, kStripPitch = kStrip + 4, kPlane = kRows * kStripPitch };
// In shared memory: each warp's share of two products, two left factors, and the pairs.
enum { kReadParts = 4 * kPlane, kKept = 8 * kPlane, kSecond = 9 * kPlane, kPairs = 10 * kPlane };

// A warp's features of a chunk's rows. With registers to spare they are fetched a step ahead.
enum { kHoldsFactors = kFetchesAhead && (!kExact || kWidth <= 64) };

template <bool kAlong>
struct Factor {
    const GLOBAL float* rows;
    Floats<2> squares[4][kTiles];
};

template <bool kAlong>
INLINE void fetch(const LOCAL Call& call, LOCAL Factor<kAlong>& factor, const GLOBAL float* array,
                  int chunk) {
    const int start = warp_of(call) * 8 * kTiles + square_start<kAlong>(call, kWidth);
    factor.rows = array + (Long(chunk) * kRows * kWidth + start);
    UNROLL for (int i = 0; i < 4 * kTiles * kHoldsFactors; ++i) {
        const int r = i / kTiles, f = i % kTiles;
        factor.squares[r][f] = square_at<kAlong>(factor.rows + 8 * (r * kWidth + f), kWidth);
    }
}

template <bool kAlong>
INLINE Floats<2> square_of(const LOCAL Factor<kAlong>& factor, int r, int f) {
    if (kHoldsFactors) return factor.squares[r][f];
    return square_at<kAlong>(factor.rows + 8 * (r * kWidth + f), kWidth);
}

struct State {
    Tile tiles[kTiles];
};

// The warp's share of factor.state, into its own plane.
template <bool kAlong>
INLINE void read_state(const LOCAL Call& call, const LOCAL State& state,
                       const LOCAL Factor<kAlong>& factor, SHARED float* planes) {
    Band sums = {};
    UNROLL for (int f = 0; f < kTiles; ++f) {
        UNROLL for (int r = 0; r < 4; ++r) {
            add_product<kExact>(sums.tiles[r], state.tiles[f], square_of(factor, r, f));
        }
    }
    put_band(call, sums, planes + warp_of(call) * kPlane, 1, kStripPitch);
}

template <bool kAlong>
INLINE void add_writes(const LOCAL Call& call, LOCAL State& sums,
                       const LOCAL Factor<kAlong>& factor, const SHARED float* plane) {
    plane += tile_column(call) * kStripPitch + tile_row(call);
    UNROLL for (int r = 0; r < 4; ++r) {
        const SHARED float* from = plane + 8 * r * kStripPitch;
        const Tile left = {{{{from[0], from[kStripPitch]}}, {{from[8], from[kStripPitch + 8]}}}};
        UNROLL for (int f = 0; f < kTiles; ++f) {
            add_product<kExact>(sums.tiles[f], left, square_of(factor, r, f));
        }
    }
}

// Between the products, a thread has four columns of one row.
INLINE int own_row(const LOCAL Call& call) { return place_of(call) / 4; }
INLINE int own_column(const LOCAL Call& call) { return place_of(call) % 4 * 4; }

INLINE int own_feature(const LOCAL Call& call, int f) {
    return 8 * (warp_of(call) * kTiles + f) + tile_column(call);
}

struct Share {
    Floats<4> given, pairs[2];
    Floats<2> rates[kTiles];
    int first, last_first;
    uint partners;
};

INLINE Share share_of(const LOCAL Call& call, int chunk, int left) {
    const GLOBAL int* table = call.table + Long(chunk) * kTable;
    const Long row = Long(chunk) * kRows + own_row(call);
    Share share = {};
    if (left < kValueWidth) {
        share.given = floats_at<4>(call.given + row * kValueWidth + left + own_column(call));
    }
    UNROLL for (int n = 0; n < 2; ++n) {
        share.pairs[n] = floats_at<4>(call.pairs + row * kRows + 16 * n + own_column(call));
    }
    UNROLL for (int f = 0; f < kTiles; ++f) {
        share.rates[f] = floats_at<2>(call.rates + Long(chunk) * kWidth + own_feature(call, f));
    }
    share.first = table[kFirst + own_row(call)], share.last_first = table[kFirst + kRows - 1];
    share.partners = uint(table[(kBackward ? kSeenBy : kSeen) + own_row(call)]);
    return share;
}

INLINE void put_own(const LOCAL Call& call, int plane, Floats<4> x, bool counts) {
    SHARED float* to = shared_of(call) + plane + own_row(call) * kStripPitch + own_column(call);
    UNROLL for (int c = 0; c < 4; ++c) to[c] = counts ? x.x[c] : 0.0f;
}

INLINE void put_pairs(const LOCAL Call& call, const LOCAL Share& share) {
    SHARED float* to = shared_of(call) + kPairs + own_row(call) * kPitch + own_column(call);
    UNROLL for (int i = 0; i < 8; ++i) to[i / 4 * 16 + i % 4] = share.pairs[i / 4].x[i % 4];
}

INLINE Floats<4> sum_of_parts(const LOCAL Call& call, int planes, bool counts) {
    const SHARED float* from =
        shared_of(call) + planes + own_row(call) * kStripPitch + own_column(call);
    Floats<4> sums = {};
    UNROLL for (int i = 0; i < 16; ++i) {
        sums.x[i % 4] += floats_at<4>(from + i / 4 * kPlane).x[i % 4];
    }
    UNROLL for (int c = 0; c < 4; ++c) sums.x[c] = counts ? sums.x[c] : 0.0f;
    return sums;
}

// Adds the plane's rows that the thread's row meets, each times its pair.
INLINE void add_pairs(const LOCAL Call& call, LOCAL Floats<4>& sums, uint partners, int plane) {
    const SHARED float* pairs = shared_of(call) + kPairs + own_row(call) * (kBackward ? kPitch : 1);
    const SHARED float* rows = shared_of(call) + plane + own_column(call);
    UNROLL for (int j = 0; j < kRows; ++j) {
        const float pair = pairs[j * (kBackward ? 1 : kPitch)];
        const Floats<4> row = floats_at<4>(rows + j * kStripPitch);
        UNROLL for (int c = 0; c < 4; ++c) {
            if (has_bit(partners, j)) sums.x[c] += pair * row.x[c];
        }
    }
}

// States in scratch memory are transposed, with `columns` rows of kWidth each.
INLINE Long state_offset(const LOCAL Call& call, Long number, int columns, int left) {
    return (number * columns + left) * kWidth + warp_of(call) * 8 * kTiles;
}

INLINE void put_state(const LOCAL Call& call, const LOCAL State& state, GLOBAL float* to) {
    to += tile_start(call, kWidth);
    UNROLL for (int i = 0; i < 2 * kTiles; ++i) {
        put_floats(to + i % 2 * 8 * kWidth + i / 2 * 8, state.tiles[i / 2].rows[i % 2]);
    }
}

INLINE State first_state(const LOCAL Call& call, int index, int part, int left) {
    const Initial initial = initial_of(call, index);
    const Long number = Long(index) * call.runs + part;
    const Long start = state_offset(call, number, kValueWidth, left) + tile_start(call, kWidth);
    State state;
    UNROLL for (int f = 0; f < kTiles; ++f) {
        if (call.has_entering) {
            state.tiles[f] = tile_at(call.entering + start + 8 * f, kWidth);
            continue;
        }
        UNROLL for (int i = 0; i < 4; ++i) {
            const int d = own_feature(call, f) + i % 2, e = left + tile_row(call) + i / 2 * 8;
            state.tiles[f].rows[i / 2].x[i % 2] =
                call.summarises ? float(e - kValueWidth == d) : entry_of(initial, d, e);
        }
    }
    return state;
}

INLINE void run(const LOCAL Call& call) {
    const int columns = kValueWidth + (call.summarises ? kWidth : 0), strips = columns / kStrip;
    const int left = block_of(call) % strips * kStrip, part = block_of(call) / strips % call.runs;
    const int index = block_of(call) / strips / call.runs, direction = kBackward ? -1 : 1;
    const int count = smaller(call.run_chunks, call.chunks - part * call.run_chunks);
    int chunk = index * call.chunks + part * call.run_chunks + (kBackward ? count - 1 : 0);

    const GLOBAL float* reading = kBackward ? call.faded_keys : call.solved_feedback;
    const GLOBAL float* writing = kBackward ? call.solved_feedback : call.faded_keys;
    const bool reads = kBackward || call.has_solved_feedback;
    const bool writes = !kBackward || call.has_solved_feedback;
    const bool has_readers = kBackward || call.wants_reads;
    Factor<true> read_factor = {};
    Factor<false> write_factor = {};
    Factor<!kBackward> readers = {};
    if (reads) fetch(call, read_factor, reading, chunk);
    if (writes) fetch(call, write_factor, writing, chunk);
    if (has_readers) fetch(call, readers, call.faded_readers, chunk);
    Share ahead = {};
    if (kFetchesAhead) ahead = share_of(call, chunk, left);
    State state = first_state(call, index, part, left), excess = {};

    ROLLED for (int step = 0; step < count; ++step, chunk += direction) {
        const int next = step + 1 < count ? chunk + direction : chunk;
        const Share share = kFetchesAhead ? ahead : share_of(call, chunk, left);
        if (call.keeps) {
            put_state(call, state, call.states + state_offset(call, chunk, kValueWidth, left));
        }
        if (reads) {
            read_state(call, state, read_factor, shared_of(call));
            fetch(call, read_factor, reading, next);
        }
        if (kBackward) {
            put_own(call, kReadParts, share.given, true);
            put_pairs(call, share);
        } else if (has_readers) {
            read_state(call, state, readers, shared_of(call) + kReadParts);
            fetch(call, readers, call.faded_readers, next);
        }
        BARRIER;

        const bool continues = share.first < 0, carries_on = own_row(call) >= share.last_first;
        Floats<4> written = sum_of_parts(call, 0, reads && (kBackward ? carries_on : continues));
        Floats<4> found = sum_of_parts(call, kReadParts, !kBackward && has_readers && continues);
        if (kBackward) {
            add_pairs(call, written, share.partners, kReadParts);
            put_own(call, kSecond, share.given, continues);
        } else {
            UNROLL for (int c = 0; c < 4; ++c) written.x[c] += share.given.x[c];
            put_own(call, kSecond, written, true);
            put_pairs(call, share);
        }
        put_own(call, kKept, written, kBackward ? continues : carries_on);
        const Long row = Long(chunk) * kRows + own_row(call);
        const Long own = row * kValueWidth + left + own_column(call);
        if (call.keeps) put_floats(call.written + own, written);
        if (kFetchesAhead) ahead = share_of(call, next, left);
        BARRIER;

        if (!kBackward && has_readers) {
            add_pairs(call, found, share.partners, kSecond);
            put_floats(call.reads + own, found);
        }
        State added = {};
        if (writes) {
            add_writes(call, added, write_factor, shared_of(call) + kKept);
            fetch(call, write_factor, writing, next);
        }
        if (kBackward) {
            add_writes(call, added, readers, shared_of(call) + kSecond);
            fetch(call, readers, call.faded_readers, next);
        }
        UNROLL for (int i = 0; i < 4 * kTiles; ++i) {
            const int f = i / 4, h = i / 2 % 2, c = i % 2;
            const bool restarts = share.last_first >= 0;
            if (restarts) state.tiles[f].rows[h].x[c] = 0.0f;
            fade_and_add(state.tiles[f].rows[h].x[c], excess.tiles[f].rows[h].x[c],
                         restarts ? 0.0f : share.rates[f].x[c], added.tiles[f].rows[h].x[c]);
        }
    }

    if (call.summarises) {
        const Long number = Long(index) * call.runs + part;
        put_state(call, state, call.maps + state_offset(call, number, columns, left));
    } else if (part == (kBackward ? 0 : call.runs - 1)) {
        const Last last = last_of(call, index);
        UNROLL for (int i = 0; i < 4 * kTiles; ++i) {
            const int f = i / 4, h = i / 2 % 2, c = i % 2;
            set_entry(last, own_feature(call, f) + c, left + tile_row(call) + 8 * h,
                      state.tiles[f].rows[h].x[c]);
        }
    }
}
