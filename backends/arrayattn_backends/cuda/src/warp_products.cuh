// The two matrix products of a pairwise sweep, by one warp: on the tensor cores for 16-bit data,
// and with float32 arithmetic, in the same layout of sums, for float32.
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

// A warp's own rows. `Held` keeps them in registers for the whole sweep.
template <int RowCount, bool Held>
struct OwnRows {
    static constexpr int M = RowCount / 16, K = WIDTH / 16, PITCH = sizeof(RowTile<1>);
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
        const int row = 16 * m + lane() % 16, column = 16 * k + lane() / 16 * 8;
        ptx::load_matrices<false>(a, rows + row * PITCH + column * ITEM);
    }

    // Each own row times each row of the tile.
    DEVICE Sums<RowCount, TILE> times(const RowTile<TILE>& tile) const {
        Sums<RowCount, TILE> sums = {};
        if constexpr (NARROW) {
            const int row = lane() % 8 + lane() / 16 * 8, column = lane() / 8 % 2 * 8;
            UNROLLED for (int k = 0; k < K; ++k) {
                unsigned a[M][4], b[4];
                UNROLLED for (int m = 0; m < M; ++m) {
                    if constexpr (Held) {
                        UNROLLED for (int i = 0; i < 4; ++i) a[m][i] = held[m][k][i];
                    } else {
                        load_square(a[m], m, k);
                    }
                }
                UNROLLED for (int n = 0; n < TILE / 16; ++n) {
                    ptx::load_matrices<false>(b,
                                              tile.bytes[16 * n + row] + (16 * k + column) * ITEM);
                    UNROLLED for (int m = 0; m < M; ++m) mma_square(sums, m, n, a[m], b);
                }
            }
        } else {
            ROLLED for (int offset = 0; offset < WIDTH * ITEM; offset += 16) {
                sums.each([&](float& sum, int r, int c) {
                    const float4 x =
                        *reinterpret_cast<const float4*>(rows + sum_row(r) * PITCH + offset);
                    const float4 y =
                        *reinterpret_cast<const float4*>(tile.bytes[sum_column(c)] + offset);
                    sum = fmaf(x.w, y.w, fmaf(x.z, y.z, fmaf(x.y, y.y, fmaf(x.x, y.x, sum))));
                });
            }
        }
        return sums;
    }
};

// sums += weights.tile, with the weights straight from the registers that they were computed in.
template <int RowCount>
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
        constexpr int R = RowCount / 8;
        ROLLED for (int eighth = 0; eighth < TILE; eighth += 8) {
            ROLLED for (int row = eighth; row < eighth + 8; row += 2) {
                const float* even = reinterpret_cast<const float*>(tile.bytes[row]);
                const float* odd = reinterpret_cast<const float*>(tile.bytes[row + 1]);
                float w[R][2];
                UNROLLED for (int i = 0; i < 2 * R; ++i) {
                    const int holder = lane() / 4 * 4 + row % 8 / 2;
                    w[i / 2][i % 2] = __shfl_sync(WHOLE_WARP, weights.at[i / 2][i % 2], holder);
                }
                UNROLLED for (int c = 0; c < WIDTH / 4; c += 2) {
                    const float2 x = *reinterpret_cast<const float2*>(even + sum_column(c));
                    const float2 y = *reinterpret_cast<const float2*>(odd + sum_column(c));
                    UNROLLED for (int r = 0; r < R; ++r) {
                        sums.at[r][c] = fmaf(w[r][1], y.x, fmaf(w[r][0], x.x, sums.at[r][c]));
                        sums.at[r][c + 1] =
                            fmaf(w[r][1], y.y, fmaf(w[r][0], x.y, sums.at[r][c + 1]));
                    }
                }
            }
            // The next columns move to the front: a rolled loop cannot index registers.
            UNROLLED for (int r = 0; r < R; ++r) {
                UNROLLED for (int c = 2; c < TILE / 4; ++c) weights.at[r][c - 2] = weights.at[r][c];
            }
        }
    }
}

// Sums of weighted rows whose weights may be of any size, as gradients are. Float16 has too few
// exponents for those, so there each row counts in a power of two that follows its largest weight.
struct Gradients {
    Sums<16, WIDTH> sums = {};
    float unit[2] = {0x1p-100f, 0x1p-100f};

    DEVICE static float inverse(float power) {
        return __uint_as_float(0x7f000000u - __float_as_uint(power));
    }

    DEVICE void add(Sums<16, TILE> weights, const RowTile<TILE>& tile) {
        if constexpr (DTYPE == float16) {
            float largest[2] = {unit[0], unit[1]}, shrink[2];
            weights.each([&](float w, int r, int) { largest[r] = fmaxf(largest[r], fabsf(w)); });
            UNROLLED for (int r = 0; r < 2; ++r) {
                const unsigned exponent = __float_as_uint(max_across<4>(largest[r])) & 0x7f800000u;
                shrink[r] = unit[r] * inverse(__uint_as_float(exponent));
                unit[r] = __uint_as_float(exponent);
            }
            sums.each([&](float& sum, int r, int) { sum *= shrink[r]; });
            weights.each([&](float& w, int r, int) { w *= inverse(unit[r]); });
        }
        add_weighted(sums, weights, tile);
    }

    DEVICE float factor(int r) const { return DTYPE == float16 ? unit[r] : 1.0f; }
};
