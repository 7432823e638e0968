// What the factorised kernels share. Without `causal`, both mechanisms have one form,
//
//   out_i = sum over d of left_id (sum over j of right_jd v_j)
//   right_jd = exp(logit_jd - peak_d)
//
// where `left` includes the division by total_id, the sum of right_jd over the keys that i sees.
#include "common.cuh"
#include "factorised_arguments.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr int ROWS_AT_ONCE = THREADS / ROW_LANES;
constexpr int CHUNK = 32;  // rows a step, going back
// A peak is some earlier key's logit. It stays until a key rises this far above it, so a total is
// never below one, and a term never above exp(RISE).
constexpr float RISE = 24.0f;
constexpr int MOST_TERMS = sizeof(Factorised::recurrence) / (3 * sizeof(float)) + 1;

// For 16-bit data the products run on the tensor cores in TF32. It has float16's precision and
// float32's range, which these sums need. The cores would truncate, so operands are rounded first.
DEVICE float operand(float x) { return NARROW ? ptx::round_tf32(x) : x; }

DEVICE Eight operands(Eight x) {
    UNROLLED for (int i = 0; i < 8; ++i) x[i] = operand(x[i]);
    return x;
}

template <int RowStride, int ColumnStride>
struct Factor {
    static constexpr bool COLUMNS_ADJACENT = ColumnStride == 1;
    const float* data;

    DEVICE float operator()(int row, int column) const {
        return data[row * RowStride + column * ColumnStride];
    }
};

// The spare columns spread a warp's reads over the banks.
template <int RowCount, int ColumnCount, int Spare = 4>
struct alignas(16) Matrix {
    float at[RowCount][ColumnCount + Spare];

    DEVICE Factor<ColumnCount + Spare, 1> plain() const { return {&at[0][0]}; }
    DEVICE Factor<1, ColumnCount + Spare> transposed() const { return {&at[0][0]}; }
};

using State = Matrix<WIDTH, WIDTH, 8>;

// A matrix of sums that is spread over the registers of the whole block.
template <int RowCount, int ColumnCount>
struct BlockSums {
    static constexpr int DOWN = RowCount / 16, COLUMNS = ColumnCount / (WARPS / DOWN);
    Sums<16, COLUMNS> sums = {};

    DEVICE static int row(int r) { return warp() % DOWN * 16 + sum_row(r); }
    DEVICE static int first_column() { return warp() / DOWN * COLUMNS; }

    // Calls visit(sum, row, column).
    template <class Visit>
    DEVICE void each(Visit visit) {
        sums.each(
            [&](float& sum, int r, int c) { visit(sum, row(r), first_column() + sum_column(c)); });
    }

    template <int Depth, class A, class B>
    DEVICE void add(A a, B b) {
        if constexpr (NARROW) {
            // Any order of the inner index will do. This one avoids bank conflicts when it runs
            // down the rows of both matrices.
            constexpr bool PAIRED = !A::COLUMNS_ADJACENT && B::COLUMNS_ADJACENT;
            _Pragma("unroll 2") for (int k = 0; k < Depth; k += 8) {
                const int k0 = k + lane() % 4 * (PAIRED ? 2 : 1), k1 = k0 + (PAIRED ? 1 : 4);
                const unsigned left[4] = {
                    __float_as_uint(a(row(0), k0)), __float_as_uint(a(row(1), k0)),
                    __float_as_uint(a(row(0), k1)), __float_as_uint(a(row(1), k1))};
                UNROLLED for (int n = 0; n < COLUMNS / 8; ++n) {
                    const int column = first_column() + 8 * n + lane() / 4;
                    float *upper = sums.at[0] + 2 * n, *lower = sums.at[1] + 2 * n;
                    ptx::mma_tf32(upper[0], upper[1], lower[0], lower[1], left,
                                  __float_as_uint(b(k0, column)), __float_as_uint(b(k1, column)));
                }
            }
        } else {
            _Pragma("unroll 2") for (int k = 0; k < Depth; ++k) {
                each([&](float& sum, int i, int j) { sum = fmaf(a(i, k), b(k, j), sum); });
            }
        }
    }

    // Writes change(sum, row, column) to shared memory.
    template <class M, class Change>
    DEVICE void write_to(M& matrix, Change change) const {
        UNROLLED for (int r = 0; r < 2; ++r) {
            UNROLLED for (int c = 0; c < COLUMNS / 4; c += 2) {
                const int i = row(r), j = first_column() + sum_column(c);
                *reinterpret_cast<float2*>(&matrix.at[i][j]) =
                    make_float2(change(sums.at[r][c], i, j), change(sums.at[r][c + 1], i, j + 1));
            }
        }
    }

    template <class M>
    DEVICE void write_to(M& matrix) const {
        write_to(matrix, [](float sum, int, int) { return sum; });
    }
};

using StateSums = BlockSums<WIDTH, WIDTH>;
using ChunkRows = Matrix<CHUNK, WIDTH>;

// A block's run of tokens, in one head of one batch item. A run never leaves its document. So in a
// packed row, every `a.run` tokens give two runs: their share of their first document, and of their
// last, which is empty if that is the same one. The documents between have kernels of their own.
struct Run {
    const Factorised& a;
    int batch, head, index, begin, end;

    DEVICE Run(const Factorised& a, int length) : Run(a) {
        cover(a.stop.data ? index / 2 : index, length);
        if (!a.stop.data) return;
        if (index % 2) {
            begin = last_begins();
        } else {
            end = first_ends();
        }
    }

    // Calls visit(run) for each document that lies between the first and the last.
    template <class Visit>
    DEVICE static void each_inner_document(const Factorised& a, Visit visit) {
        Run run(a);
        run.cover(run.index, a.keys);
        const int last = run.last_begins();
        ROLLED for (run.begin = run.first_ends(); run.begin < last; run.begin = run.end) {
            run.end = run.bound(a.stop, run.begin);
            visit(run);
        }
    }

    DEVICE explicit Run(const Factorised& a) : a(a) {
        const unsigned pair = blockIdx.x / a.runs;
        batch = pair / a.heads, head = pair % a.heads, index = blockIdx.x % a.runs;
    }
    DEVICE void cover(int number, int length) {
        begin = number * a.run, end = min(begin + a.run, length);
    }
    DEVICE int bound(const View& view, int row) const { return Rows(view, batch, 0).at<int>(row); }
    DEVICE int first_ends() const { return min(end, bound(a.stop, begin)); }
    DEVICE int last_begins() const { return max(first_ends(), bound(a.first, end - 1)); }

    DEVICE Rows rows_of(const View& view) const { return Rows(view, batch, head); }
    DEVICE Rows keys() const { return shared_rows(a.k, batch, head); }
    DEVICE Rows values() const { return shared_rows(a.v, batch, head); }
    DEVICE bool key_is_live(int row, int stop) const {
        return ::key_is_live(a.key_mask, batch, row, stop);
    }
    DEVICE long long part() const { return static_cast<long long>(batch) * a.runs + index; }
    DEVICE Rows part_of(const View& view) const { return Rows(view, part(), head); }
    DEVICE Rows incoming(const View& view) const {
        return shared_rows(view, a.stop.data ? part() : batch, head);
    }
};

// The per-feature part of a summary, and the head's filter.
struct alignas(16) Features {
    float peak[WIDTH], total[WIDTH];
    float shrink[WIDTH];  // what the last move of the peak does to older sums
    float theta[MOST_TERMS];

    DEVICE void move_peak(int d, float to) {
        shrink[d] = exp_of(peak[d] - to);
        peak[d] = to;
    }
};

// Reads the run's incoming summary into shared memory. Call a barrier before using it.
DEVICE void load_incoming(const Run& run, const Summaries& from, Features& features, State& state) {
    const int width = run.a.k.width, d = thread();
    if (d < WIDTH) {
        features.peak[d] = d < width ? run.incoming(from.peak).at<float>(d) : LOWEST;
        features.total[d] = d < width ? run.incoming(from.total).at<float>(d) : 0.0f;
    }
    if (run.a.s.data && d <= run.a.order) {
        features.theta[d] = Rows(run.a.theta, 0, run.head).at<float>(d);
    }
    const Rows values = run.incoming(from.values);
    _Pragma("unroll 4") for (int i = thread(); i < WIDTH * WIDTH; i += THREADS) {
        const int row = i / WIDTH, column = i % WIDTH;
        const bool inside = row < width && column < values.view.width;
        state.at[row][column] = inside ? operand(values.at<float>(row, column)) : 0.0f;
    }
}

// Stores the sums over a run. `total` is this thread's part, and `peak` that of feature thread().
// It overwrites both matrices, so call a barrier first.
template <int RowCount>
DEVICE void store_part(const Run& run, const Summaries& to, float peak, const Eight& total,
                       const StateSums& sums, Matrix<RowCount, WIDTH>& spare, State& state) {
    write(spare.at[own_row()], total);
    sums.write_to(state);
    __syncthreads();
    const int width = run.a.k.width, d = thread();
    if (d < width) {
        float sum = 0.0f;
        _Pragma("unroll 4") for (int row = 0; row < ROWS_AT_ONCE; ++row) sum += spare.at[row][d];
        run.part_of(to.peak).at<float>(d) = peak;
        run.part_of(to.total).at<float>(d) = sum;
    }
    const Rows values = run.part_of(to.values);
    ROLLED for (int i = thread(); i < width * WIDTH; i += THREADS) {
        const int row = i / WIDTH, column = i % WIDTH;
        if (column < values.view.width) values.at<float>(row, column) = state.at[row][column];
    }
}

// AGF's logits are its inputs, and linear attention's are log(elu(x) + 1).
DEVICE Eight logits_of(const Factorised& a, Eight x, bool live) {
    if (!a.s.data) {
        UNROLLED for (int i = 0; i < 8; ++i) x[i] = select(x[i] > 0.0f, log1p_of(x[i]), x[i]);
    }
    const int count = live ? a.k.width - own_column() : 0;
    if (count < 8) {
        UNROLLED for (int i = 0; i < 8; ++i) x[i] = i < count ? x[i] : -infinity();
    }
    return x;
}

DEVICE float logit_slope(const Factorised& a, float x) {
    return !a.s.data && x > 0.0f ? reciprocal(1.0f + x) : 1.0f;
}

DEVICE Eight inverses_of(Eight total) {
    UNROLLED for (int i = 0; i < 8; ++i) total[i] = inverse_of(total[i]);
    return total;
}

DEVICE Eight sigmoid(Eight x) {
    UNROLLED for (int i = 0; i < 8; ++i) x[i] = reciprocal(1.0f + exp_of(-x[i]));
    return x;
}

// The left factor before AGF's filter: softmax(u) / total. Linear attention is the same with the
// softmax over the query's logit plus the logarithm of the whole total.
DEVICE Eight unfiltered(const Factorised& a, const Eight& q, const Features& features,
                        const float* totals, const Eight& share) {
    Eight x = logits_of(a, q, true);
    if (!a.s.data) {
        const Eight peak = read(features.peak);
        UNROLLED for (int i = 0; i < 8; ++i) x[i] += peak[i];
    }
    float largest = LOWEST, sum = 0.0f;
    UNROLLED for (int i = 0; i < 8; ++i) largest = fmaxf(largest, x[i]);
    largest = max_across<ROW_LANES>(largest);
    UNROLLED for (int i = 0; i < 8; ++i) x[i] = exp_of(x[i] - largest);
    if (a.s.data) {
        UNROLLED for (int i = 0; i < 8; ++i) sum += x[i], x[i] *= share[i];
    } else {
        const Eight total = read(totals);
        UNROLLED for (int i = 0; i < 8; ++i) sum += x[i] * total[i];
    }
    const float scale = inverse_of(sum_across<ROW_LANES>(sum));
    UNROLLED for (int i = 0; i < 8; ++i) x[i] *= scale;
    return x;
}
