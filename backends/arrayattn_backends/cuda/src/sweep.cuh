// A sweep: a block owns some rows of one side, and streams the other side past them tile by tile.
// The launcher defines ROBUST, which picks RFA's rule over the dot product.
#include "warp_products.cuh"

constexpr int THREADS = 128;
// The forward pass moves a row's peak only for a logit this far above it, which is rare.
constexpr float HEADROOM = 4.0f;

template <int RowCount, bool Backward>
struct SweepShared {
    static constexpr int LAGS = RowCount + TILE;

    struct Streamed {
        RowTile<TILE> features, values;
        Tokens tokens;
        rfa::Lag<float> lags[LAGS];
        rfa::LagSlopes<float> slopes[LAGS];
    };

    RowTile<RowCount> own[Backward ? 2 : 1];  // features, then values
    Tokens tokens[RowCount / TILE];
    Streamed streamed[2];
};

// Finished sums pass through shared memory, to be rotated and stored in whole rows.
template <int RowCount>
struct alignas(16) Finished {
    float rows[RowCount][WIDTH + 8];

    template <int WarpRows, class Factor>
    DEVICE void take(const Sums<WarpRows, WIDTH>& sums, Factor factor) {
        UNROLLED for (int r = 0; r < WarpRows / 8; ++r) {
            float* row = rows[warp() * WarpRows + sum_row(r)];
            UNROLLED for (int c = 0; c < WIDTH / 4; c += 2) {
                *reinterpret_cast<float2*>(row + sum_column(c)) =
                    make_float2(sums.at[r][c] * factor(r), sums.at[r][c + 1] * factor(r));
            }
        }
    }
};

template <int RowCount>
DEVICE void start_rows(RowTile<RowCount>& tile, const Rows& rows, int first, int length) {
    constexpr int LANES = WIDTH * ITEM / 16, STEP = THREADS / LANES;
    const int offset = threadIdx.x % LANES * 16, row = threadIdx.x / LANES;
    const char* from = rows.data + (first + row) * rows.view.row + offset;
    const int available = offset < rows.view.width * ITEM ? length - first - row : 0;
    _Pragma("unroll 4") for (int i = 0; i < RowCount; i += STEP, from += STEP * rows.view.row) {
        const bool read = i < available;
        ptx::start_copy(tile.bytes[row + i] + offset, read ? from : rows.data, read);
    }
}

template <class T>
DEVICE void start_record(T& target, const void* source, bool read = true) {
    static_assert(sizeof(T) % 16 == 0 && sizeof(T) <= 16 * THREADS, "one copy a thread");
    const int offset = 16 * thread();
    if (offset < sizeof(T)) {
        ptx::start_copy(reinterpret_cast<char*>(&target) + offset,
                        static_cast<const char*>(source) + offset, read);
    }
}

template <bool OwnsKeys, int RowCount, bool Backward>
struct Sweep {
    using Shared = SweepShared<RowCount, Backward>;
    using Streamed = typename Shared::Streamed;
    static constexpr int WARP_ROWS = RowCount / (THREADS / 32), SIGN = OwnsKeys ? -1 : 1;

    const Pairwise& a;
    const Side &own, &other;
    Shared& shared;
    int batch, head, block, first_row;
    int first, last;  // the tiles to stream

    DEVICE Sweep(const Pairwise& a, Shared& shared)
        : a(a), own(OwnsKeys ? a.keys : a.queries), other(OwnsKeys ? a.queries : a.keys),
          shared(shared) {
        // Sixteen heads at a time, so that their rows stay in the L2 cache. Among those, the blocks
        // with most to do under a causal mask start first, so that the device drains evenly.
        const unsigned blocks = blocks_of(own), together = 16;
        const unsigned base = blockIdx.x / blocks / together * together;
        const unsigned count = min(together, a.batch * a.heads - base);
        const unsigned rest = blockIdx.x - base * blocks, pair = base + rest % count;
        batch = pair / a.heads, head = pair % a.heads;
        block = OwnsKeys ? rest / count : blocks - 1 - rest / count;
        first_row = block * RowCount;

        const int last_row = min(first_row + RowCount, own.length) - 1;
        const int from = max(first_seen(first_row), 0);
        const int to = min(last_seen(last_row), other.length - 1);
        first = from / TILE, last = from <= to ? to / TILE : -1;
        if constexpr (ROBUST) {
            const int2* near = static_cast<const int2*>(own.near) + first_tile(a, own, batch, head);
            int near_first = other.tiles, near_last = -1;
            ROLLED for (int tile = first_row / TILE; tile <= last_row / TILE; ++tile) {
                near_first = min(near_first, near[tile].x);
                near_last = max(near_last, near[tile].y);
            }
            first = max(first, near_first), last = min(last, near_last);
        }
    }

    DEVICE static int blocks_of(const Side& side) {
        return (side.length + RowCount - 1) / RowCount;
    }

    // The window of an own row, among the other side's rows.
    DEVICE int first_seen(int row) const {
        return row + own.position - other.position - (OwnsKeys ? a.right : a.left);
    }
    DEVICE int last_seen(int row) const {
        return row + own.position - other.position + (OwnsKeys ? a.left : a.right);
    }

    DEVICE int warp_row() const { return first_row + warp() * WARP_ROWS; }
    DEVICE Rows rows_of(const View& view) const { return Rows(view, batch, head); }
    DEVICE Rows ready(const View& view) const { return shared_rows(view, batch, head); }
    DEVICE const Tokens* tokens_of(const Side& side) const {
        return static_cast<const Tokens*>(side.tokens) + first_tile(a, side, batch, head);
    }

    // This thread's row r is entry own_token(r) of own_tokens().
    DEVICE const Tokens& own_tokens() const { return shared.tokens[warp() * WARP_ROWS / TILE]; }
    DEVICE int own_token(int r) const { return warp() * WARP_ROWS % TILE + sum_row(r); }
    DEVICE const char* own_rows(int which) const {
        return shared.own[which].bytes[warp() * WARP_ROWS];
    }

    DEVICE void load_own() const {
        start_rows(shared.own[0], ready(own.ready_features), first_row, own.length);
        if constexpr (Backward) {
            start_rows(shared.own[1], ready(own.ready_values), first_row, own.length);
        }
        if constexpr (ROBUST || Backward) {
            ROLLED for (int i = 0; i < RowCount / TILE; ++i) {
                const int tile = first_row / TILE + i;
                const bool exists = tile < own.tiles;
                start_record(shared.tokens[i], tokens_of(own) + (exists ? tile : 0), exists);
            }
        }
        ptx::finish_copies();
        __syncthreads();
    }

    // Calls visit(tile, streamed) for the tiles that this warp sees, while the next is on its way.
    template <class Visit>
    DEVICE void run(Visit visit) const {
        const Rows features = ready(other.ready_features), values = ready(other.ready_values);
        const Tokens* tokens = tokens_of(other);
        const long long table = static_cast<long long>(head) * a.table_length + a.table_origin;
        ROLLED for (int next = first; next <= last + 1; ++next) {
            // Past this barrier one buffer has arrived, and every warp has left the other.
            ptx::finish_copies();
            __syncthreads();
            if (next <= last) {
                Streamed& to = shared.streamed[next & 1];
                start_rows(to.features, features, next * TILE, other.length);
                start_rows(to.values, values, next * TILE, other.length);
                if (other.tokens) start_record(to.tokens, tokens + next);
                if (ROBUST && a.lags) {
                    const long long entry =
                        table + SIGN * (first_row - next * TILE) - (OwnsKeys ? RowCount : TILE);
                    start_record(to.lags, static_cast<const rfa::Lag<float>*>(a.lags) + entry);
                    if constexpr (Backward && !OwnsKeys) {
                        start_record(to.slopes,
                                     static_cast<const rfa::LagSlopes<float>*>(a.slopes) + entry);
                    }
                }
            }
            const int tile = next - 1, column = tile * TILE;
            const bool seen = column + TILE > first_seen(warp_row()) &&
                              column <= last_seen(warp_row() + WARP_ROWS - 1);
            if (next > first && seen && warp_row() < own.length) {
                visit(tile, shared.streamed[tile & 1]);
            }
        }
        __syncthreads();
    }

    // Bit 8 r + c is set if this thread's pair (r, c) is not allowed. Most tiles have no such pair.
    DEVICE unsigned hidden_pairs(int tile, const Streamed& streamed) const {
        const int column = tile * TILE;
        const bool cut = column < first_seen(warp_row() + WARP_ROWS - 1) ||
                         column + TILE - 1 > min(last_seen(warp_row()), other.length - 1);
        if (!cut && !a.key_mask.data) return 0;
        unsigned hidden = 0;
        ROLLED for (int c = 0; c < TILE / 4; ++c) {
            const int j = column + sum_column(c);
            bool absent = j >= other.length;
            if (!OwnsKeys && a.key_mask.data)
                absent = streamed.tokens.hidden[sum_column(c)] != 0.0f;
            UNROLLED for (int r = 0; r < WARP_ROWS / 8; ++r) {
                const int i = warp_row() + sum_row(r);
                bool out = absent || j < first_seen(i) || j > last_seen(i);
                if (OwnsKeys) out = out || own_tokens().hidden[own_token(r)] != 0.0f;
                hidden |= static_cast<unsigned>(out) << (8 * r + c);
            }
        }
        return hidden;
    }

    // The own row's position, or time, less the other's.
    DEVICE float places_apart(int tile, int r, int c) const {
        const int corner = warp_row() + own.position - other.position - tile * TILE;
        const int apart = corner + sum_row(0) - sum_column(0);
        return static_cast<float>(apart) + (8 * r - c / 2 * 8 - c % 2);
    }

    DEVICE float time_apart(const Streamed& streamed, int r, int c) const {
        const Tokens &x = own_tokens(), &y = streamed.tokens;
        const int i = own_token(r), j = sum_column(c);
        return (x.time_high[i] - y.time_high[j]) + (x.time_low[i] - y.time_low[j]);
    }

    DEVICE float distance(int tile, int r, int c) const { return fabsf(places_apart(tile, r, c)); }

    // The rounded product is never fused with what follows, so all sweeps get the same bits.
    DEVICE void dot_logits(Sums<WARP_ROWS, TILE>& dots, int tile, float slope) const {
        dots.each([&](float& x, int, int) { x = __fmul_rn(a.scale, x); });
        if (!a.alibi.data) return;
        dots.each([&](float& x, int r, int c) { x = fmaf(-slope, distance(tile, r, c), x); });
    }

    // Where a pair's lag terms stand in the streamed tables.
    DEVICE int lag_entry(int r, int c) const {
        const int apart = warp() * WARP_ROWS + sum_row(r) - sum_column(c);
        return SIGN * apart + (OwnsKeys ? RowCount : TILE);
    }

    template <bool Timed>
    DEVICE rfa::Lag<float> lag(const rfa::Head<float>& parameters, const Streamed& streamed, int r,
                               int c, rfa::LagSlopes<float>& slopes) const {
        if constexpr (Timed) {
            return rfa::lag_terms<false>(parameters, fabsf(time_apart(streamed, r, c)), slopes);
        } else {
            slopes =
                Backward && !OwnsKeys ? streamed.slopes[lag_entry(r, c)] : rfa::LagSlopes<float>{};
            return streamed.lags[lag_entry(r, c)];
        }
    }

    DEVICE int allowed_keys(int from, int to) const {
        if (from > to) return 0;
        if (!a.key_mask.data) return to - from + 1;
        const Rows counts(a.key_counts, batch, 0);
        return static_cast<int>(counts.at<long long>(to) -
                                (from ? counts.at<long long>(from - 1) : 0));
    }

    // How many of a query's allowed keys lie in tiles that are not streamed.
    DEVICE int far_keys(int row) const {
        if (row >= own.length) return 0;
        const int from = max(first_seen(row), 0), to = min(last_seen(row), other.length - 1);
        return allowed_keys(from, to) -
               allowed_keys(max(from, first * TILE), min(to, last * TILE + TILE - 1));
    }
};

template <bool Value>
struct Flag {
    static constexpr bool value = Value;
};

// Calls work(timed, student) with as much known at compile time as is worth a copy of the code.
template <class Work>
DEVICE void with_rule(const Pairwise& a, Work work) {
    if (!a.lags) {
        work(Flag<true>(), a.student != 0);
    } else if (a.student) {
        work(Flag<false>(), true);
    } else {
        work(Flag<false>(), false);
    }
}

DEVICE rfa::Score<float> score(bool student, const rfa::Head<float>& parameters,
                               const rfa::Lag<float>& lag, float dot, float query_norm2,
                               float key_norm2) {
    const auto heavy = rfa::score<true>(parameters, lag, dot, query_norm2, key_norm2);
    const auto light = rfa::score<false>(parameters, lag, dot, query_norm2, key_norm2);
    return {student ? heavy.logit : light.logit, heavy.z, student ? heavy.misfit : light.misfit};
}

// Never fused with the logit's last product, so the peak's own weight is one however large it is.
DEVICE float below_peak(float logit, float peak) { return __fsub_rn(logit, peak); }
