// A sweep: a block owns some rows of one side, and streams the other side past them tile by tile.
#include "warp_products.cuh"
#include "plan.cuh"

constexpr int THREADS = 128, WARPS = THREADS / 32;
// The tiles that shared memory holds at a time. The widest rows leave no room for a second.
constexpr int STAGES = WIDTH * ITEM > 512 ? 1 : 2;
// The backward that has the least registers to spare. Wider ones take fewer gradients at a time.
constexpr bool CROWDED = BACKWARD && READS_NORMS && WIDTH == 128;

template <bool OwnsKeys, int RowCount>
struct SweepShared {
    static constexpr int LAGS = RowCount + TILE;

    struct Streamed {
        RowTile<TILE> features, values;
        Terms<!OwnsKeys> terms;
        float4 lags[LAG_PLANES * LAGS + 1];
    };

    RowTile<RowCount> own[BACKWARD ? 2 : 1];  // features, then values
    Terms<OwnsKeys> terms[RowCount / TILE];
    Range seen[RowCount];
    Streamed streamed[STAGES];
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

// This thread's part in copying rows to shared memory, with the addressing done beforehand. The
// launcher sees to it that the rows' stride fits in 32 bits.
struct RowLoader {
    static constexpr int LANES = WIDTH * ITEM / 16, STEP = THREADS / LANES;
    const char* from;
    int stride, length;

    DEVICE static int offset() { return threadIdx.x % LANES * 16; }

    DEVICE RowLoader(const Rows& rows, int length)
        : from(ptx::opaque(rows.data + offset())),
          stride(rows.view.row),
          length(offset() < rows.view.width * ITEM ? length : 0) {}

    template <int RowCount>
    DEVICE void start(RowTile<RowCount>& tile, int first) const {
        const int own = threadIdx.x / LANES;
        constexpr int AT_ONCE = STAGES == 1 ? 1 : CROWDED ? 2 : 8;  // each address takes registers
        _Pragma("unroll AT_ONCE") for (int i = 0; i < RowCount; i += STEP) {
            const int row = first + own + i;
            const char* source = from + static_cast<long long>(row) * stride;
            ptx::start_copy(tile.bytes[own + i] + offset(), source, row < length);
        }
    }
};

// The same for a run of bytes, from an array whose entries are `Step` bytes apart.
template <int Bytes, int Step = Bytes>
struct ByteLoader {
    static_assert(Bytes % 16 == 0 && Step % 16 == 0, "a copy is of 16 aligned bytes");
    const char* from;

    DEVICE ByteLoader(const void* array)
        : from(ptx::opaque(static_cast<const char*>(array) + 16 * thread())) {}

    DEVICE void start(void* target, int entry) const {
        const char* source = from + static_cast<long long>(entry) * Step;
        UNROLLED for (int i = 0; i < Bytes; i += 16 * THREADS) {
            if (i + 16 * THREADS <= Bytes || thread() < (Bytes - i) / 16) {
                ptx::start_copy(static_cast<char*>(target) + 16 * thread() + i, source + i, true);
            }
        }
    }
};

// For a spoiled query or key. Without a softmax, zeros would make a weight like q.k look hidden.
constexpr float STAND_IN = SOFTMAX ? 0.0f : 1.0f;

// Fills the rows from `first` on whose bits are set. Call a barrier before reading them.
template <int RowCount>
DEVICE void clear_rows(RowTile<RowCount>& tile, int first, unsigned bits, float fill = 0.0f) {
    const unsigned word = fill == 0.0f ? 0u : NARROW ? pack(fill, fill) : __float_as_uint(fill);
    ROLLED for (; bits; bits >>= 1, ++first) {
        unsigned* row = reinterpret_cast<unsigned*>(tile.bytes[first]);
        UNROLLED for (int i = 0; i < WIDTH * ITEM / 4; i += THREADS) {
            if (bits & 1 && i + thread() < WIDTH * ITEM / 4) row[i + thread()] = word;
        }
    }
}

// Which of a thread's pairs in a tile are allowed.
template <int R>
struct Visible {
    bool by_row;       // otherwise only whole columns are hidden, and `columns` says all
    unsigned columns;  // a bit for each
    unsigned rows[R];  // the same for each of this thread's rows, from its first column on

    DEVICE static bool has(unsigned bits, int c) { return bits & 1u << (c / 2 * 8 + c % 2); }
    DEVICE bool operator()(int r, int c) const { return has(rows[r], c); }
};

// The bits from `first` to `last`, which may lie outside the word.
DEVICE unsigned bits_between(int first, int last) {
    const auto below = [](int n) {
        return static_cast<unsigned>((1ull << min(max(n, 0), 32)) - 1);
    };
    return below(last + 1) & ~below(first);
}

template <bool OwnsKeys, int RowCount>
struct Sweep {
    using Shared = SweepShared<OwnsKeys, RowCount>;
    using Streamed = typename Shared::Streamed;
    static constexpr bool OWNS_KEYS = OwnsKeys;
    static constexpr int WARP_ROWS = RowCount / WARPS, R = WARP_ROWS / 8;

    const Pairwise& a;
    const Side &own, &other;
    Shared& shared;
    int batch, head, block, split, first_row;
    Range stretches[2];  // the tiles to stream, in order; only a far field leaves a second

    DEVICE Sweep(const Pairwise& a, Shared& shared)
        : a(a), own(side_of<OwnsKeys>(a)), other(side_of<!OwnsKeys>(a)), shared(shared) {
        const unsigned splits = BACKWARD ? 1 : a.splits, index = blockIdx.x / splits;
        split = blockIdx.x % splits;
        // Sixteen heads at a time, so that their rows stay in the L2 cache. Among those, the blocks
        // with most to do under a causal mask start first, so that the device drains evenly.
        const unsigned blocks = OwnsKeys ? blocks_of(own) : a.blocks, together = 16;
        const unsigned base = index / blocks / together * together;
        const unsigned count = min(together, a.batch * a.heads - base);
        const unsigned rest = index - base * blocks, pair = base + rest % count;
        batch = pair / a.heads, head = pair % a.heads;
        block = OwnsKeys ? rest / count : a.first_block + blocks - 1 - rest / count;
        first_row = block * RowCount;

        const Range rows = {first_row, min(first_row + RowCount, own.length) - 1};
        stretches[1] = {0, -1};
        if constexpr (FAR_FIELD) {
            const Near* near = static_cast<const Near*>(own.near) + first_tile(a, own, batch, head);
            Range x = {0, -1}, y = {0, -1};
            ROLLED for (int tile = rows.first / TILE; tile <= rows.last / TILE; ++tile) {
                x = x.joined(near[tile].to_span), y = y.joined(near[tile].to_origin);
            }
            const bool apart = !OwnsKeys && x.size() && y.size() && !x.within(y).size();
            stretches[0] = !apart ? x.joined(y) : x.first < y.first ? x : y;
            if (apart) stretches[1] = x.first < y.first ? y : x;
        } else {
            stretches[0] = seen_by<OwnsKeys>(a, batch, rows).tiles();
        }
    }

    DEVICE static int blocks_of(const Side& side) {
        return (side.length + RowCount - 1) / RowCount;
    }

    DEVICE int warp_row() const { return first_row + warp() * WARP_ROWS; }
    DEVICE int row_of(int r) const { return warp_row() + sum_row(r); }
    DEVICE Rows rows_of(const View& view) const { return Rows(view, batch, head); }
    DEVICE Rows ready(const View& view) const { return shared_rows(view, batch, head); }

    template <bool Keys>
    DEVICE ByteLoader<sizeof(Terms<Keys>)> terms_of() const {
        const Side& side = side_of<Keys>(a);
        return static_cast<const Terms<Keys>*>(side.terms) + first_tile(a, side, batch, head);
    }

    // This thread's row r is token own_token(r) of own_terms().
    DEVICE const Terms<OwnsKeys>& own_terms() const {
        return shared.terms[warp() * WARP_ROWS / TILE];
    }
    DEVICE int own_token(int r) const { return warp() * WARP_ROWS % TILE + sum_row(r); }
    DEVICE Range seen_from(int r) const { return shared.seen[warp() * WARP_ROWS + sum_row(r)]; }
    // The shuffles show the compiler that all lanes agree, and so never branch apart over it.
    DEVICE Range seen_by_warp_row(int row) const {
        const Range x = shared.seen[warp() * WARP_ROWS + row];
        return {__shfl_sync(WHOLE_WARP, x.first, 0), __shfl_sync(WHOLE_WARP, x.last, 0)};
    }
    DEVICE const char* own_rows(int which) const {
        return shared.own[which].bytes[warp() * WARP_ROWS];
    }

    DEVICE void load_own() const {
        RowLoader(ready(own.ready_features), own.length).start(shared.own[0], first_row);
        if constexpr (BACKWARD) {
            RowLoader(ready(own.ready_values), own.length).start(shared.own[1], first_row);
        }
        ROLLED for (int i = 0; own.terms && i < RowCount / TILE; ++i) {
            const int tile = min(first_row / TILE + i, own.tiles - 1);
            terms_of<OwnsKeys>().start(shared.terms + i, tile);
        }
        if (thread() < RowCount) {
            const int row = min(first_row + thread(), own.length - 1);
            shared.seen[thread()] = seen_by<OwnsKeys>(a, batch, row);
        }
        ptx::finish_copies();
        __syncthreads();
        if constexpr (BACKWARD && !COPIES_ALL) {
            ROLLED for (int i = 0; own.terms && i < RowCount / TILE; ++i) {
                const unsigned spoiled = shared.terms[i].spoiled();
                clear_rows(shared.own[0], i * TILE, spoiled, STAND_IN);
                clear_rows(shared.own[1], i * TILE, spoiled);
            }
            __syncthreads();
        }
    }

    // Those that are still to be cleared.
    DEVICE unsigned spoiled_in(const Streamed& streamed) const {
        return !COPIES_ALL && (OwnsKeys || a.hides_pairs) ? streamed.terms.spoiled() : 0u;
    }

    // How many tiles from this one on are not in the list. It is the same for the whole block.
    DEVICE int unlisted_from(int tile) const {
        if (!MAY_LIST || !own.listed) return 0;
        const int strips = strips_of(other), shift = a.panel_shift - 5;
        static_assert(TILE == 1 << 5, "a panel has 2^shift tiles");
        const long long pair = static_cast<long long>(batch) * a.heads + head;
        const unsigned* words =
            own.listed + (pair * own.panels + (first_row >> a.panel_shift)) * strips;
        ROLLED for (unsigned panel = tile >> shift; panel / 32 < strips; panel = (panel | 31) + 1) {
            const unsigned bits = words[panel / 32] >> panel % 32;
            if (bits) return max(static_cast<int>((panel + __ffs(bits) - 1) << shift) - tile, 0);
        }
        return other.tiles;
    }

    // Calls visit(tile, streamed, visible) for each tile in which this warp has an allowed pair,
    // while the next is on its way.
    template <class Visit>
    DEVICE void run(Visit visit) const {
        const auto loader = [&](const View& view, int zero) {
            return RowLoader(shared_rows(view, batch + zero, head + zero), other.length);
        };
        const RowLoader features = loader(other.ready_features, 0);
        const RowLoader values = loader(other.ready_values, 0);
        const auto terms = terms_of<!OwnsKeys>();
        const int first_lag =
            a.table_origin + (OwnsKeys ? -first_row - RowCount : first_row - TILE);
        const ByteLoader<16 * Shared::LAGS, 16 * TILE> lags(lag_table(a, batch, head) + first_lag);
        const auto start = [&](Streamed& to, int tile) {
            // The widest backward has no registers to keep the addresses in. It finds them again,
            // from a zero that the compiler cannot move out of the loop.
            constexpr bool KEEPS = WIDTH <= 128 || !BACKWARD || !READS_NORMS;
            const int zero = tile >> 31;
            (KEEPS ? features : loader(other.ready_features, zero)).start(to.features, tile * TILE);
            (KEEPS ? values : loader(other.ready_values, zero)).start(to.values, tile * TILE);
            if (Terms<!OwnsKeys>::COUNT > 0 || other.terms) terms.start(&to.terms, tile);
            UNROLLED for (int plane = 0; plane < LAG_PLANES; ++plane) {
                const int entry = plane * (a.table_length / TILE) + (OwnsKeys ? tile : -tile);
                lags.start(to.lags + plane * Shared::LAGS, entry);
            }
        };

        // Going forward, a row past the end does no harm, for its results are dropped.
        unsigned alive[R], any_alive = 0;
        UNROLLED for (int r = 0; r < R; ++r) {
            bool live = is_live<OwnsKeys>(a, batch, row_of(r));
            if (BACKWARD && !OwnsKeys && MAY_HIDE) live &= own_terms().live() >> own_token(r) & 1;
            alive[r] = live || !BACKWARD ? ~0u : 0u, any_alive |= live;
        }
        const Range top = seen_by_warp_row(0), bottom = seen_by_warp_row(WARP_ROWS - 1);
        const Range none = {0, -1};
        const bool idle = !__any_sync(WHOLE_WARP, any_alive);
        const Range seen = idle ? none : Range{top.first, bottom.last}.tiles();
        const Range uncut = idle || a.mask.data ? none : top.within(bottom).whole_tiles();

        const int count = stretches[0].size() + stretches[1].size();
        const int each = BACKWARD ? count : (count + a.splits - 1) / a.splits;
        const int begin = split * each, end = min(begin + each, count);
        const auto tile_at = [&](int n) {
            const int past = n - stretches[0].size();
            const bool second = FAR_FIELD && !OwnsKeys && past >= 0;
            return second ? stretches[1].first + past : stretches[0].first + n;
        };
        int n = begin + unlisted_from(tile_at(begin));
        if (STAGES > 1 && n < end) start(shared.streamed[begin & (STAGES - 1)], tile_at(n));
        ROLLED for (int turn = begin, next = tile_at(n); n < end; ++turn) {
            const int tile = next;
            n += 1 + unlisted_from(tile + 1), next = tile_at(n);
            if constexpr (STAGES == 1) {
                __syncthreads();  // every warp has left the buffer
                start(shared.streamed[0], tile);
            }
            // Past this barrier one buffer has arrived, and every warp has left the other.
            ptx::finish_copies();
            __syncthreads();
            if (STAGES > 1 && n < end) start(shared.streamed[~turn & (STAGES - 1)], next);

            Streamed& streamed = shared.streamed[turn & (STAGES - 1)];
            Visible<R> visible = {!uncut.has(tile), ~0u, {}};
            if (const unsigned spoiled = spoiled_in(streamed)) {
                clear_rows(streamed.features, 0, spoiled, STAND_IN);
                clear_rows(streamed.values, 0, spoiled);
                // The operands of a query that gives nothing may be NaN too.
                if (OwnsKeys && MAY_HIDE) visible.columns = streamed.terms.live();
                __syncthreads();
            }
            if (!OwnsKeys && a.key_mask.data) visible.columns = streamed.terms.live();
            if (!visible.columns) continue;
            UNROLLED for (int r = 0; r < R; ++r) {
                visible.rows[r] = alive[r] & visible.columns >> sum_column(0);
            }
            if (visible.by_row && !(seen.has(tile) && cut(visible, tile))) continue;
            visit(tile, streamed, visible);
        }
        __syncthreads();
    }

    // Applies each row's range and the dense mask, and says whether the warp has a pair left.
    DEVICE bool cut(Visible<R>& visible, int tile) const {
        unsigned any = 0;
        UNROLLED for (int r = 0; r < R; ++r) {
            const Range range = seen_from(r);
            unsigned bits = bits_between(range.first - tile * TILE, range.last - tile * TILE);
            if (a.mask.data) {
                const int row = min(row_of(r), own.length - 1);
                bits &= rows_of(own.mask_words).template at<unsigned>(row, tile);
            }
            visible.rows[r] &= bits >> sum_column(0);
            any |= visible.rows[r];
        }
        return __any_sync(WHOLE_WARP, any);
    }

    // How many of the allowed keys of this thread's query r lie in tiles that are not streamed.
    DEVICE int far_keys(int r) const {
        if (row_of(r) >= own.length) return 0;
        const Range seen = seen_from(r);
        return allowed_keys(a, batch, seen) -
               allowed_keys(a, batch, seen.within(stretches[0].rows())) -
               allowed_keys(a, batch, seen.within(stretches[1].rows()));
    }
};

// Never fused with the logit's last product, so the peak's own weight is one however large it is.
DEVICE float below_peak(float logit, float peak) { return __fsub_rn(logit, peak); }
