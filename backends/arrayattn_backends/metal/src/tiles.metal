// Products of a threadgroup's 32 rows with a tile of columns, in float32 SIMD-group matrices.
//
// Each SIMD group has eight rows. Of each 8 by 8 matrix, a lane holds two neighbouring entries of
// one row. Rows stay in registers, and the columns' tokens pass through threadgroup memory.

enum { kRows = 32, kHeld = kColumns / 4 };
// The threads that fill a tile side by side, and the tokens that they fill at a time.
enum { kAcross = int(kWidth) < int(kThreads) ? int(kWidth) : int(kThreads) };
enum { kStep = int(kThreads) / int(kAcross) };

INLINE int row_of(int lane) { return lane / 2 % 4 + 4 * (lane / 16); }

// The column of the nth entry that a lane holds.
INLINE int column_of(int lane, int n) {
    return 8 * (n / 2) + 2 * (lane % 2) + 4 * (lane / 8 % 2) + n % 2;
}

INLINE float row_sum(float x) {
    x += metal::simd_shuffle_xor(x, ushort(1));
    return x + metal::simd_shuffle_xor(x, ushort(8));
}

INLINE float row_max(float x) {
    x = metal::max(x, metal::simd_shuffle_xor(x, ushort(1)));
    return metal::max(x, metal::simd_shuffle_xor(x, ushort(8)));
}

// A lane's quarter of a row: of a token's features, and of its pairs with a tile.
struct Features { float x[kWidth / 4]; };
struct Pairs { float x[kHeld]; };

// A head's tokens in device memory.
struct Tokens {
    const device Data* first;
    long token_stride, feature_stride;
    int width;
};

INLINE Features load(const thread Call& call, Tokens tokens, int token, bool is_real) {
    Features row;
    UNROLL for (int n = 0; n < kWidth / 4; ++n) {
        const int d = column_of(call.lane, n);
        const long at = token * tokens.token_stride + d * tokens.feature_stride;
        row.x[n] = is_real && d < tokens.width ? float(tokens.first[at]) : 0.0f;
    }
    return row;
}

// Without a softmax, zeros would make a weight like q.k look hidden.
INLINE float or_stand_in(float x) { return is_finite(x) ? x : kSoftmax ? 0.0f : 1.0f; }

INLINE Features or_stand_in(Features row) {
    UNROLL for (int n = 0; n < kWidth / 4; ++n) row.x[n] = or_stand_in(row.x[n]);
    return row;
}

INLINE void store(const thread Call& call, Features row, device float* target, int width) {
    UNROLL for (int n = 0; n < kWidth / 4; ++n) {
        if (column_of(call.lane, n) < width) target[column_of(call.lane, n)] = row.x[n];
    }
}

// Fills a tile from token `first` on. Tokens from `stop` on are zeros, and so are masked keys.
// What is not finite gets a stand-in, as in spoiled.py, and its token `first` in `call.spoiled`.
INLINE void stage(const thread Call& call, const thread Head& head, threadgroup Data* tile,
                  Tokens tokens, int first, int stop, bool are_keys) {
    UNROLL for (int left = 0; left < kWidth; left += kAcross) {
        const int d = left + place_in_group(call) % kAcross;
        int column = place_in_group(call) / kAcross;
        long at = (first + column) * tokens.token_stride + d * tokens.feature_stride;
        for (; column < kColumns; column += kStep, at += kStep * tokens.token_stride) {
            const bool is_real = d < tokens.width && first + column < stop &&
                                 (!are_keys || is_real_key(call, head, first + column));
            const Data x = is_real ? Data(tokens.first[at]) : Data(0.0f);
            tile[column * kStride + d] = is_finite(float(x)) ? x : Data(or_stand_in(float(x)));
            if (!is_finite(float(x))) call.spoiled[column] = first;
        }
    }
}

// sums += a times b, where each holds two entries. b's lie `apart` from each other.
INLINE void multiply_add(thread float* sums, const thread float* a, const threadgroup Data* b,
                         int apart) {
    metal::simdgroup_matrix<float, 8, 8> left, right, before, after;
    UNROLL for (int n = 0; n < 2; ++n) {
        left.thread_elements()[n] = a[n];
        right.thread_elements()[n] = float(b[n * apart]);
        before.thread_elements()[n] = sums[n];
    }
    metal::simdgroup_multiply_accumulate(after, left, right, before);
    UNROLL for (int n = 0; n < 2; ++n) sums[n] = after.thread_elements()[n];
}

// Each row's dot product with each of the tile's tokens.
INLINE Pairs products(const thread Call& call, Features row, const threadgroup Data* tile) {
    Pairs dots = {};
    tile += column_of(call.lane, 0) * kStride + row_of(call.lane);
    UNROLL for (int d = 0; d < kWidth / 8; ++d) {
        UNROLL for (int c = 0; c < kColumns / 8; ++c) {
            multiply_add(dots.x + 2 * c, row.x + 2 * d, tile + 8 * (c * kStride + d), kStride);
        }
    }
    return dots;
}

// Adds the tile's tokens to each row, weighted.
INLINE void add_weighted(const thread Call& call, thread Features& row, Pairs weights,
                         const threadgroup Data* tile) {
    tile += row_of(call.lane) * kStride + column_of(call.lane, 0);
    UNROLL for (int c = 0; c < kColumns / 8; ++c) {
        UNROLL for (int d = 0; d < kWidth / 8; ++d) {
            multiply_add(row.x + 2 * d, weights.x + 2 * c, tile + 8 * (c * kStride + d), 1);
        }
    }
}
