// The three matrix products of a tile, in the working dtype or on pairs of bfloat16.
//
// A pair is two bfloat16 numbers in the place of one float, and neighbours along a product's depth.
#pragma once

#include "pairwise_view.h"

namespace arrayattn {
namespace {

// Keys to a tile: a whole number of register tiles, and with its queries within the L1 cache.
constexpr Index kTileKeys = kMostRows;

// Keys [begin, end) against lanes [first_lane, end_lane), of which those before `end_query` are
// used.
struct Tile {
    Index begin, end, first_lane, end_lane, end_query;
    unsigned masked_strips;  // a bit for each strip of queries in which a dense mask hides a pair

    Index keys() const { return end - begin; }
    Index lanes() const { return end_lane - first_lane; }
};

#if defined(__AVX512F__) && (defined(__clang__) || __GNUC__ >= 10)
template <class T>
constexpr bool kMayPair = !kIsDouble<T>;

// Only these functions may hold the newer instructions. Without `noexcept`, GCC 12 crashes on them
// under -fsanitize=thread.
struct MultiplyAddPairs {
    __attribute__((target("avx512bf16"))) static Vec<float> add(Vec<float> left, Vec<float> right,
                                                                Vec<float> sum) noexcept {
        return _mm512_dpbf16_ps(sum.raw, (__m512bh)left.raw, (__m512bh)right.raw);
    }
    template <int Vectors>
    __attribute__((target("avx512bf16"))) static ARRAYATTN_LOOP void panel(Product<float>& p,
                                                                           Index column) {
        multiply_panel<MultiplyAddPairs, Vectors>(p, column);
    }
};

// The lanes of x and then those of y.
ARRAYATTN_INLINE Vec<float> pair_along(Vec<float> x, Vec<float> y) {
    __m512 pairs;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(x.raw), "v"(y.raw));
    return pairs;
}

// Each lane of x with the same lane of y.
ARRAYATTN_INLINE Vec<float> pair_across(Vec<float> x, Vec<float> y) {
    using Words = Vec<float>::Words;
    const Words order =
        Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x100000;
    return (Vec<float>::Raw)_mm512_permutexvar_epi16((__m512i)order, (__m512i)pair_along(x, y).raw);
}

ARRAYATTN_INLINE Vec<float> as_bfloat16(Vec<float> x) {
    return from_halves<Format::kBfloat16>(
        (Halves)_mm512_castsi512_si256((__m512i)pair_along(x, x).raw));
}
#else
template <class T>
constexpr bool kMayPair = false;
struct MultiplyAddPairs;
#endif

template <class T>
bool uses_pairs(const PairwiseCall& call) {
    return kMayPair<T> && call.bfloat16_products && !has_few_queries<T>(call);
}

template <class T>
ARRAYATTN_LOOP void pair_columns(Matrix<T> x, Index rows, Index columns, Matrix<T> to) {
    for (Index i = 0; i < rows; ++i) {
        for (Index c = 0; c < columns; c += 2 * kLanes<T>) {
            const Vec<T> next = c + kLanes<T> < columns ? load(x[i] + c + kLanes<T>) : Vec<T>(0);
            store(to[i] + c / 2, pair_along(load(x[i] + c), next));
        }
    }
}

// Row r of `to` pairs rows 2r and 2r + 1, with zeros for those outside `rows`. x starts at the
// first.
template <class T>
ARRAYATTN_LOOP void pair_rows(Matrix<T> x, Span rows, Index columns, Matrix<T> to) {
    for (Index i = rows.begin & ~Index(1); i < rows.end; i += 2) {
        const bool has_even = i >= rows.begin, has_odd = i + 1 < rows.end;
        const T *const even = x[i - rows.begin], *const odd = even + x.stride;
        for (Index c = 0; c < columns; c += kLanes<T>) {
            store(to[i / 2] + c, pair_across(has_even ? load(even + c) : Vec<T>(0),
                                             has_odd ? load(odd + c) : Vec<T>(0)));
        }
    }
}

enum Layout { kBlockOfQueries, kKeys, kKeysSummedWide };

// Keys, values, queries or cotangents, in each layout that their products read.
template <class T>
class Tokens {
public:
    const bool paired;
    const Index width;
    const Matrix<T> rows;
    Matrix<T> columns{};          // of a block's queries; pairs along the features if `paired`
    Matrix<T> along{}, across{};  // pairs of features, and pairs of tokens

    Tokens(const PairwiseCall& call, Scratch& scratch, Index count, Index features, Layout layout)
        : paired(uses_pairs<T>(call)),
          width(features),
          rows(take_matrix<T>(scratch, count, width)) {
        if (layout == kBlockOfQueries) columns = take_matrix<T>(scratch, rows.stride, count);
        if (!paired) return;
        along = take_matrix<T>(scratch, count, rows.stride / 2);
        if (layout != kKeysSummedWide) across = take_matrix<T>(scratch, (count + 1) / 2, width);
    }

    // Whatever else reads the rows then agrees with the products.
    void round(Span span) const {
        if constexpr (kMayPair<T>) {
            for (T* x = rows[span.begin]; paired && x < rows[span.end]; x += kLanes<T>) {
                store(x, as_bfloat16(load(x)));
            }
        }
    }
    // After the rows are written, for `dots`.
    void prepare_dots(Span span) const {
        const Index count = span.end - span.begin;
        if constexpr (kMayPair<T>) {
            if (paired)
                pair_columns(rows.from(span.begin), count, rows.stride, along.from(span.begin));
        }
        const Matrix<T> read = paired ? along : rows;
        if (columns.data) transpose(read, count, read.stride, columns);
    }
    // Likewise for a sum over these tokens. A span that goes on from another starts at an even row.
    void prepare_sums(Span span) const {
        if constexpr (kMayPair<T>) {
            if (across.data) pair_rows(rows.from(span.begin), span, rows.stride, across);
        }
    }
};

// `factors` has a row for each of a tile's keys and a lane for each of the block's queries.
template <class T>
class Products {
public:
    Products(const PairwiseCall& call, Scratch& scratch)
        : paired_(uses_pairs<T>(call)),
          pairs_(take_matrix<T>(scratch, paired_ ? kTileKeys / 2 + 1 : 0, kBlock<T>)) {}

    void dots(const Tile& tile, const Tokens<T>& keys, const Tokens<T>& queries,
              Matrix<T> factors) const {
        const Matrix<T> to = factors.from(0, tile.first_lane);
        const Matrix<T> columns = queries.columns.from(0, tile.first_lane);
        if constexpr (kMayPair<T>) {
            if (paired_) {
                return multiply<MultiplyAddPairs>(to, plain(keys.along.from(tile.begin)), columns,
                                                  tile.keys(), (keys.width + 1) / 2, tile.lanes());
            }
        }
        multiply(to, plain(keys.rows.from(tile.begin)), columns, tile.keys(), keys.width,
                 tile.lanes());
    }

    // Adds to `columns`, which has one for each query, after multiplying them by any `rescale`.
    void sum_over_keys(const Tile& tile, Matrix<T> factors, const Tokens<T>& keys,
                       Matrix<T> columns, const T* rescale = nullptr) const {
        const Index lane = tile.first_lane;
        const Into into = rescale ? Into::kRescale : Into::kAdd;
        factors = factors.from(0, lane), columns = columns.from(0, lane);
        if (rescale) rescale += lane;
        if constexpr (kMayPair<T>) {
            if (keys.across.data) {
                const Span rows{tile.begin % 2, tile.begin % 2 + tile.keys()};
                pair_rows(factors, rows, tile.lanes(), pairs_);
                return multiply<MultiplyAddPairs>(
                    columns, transposed(keys.across.from(tile.begin / 2)), pairs_, keys.width,
                    (rows.end + 1) / 2, tile.lanes(), into, {}, {}, rescale);
            }
        }
        multiply(columns, transposed(keys.rows.from(tile.begin)), factors, keys.width, tile.keys(),
                 tile.lanes(), into, {}, {}, rescale);
    }

    // `rows` has one for each of the tile's keys.
    void sum_over_queries(const Tile& tile, Matrix<T> factors, const Tokens<T>& queries,
                          Matrix<T> rows, Into into, const Ahead& first = {},
                          const Ahead& second = {}) const {
        const Index lane = tile.first_lane, count = tile.end_query - lane;
        factors = factors.from(0, lane);
        if constexpr (kMayPair<T>) {
            if (paired_) {
                const Matrix<T> pairs{pairs_.data, kBlock<T> / 2};
                pair_columns(factors, tile.keys(), tile.lanes(), pairs);
                return multiply<MultiplyAddPairs>(rows, plain(pairs), queries.across.from(lane / 2),
                                                  tile.keys(), (count + 1) / 2, rows.stride, into,
                                                  first, second);
            }
        }
        multiply(rows, plain(factors), queries.rows.from(lane), tile.keys(), count, rows.stride,
                 into, first, second);
    }

private:
    const bool paired_;
    const Matrix<T> pairs_;
};

}  // namespace
}  // namespace arrayattn
