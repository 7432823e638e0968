// Dense products on the matrix units, and the triangular solve, which is not.

// Where a lane's part of a 16 x 8 tile starts. With that added first, the rest is constant.
INLINE int tile_start(const LOCAL Call& call, int stride) {
    return tile_row(call) * stride + tile_column(call);
}

INLINE Tile tile_at(const GLOBAL float* start, int stride) {
    return {{floats_at<2>(start), floats_at<2>(start + 8 * stride)}};
}

// The same for an 8 x 8 right factor. In memory, its summed index runs along rows or down them.
template <bool kAlong>
INLINE int square_start(const LOCAL Call& call, int stride) {
    if (kAlong == bool(kHoldsAlong)) return tile_start(call, stride);
    return tile_column(call) * stride + tile_row(call);
}

template <bool kAlong>
INLINE Floats<2> square_at(const GLOBAL float* start, int stride) {
    if (kAlong == bool(kHoldsAlong)) return floats_at<2>(start);
    return {{start[0], start[stride]}};
}

// A warp's 16 x 32 sums.
struct Band {
    Tile tiles[4];
};

// Sixteen rows of `left`, each times all the rows of `right`.
template <int kDepth, int kIsExact>
INLINE Band row_products(const LOCAL Call& call, const GLOBAL float* left,
                         const GLOBAL float* right) {
    Band sums = {};
    left += tile_start(call, kDepth), right += square_start<true>(call, kDepth);
    UNROLL_4 for (int k = 0; k < kDepth; k += 8) {
        const Tile own = tile_at(left + k, kDepth);
        UNROLL for (int n = 0; n < 4; ++n) {
            const Floats<2> other = square_at<true>(right + k + 8 * n * kDepth, kDepth);
            add_product<kIsExact>(sums.tiles[n], own, other);
        }
    }
    return sums;
}

template <class To>
INLINE void put_band(const LOCAL Call& call, Band band, To to, int row_stride, int column_stride) {
    to += tile_row(call) * row_stride + tile_column(call) * column_stride;
    UNROLL for (int n = 0; n < 4; ++n) {
        UNROLL for (int i = 0; i < 4; ++i) {
            const int row = 8 * (i / 2), column = 8 * n + i % 2;
            to[row * row_stride + column * column_stride] = band.tiles[n].rows[i / 2].x[i % 2];
        }
    }
}

// One column of x = given + A.x, or the same with A transposed, by substitution in float32.
// feeds[j][i] is what row i takes of row j. Each document before row `end` is solved apart.
template <int kStride, bool kTransposed>
INLINE void solve(const SHARED float* feeds, const GLOBAL int* table, int end,
                  const GLOBAL float* given, GLOBAL float* solved) {
    ROLLED for (int stop = end, first = 0; stop > 0; stop = first) {
        first = larger(table[kFirst + stop - 1], 0);
        float x[kRows];
        UNROLL for (int j = 0; j < kRows; ++j) x[j] = given[j * kStride];
        UNROLL for (int step = 0; step < kRows; ++step) {
            const int j = kTransposed ? kRows - 1 - step : step;
            UNROLL for (int i = j + 1; i < kRows; ++i) {
                if (kTransposed) x[j] += feeds[j * kPitch + i] * x[i];
            }
            const bool is_inside = j >= first && j < stop;
            if (is_inside) solved[j * kStride] = x[j];
            if (!is_inside) x[j] = 0.0f;
            UNROLL for (int i = j + 1; i < kRows; ++i) {
                if (!kTransposed) x[i] += feeds[j * kPitch + i] * x[j];
            }
        }
    }
}
