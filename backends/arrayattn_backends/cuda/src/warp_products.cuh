// The two matrix products of a pairwise sweep, by one warp on the tensor cores.
#include "tokens.cuh"

// Sixteen spare bytes a row put the rows that a warp reads together in different banks.
template <int RowCount>
struct alignas(16) RowTile {
    char bytes[RowCount][WIDTH * ITEM + 16];
};

// Adds a.b to the 16x16 sums at row 16 m and column 16 n. `b` is two operands of 16x8.
template <class S>
DEVICE void mma_square(S& sums, int m, int n, const unsigned (&a)[4], const unsigned (&b)[4]) {
    UNROLLED for (int half = 0; half < 2; ++half) {
        float* upper = sums.at[2 * m] + 4 * n + 2 * half;
        float* lower = sums.at[2 * m + 1] + 4 * n + 2 * half;
        if constexpr (DTYPE == float16) {
            ptx::mma_f16(upper[0], upper[1], lower[0], lower[1], a, b[2 * half], b[2 * half + 1]);
        } else {
            ptx::mma_bf16(upper[0], upper[1], lower[0], lower[1], a, b[2 * half], b[2 * half + 1]);
        }
    }
}

// Float32 numbers as sums of two TF32 numbers, which leaves out at most 2^-22 of each.
template <int Count>
struct Split {
    unsigned high[Count], low[Count];

    DEVICE void set(int i, float x) {
        high[i] = (__float_as_uint(x) + 0x1000u) & 0xffffe000u;
        low[i] = __float_as_uint(__fsub_rn(x, __uint_as_float(high[i])));
    }
};

// Adds a.b to two neighbouring sums of two rows, by three TF32 products. `Swapped` exchanges the
// order of the small ones, so that b.a adds the same numbers in the same order as a.b.
template <bool Swapped>
DEVICE void mma_split(float* upper, float* lower, const Split<4>& a, const Split<2>& b) {
    const auto add = [&](const unsigned (&x)[4], const unsigned (&y)[2]) {
        ptx::mma_tf32(upper[0], upper[1], lower[0], lower[1], x, y[0], y[1]);
    };
    if (Swapped) add(a.high, b.low);
    add(a.low, b.high);
    if (!Swapped) add(a.high, b.low);
    add(a.high, b.high);
}

// A warp's own rows. `Held` keeps 16-bit ones in registers for the whole sweep.
template <int RowCount, bool Held, bool AreKeys>
struct OwnRows {
    // A step takes 32 bytes of each row, whatever the dtype.
    static constexpr int M = RowCount / 16, K = WIDTH * ITEM / 32, PITCH = sizeof(RowTile<1>);
    const char* rows;
    unsigned held[M][K][4];

    DEVICE OwnRows(const char* rows) : rows(rows) {
        if constexpr (NARROW && Held) {
            UNROLLED for (int m = 0; m < M; ++m) {
                UNROLLED for (int k = 0; k < K; ++k) load_square(held[m][k], m, k);
            }
        }
    }

    DEVICE void load_square(unsigned (&a)[4], int m, int k) const {
        const int row = 16 * m + lane() % 16;
        ptx::load_matrices<false>(a, rows + row * PITCH + 32 * k + lane() / 16 * 16);
    }

    DEVICE static void load_other(unsigned (&b)[4], const RowTile<TILE>& tile, int n, int k) {
        const int row = 16 * n + lane() % 8 + lane() / 16 * 8;
        ptx::load_matrices<false>(b, tile.bytes[row] + 32 * k + lane() / 8 % 2 * 16);
    }

    // Each own row times each row of the tile.
    DEVICE Sums<RowCount, TILE> times(const RowTile<TILE>& tile) const {
        Sums<RowCount, TILE> sums = {};
        unsigned a[M][4], b[4];
        if constexpr (NARROW) {
            UNROLLED for (int k = 0; k < K; ++k) {
                UNROLLED for (int m = 0; m < M; ++m) {
                    if constexpr (Held) {
                        UNROLLED for (int i = 0; i < 4; ++i) a[m][i] = held[m][k][i];
                    } else {
                        load_square(a[m], m, k);
                    }
                }
                UNROLLED for (int n = 0; n < TILE / 16; ++n) {
                    load_other(b, tile, n, k);
                    UNROLLED for (int m = 0; m < M; ++m) mma_square(sums, m, n, a[m], b);
                }
            }
        } else {
            static_assert(NARROW || M == 1, "a warp has 16 rows of float32");
            _Pragma("unroll 2") for (int k = 0; k < K; ++k) {
                Split<4> own;
                load_square(a[0], 0, k);
                UNROLLED for (int i = 0; i < 4; ++i) own.set(i, __uint_as_float(a[0][i]));
                UNROLLED for (int c = 0; c < TILE / 4; c += 2) {
                    if (c % 4 == 0) load_other(b, tile, c / 4, k);
                    Split<2> other;
                    UNROLLED for (int i = 0; i < 2; ++i) {
                        other.set(i, __uint_as_float(b[c % 4 + i]));
                    }
                    mma_split<AreKeys>(sums.at[0] + c, sums.at[1] + c, own, other);
                }
            }
        }
        return sums;
    }
};

// sums += weights.tile, with the weights straight from the registers that they were computed in.
// With float32, the registers hold `Part` of the columns twice.
template <int Part, int RowCount>
DEVICE void add_weighted(Sums<RowCount, WIDTH>& sums, Sums<RowCount, TILE> weights,
                         const RowTile<TILE>& tile) {
    if constexpr (NARROW) {
        constexpr int M = RowCount / 16;
        const int row = lane() % 16, column = lane() / 16 * 8;
        UNROLLED for (int k = 0; k < TILE / 16; ++k) {
            unsigned a[M][4], b[4];
            UNROLLED for (int m = 0; m < M; ++m) {
                UNROLLED for (int i = 0; i < 4; ++i) {
                    const float* pair = weights.at[2 * m + i % 2] + 4 * k + i / 2 * 2;
                    a[m][i] = pack(pair[0], pair[1]);
                }
            }
            UNROLLED for (int n = 0; n < WIDTH / 16; ++n) {
                ptx::load_matrices<true>(b, tile.bytes[16 * k + row] + (16 * n + column) * ITEM);
                UNROLLED for (int m = 0; m < M; ++m) mma_square(sums, m, n, a[m], b);
            }
        }
    } else {
        // The instruction wants rows t and t + 4 of every eight from a lane that has the weights of
        // rows 2t and 2t + 1. The order of a sum is free, so the tile is read in that order too.
        // The tensor cores truncate their sums, so each tile starts from zero, or they would drift.
        UNROLLED for (int left = 0; left < WIDTH; left += Part) {
            Sums<RowCount, Part> part = {};
            Sums<RowCount, TILE> rest = weights;
            ROLLED for (int first = 0; first < TILE; first += 8) {
                const int row = first + sum_column(0);
                Split<4> a;
                UNROLLED for (int i = 0; i < 4; ++i) a.set(i, rest.at[i % 2][i / 2]);
                UNROLLED for (int c = 0; c < Part / 4; c += 2) {
                    Split<2> b;
                    UNROLLED for (int i = 0; i < 2; ++i) {
                        const float* entries = reinterpret_cast<const float*>(tile.bytes[row + i]);
                        b.set(i, entries[left + 4 * c + lane() / 4]);
                    }
                    mma_split<false>(part.at[0] + c, part.at[1] + c, a, b);
                }
                // The next columns move to the front: a rolled loop cannot index registers.
                rest.each([&](float& w, int r, int c) { w = rest.at[r][min(c + 2, TILE / 4 - 1)]; });
            }
            part.each([&](float x, int r, int c) { sums.at[r][left / 4 + c] += x; });
        }
    }
}

// Sums of weighted rows. Float16 has too few exponents for weights of any size, such as gradients,
// so there each row counts in a power of two that follows its largest weight.
template <int RowCount, bool AnySize, int Part = (WIDTH > 128 ? 32 : WIDTH)>
struct WeightedRows {
    static constexpr int R = RowCount / 8;
    static constexpr bool IN_UNITS = AnySize && DTYPE == float16;
    Sums<RowCount, WIDTH> sums = {};
    float unit[R];

    DEVICE WeightedRows() {
        UNROLLED for (int r = 0; r < R; ++r) unit[r] = IN_UNITS ? 0x1p-100f : 1.0f;
    }

    DEVICE static float inverse(float power) {
        return __uint_as_float(0x7f000000u - __float_as_uint(power));
    }

    DEVICE void add(Sums<RowCount, TILE> weights, const RowTile<TILE>& tile) {
        if constexpr (IN_UNITS) {
            float largest[R], shrink[R];
            UNROLLED for (int r = 0; r < R; ++r) largest[r] = unit[r];
            weights.each([&](float w, int r, int) { largest[r] = fmaxf(largest[r], fabsf(w)); });
            UNROLLED for (int r = 0; r < R; ++r) {
                const unsigned exponent = __float_as_uint(max_across<4>(largest[r])) & 0x7f800000u;
                shrink[r] = unit[r] * inverse(__uint_as_float(exponent));
                unit[r] = __uint_as_float(exponent);
            }
            sums.each([&](float& sum, int r, int) { sum *= shrink[r]; });
            weights.each([&](float& w, int r, int) { w *= inverse(unit[r]); });
        }
        add_weighted<Part>(sums, weights, tile);
    }

    DEVICE void shrink(const float (&factor)[R]) {
        float left[R];
        UNROLLED for (int r = 0; r < R; ++r) {
            left[r] = factor[r];
            if constexpr (IN_UNITS) {  // later weights must not be lost beside an outdated unit
                const float lower = fmaxf(unit[r] * factor[r], 0x1p-100f);
                const float power = __uint_as_float(__float_as_uint(lower) & 0x7f800000u);
                left[r] = unit[r] * factor[r] * inverse(power), unit[r] = power;
            }
        }
        sums.each([&](float& sum, int r, int) { sum *= left[r]; });
    }
};
