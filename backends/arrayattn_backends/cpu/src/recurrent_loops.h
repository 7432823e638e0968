// The recurrent engine's inner loops. Each takes a part of a state through a chunk, token by token.
//
// A state's gradient takes the same steps in reverse, reading where the state wrote and writing
// where it read. So do both once they are transposed. A *link* says which vectors a tap then uses.
#pragma once

#include "recurrent_memory.h"

namespace arrayattn {
namespace {

// `by_row` has a number for each row of the state. `in_lanes` is written to the state or, with
// `addend` if there is one, read from it.
template <class T>
struct Link {
    Slot<T> by_row, in_lanes, addend;
};

template <class T>
struct Walk {
    Link<T> links[kMoments][kMostTaps];
    int count[kMoments];
    Index tokens, rows;
    const bool* applies;  // the tokens at which the state decays
    Slot<T> factor;
    const T* overlaps;  // with one write a token: its feedback times the key before, or else null
    Upcoming* upcoming;
    Index lines_a_group;

    void add(int moment, Link<T> link) { links[moment][count[moment]++] = link; }
};

constexpr Index kGroup = 4;  // the tokens from one request for upcoming memory to the next

ARRAYATTN_INLINE bool any_in_group(const bool* flags) {
    std::uint32_t bytes;
    static_assert(sizeof bytes == kGroup * sizeof(bool));
    std::memcpy(&bytes, flags, sizeof bytes);
    return bytes != 0;
}

template <class T>
constexpr int kTall = kRegisters / 4 < kLanes<T> ? kRegisters / 4 : kLanes<T>;

// A few rows of a strip, in registers. It serves wherever all writes are known beforehand.
template <class T, int kWide>
struct Tile {
    using V = Vec<T>;
    static constexpr int kRows = kTall<T>;
    static constexpr Index kSize = kRows * kWide * kLanes<T>;

    V x[kRows][kWide];

    template <class Visit>
    ARRAYATTN_INLINE void each(Visit visit) {
        ARRAYATTN_UNROLL
        for (int r = 0; r < kRows; ++r) {
            ARRAYATTN_UNROLL
            for (int w = 0; w < kWide; ++w) visit(x[r][w], r, w, (r * kWide + w) * kLanes<T>);
        }
    }
    ARRAYATTN_INLINE void fetch(const T* from) {
        each([&](V& own, int, int, Index at) { own = load(from + at); });
    }
    ARRAYATTN_INLINE void put(T* to) {
        each([&](V& own, int, int, Index at) { store(to + at, own); });
    }
    ARRAYATTN_INLINE void write(const T* by_row, const T* in_lanes, Index stride) {
        V y[kWide];
        ARRAYATTN_UNROLL
        for (int w = 0; w < kWide; ++w) y[w] = load(in_lanes + w * stride);
        each([&](V& own, int r, int w, Index) { own = multiply_add(V(by_row[r]), y[w], own); });
    }
    // Adds the sum over the tile's rows, each times other(r, at).
    template <class Other>
    ARRAYATTN_INLINE void contract(T* to, Index stride, Other other) {
        V sums[kWide];
        ARRAYATTN_UNROLL
        for (int w = 0; w < kWide; ++w) sums[w] = load(to + w * stride);
        each([&](V& own, int r, int w, Index at) {
            sums[w] = multiply_add(own, other(r, at), sums[w]);
        });
        ARRAYATTN_UNROLL
        for (int w = 0; w < kWide; ++w) store(to + w * stride, sums[w]);
    }
    ARRAYATTN_INLINE void read(const T* by_row, T* to, Index stride) {
        contract(to, stride, [&](int r, Index) { return V(by_row[r]); });
    }
    template <bool kInLanes>
    ARRAYATTN_INLINE void decay(const T* factor, Index stride) {
        each([&](V& own, int r, int w, Index) {
            own = own * (kInLanes ? load(factor + w * stride) : V(factor[r]));
        });
    }
};

template <int kWide, class T>
ARRAYATTN_INLINE void clear_panels(T* first, Index tokens, Index stride) {
    for (Index at = 0; at < tokens * kLanes<T>; at += kLanes<T>) {
        ARRAYATTN_UNROLL
        for (int w = 0; w < kWide; ++w) store(first + at + w * stride, rounded(Vec<T>(0)));
    }
}

// A walk's vectors for one tile. A count of kNone is known only at run time.
template <class T, int kCount>
struct TileLinks {
    static constexpr int kRoom = kCount == kNone ? kMostTaps : kCount ? kCount : 1;

    const T* by_row[kRoom];
    T* in_lanes[kRoom];
    int own_count;

    ARRAYATTN_INLINE TileLinks(const Walk<T>& walk, int moment, Index row, Index panel)
        : own_count(walk.count[moment]) {
        for (int n = 0; n < count(); ++n) {
            by_row[n] = walk.links[moment][n].by_row.feature(row);
            in_lanes[n] = walk.links[moment][n].in_lanes.at(panel, 0);
        }
    }
    ARRAYATTN_INLINE int count() const { return kCount == kNone ? own_count : kCount; }

    template <bool kWrites, class AnyTile>
    ARRAYATTN_INLINE void apply(AnyTile& tile, Index at, Index stride) const {
        for (int n = 0; n < count(); ++n) {
            if (kWrites) tile.write(by_row[n] + at, in_lanes[n] + at, stride);
            if (!kWrites) tile.read(by_row[n] + at, in_lanes[n] + at, stride);
        }
    }

    template <int kWide>
    ARRAYATTN_INLINE void clear(Index tokens, Index stride) const {
        for (int n = 0; n < count(); ++n) clear_panels<kWide>(in_lanes[n], tokens, stride);
    }
};

// Where a tile is, and what else its walk is to do.
template <class T>
struct TileWork {
    T* state;
    Index row, panel, stride;  // the stride of every vector in the lanes
    T* history;                // the state before each token's writes, for the decay's gradient
    T* d_decay;
    bool keeps_state;
};

template <int kWide, bool kForward, bool kTransposed, int kFirst, int kOthers, class T>
ARRAYATTN_LOOP void walk_tile(const Walk<T>& walk, const TileWork<T>& work) {
    const TileLinks<T, kFirst> before(walk, kBefore, work.row, work.panel);
    const TileLinks<T, kOthers> writes(walk, kWrite, work.row, work.panel);
    const TileLinks<T, kOthers> after(walk, kAfter, work.row, work.panel);
    const T* const factor =
        kTransposed ? walk.factor.at(work.panel, 0) : walk.factor.feature(work.row);
    T *const state = work.state, *const history = work.history, *const d_decay = work.d_decay;
    const Index row = work.row, stride = work.stride;
    const Index tokens = walk.tokens, factor_stride = walk.factor.stride;
    const bool* const applies = walk.applies;
    if (row == 0) {  // the first tile of those that add up a read
        if (kForward) before.template clear<kWide>(tokens, stride);
        (kForward ? after : writes).template clear<kWide>(tokens, stride);
        if (!kForward && kTransposed && history) clear_panels<kWide>(d_decay, tokens, stride);
    }
    Tile<T, kWide> tile;
    tile.fetch(state);
    const auto take = [&](Index t, bool decays) __attribute__((always_inline)) {
        const Index at = t * kLanes<T>;
        const auto decay = [&] {
            if (__builtin_expect(decays, 0))
                tile.template decay<kTransposed>(factor + at, factor_stride);
        };
        if constexpr (kForward) {
            before.template apply<false>(tile, at, stride);
            decay();
            if (kTransposed && history) tile.put(history + t * tile.kSize);
            writes.template apply<true>(tile, at, stride);
            after.template apply<false>(tile, at, stride);
        } else {
            after.template apply<true>(tile, at, stride);
            writes.template apply<false>(tile, at, stride);
            if (kTransposed && history) {
                const T* const own = history + t * tile.kSize;
                tile.contract(d_decay + at, stride, [own](int, Index i) { return load(own + i); });
            }
            decay();
            before.template apply<true>(tile, at, stride);
        }
    };
    for (Index first = 0; first < tokens; first += kGroup) {
        walk.upcoming->ask(walk.lines_a_group);
        const Index count = smaller(tokens - first, kGroup), step = kForward ? 1 : -1;
        const Index begin = kForward ? first : tokens - 1 - first, end = begin + step * count;
        // The shortest step would spend a sixth of its instructions on the loop around it.
        if (kFirst == 0 && !kTransposed && count == kGroup &&
            !any_in_group(applies + (kForward ? begin : end + 1))) {
            ARRAYATTN_UNROLL
            for (int n = 0; n < kGroup; ++n) take(begin + step * n, false);
        } else {
            for (Index t = begin; t != end; t += step) take(t, applies[t]);
        }
    }
    if (work.keeps_state) tile.put(state);
}

// One write and one read after it are what most rules have, with or without feedback.
template <int kWide, bool kForward, bool kTransposed, class T>
ARRAYATTN_INLINE void walk_any_tile(const Walk<T>& walk, const TileWork<T>& work) {
    if (walk.count[kWrite] == 1 && walk.count[kAfter] == 1) {
        if (walk.count[kBefore] == 0)
            return walk_tile<kWide, kForward, kTransposed, 0, 1>(walk, work);
        if (kTransposed && walk.count[kBefore] == 1) {
            return walk_tile<kWide, kForward, kTransposed, kTransposed, 1>(walk, work);
        }
    }
    walk_tile<kWide, kForward, kTransposed, kNone, kNone>(walk, work);
}

// Adds a chunk's writes to a tile as one sum, so that a long sequence loses little to rounding.
template <int kWide, bool kForward, class T>
ARRAYATTN_LOOP void add_writes(const Walk<T>& walk, const TileWork<T>& work) {
    Tile<T, kWide> sum;
    sum.each([](Vec<T>& own, int, int, Index) { own = Vec<T>(0); });
    const Index stride = work.stride, end = walk.tokens * kLanes<T>;
    for (int moment = 0; moment < kMoments; ++moment) {
        for (int n = 0; (moment == kWrite) == kForward && n < walk.count[moment]; ++n) {
            const T* const by_row = walk.links[moment][n].by_row.feature(work.row);
            const T* const in_lanes = walk.links[moment][n].in_lanes.at(work.panel, 0);
            for (Index at = 0; at < end; at += kLanes<T>) {
                if (at % (kGroup * kLanes<T>) == 0) walk.upcoming->ask(walk.lines_a_group);
                sum.write(by_row + at, in_lanes + at, stride);
            }
        }
    }
    sum.each([&](Vec<T>& own, int, int, Index at) { add_to(work.state + at, own); });
}

}  // namespace
}  // namespace arrayattn
