// Numbers, rows and warps. The launcher defines DTYPE, and WIDTH, to which rows are padded.
#include "ptx.cuh"
#include "arguments.cuh"

#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define ARGUMENT const __grid_constant__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

enum Dtype { float32, float16, bfloat16 };
constexpr bool NARROW = DTYPE != float32;
constexpr int ITEM = NARROW ? 2 : 4;
[[maybe_unused]] constexpr float LOWEST = -3.402823466e38f;
constexpr float LN2 = 0.6931471805599453f, LOG2E = 1.4426950408889634f;
constexpr unsigned WHOLE_WARP = 0xffffffffu;

DEVICE float infinity() { return __uint_as_float(0x7f800000u); }
DEVICE float not_a_number() { return __uint_as_float(0x7fc00000u); }
DEVICE bool is_finite(float x) { return fabsf(x) < infinity(); }
DEVICE int thread() { return threadIdx.x; }
DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }

// The launcher's count of the bytes comes in as a macro, so a wrong one does not compile.
template <class Shared, int Bytes>
DEVICE Shared& shared_as() {
    static_assert(sizeof(Shared) == Bytes, "programs.py has another size for this shared memory");
    return *static_cast<Shared*>(ptx::shared_memory());
}

// Quick functions. A product that ends one is rounded, so that no caller's sum is fused with it.
DEVICE float exp_of(float x) { return ptx::exp2(x * LOG2E); }
DEVICE float log_of(float x) { return __fmul_rn(ptx::log2(x), LN2); }
DEVICE float reciprocal(float x) { return ptx::reciprocal(x); }
DEVICE float select(bool condition, float yes, float no) { return condition ? yes : no; }

// For x >= 0. The hardware's logarithm is off by 2^-22 near one, so small x take a series.
DEVICE float log1p_of(float x) {
    if constexpr (NARROW) return select(x < 0x1p-11f, x, log_of(1.0f + x));
    // log(1 + x) = 2 atanh(y)
    const float y = x * reciprocal(2.0f + x), y2 = y * y;
    const float tail = fmaf(y2, fmaf(y2, 2.0f / 9, 2.0f / 7), 2.0f / 5);
    const float series = fmaf(y2, fmaf(y2, tail, 2.0f / 3), 2.0f);
    return select(x < 0.5f, __fmul_rn(y, series), log_of(1.0f + x));
}

// Zero for an empty sum. NaN stays NaN.
DEVICE float inverse_of(float total) { return total == 0.0f ? 0.0f : reciprocal(total); }

// Reductions over groups of neighbouring lanes. Every lane of the warp must take part.
template <int Lanes, class T, class Join>
DEVICE T across(T x, Join join) {
    UNROLLED for (int step = Lanes / 2; step > 0; step /= 2) {
        x = join(x, __shfl_xor_sync(WHOLE_WARP, x, step));
    }
    return x;
}

template <int Lanes>
DEVICE float sum_across(float x) {
    return across<Lanes>(x, [](float a, float b) { return a + b; });
}

template <int Lanes>
DEVICE float max_across(float x) {
    return across<Lanes>(x, [](float a, float b) { return fmaxf(a, b); });
}

// One head of one batch item of a View.
struct Rows {
    const View& view;
    char* data;

    DEVICE Rows(const View& view, long long batch, int head)
        : view(view), data(view.data + batch * view.batch + head * view.head) {}

    template <class T>
    DEVICE T& at(int row = 0, int column = 0) const {
        return *reinterpret_cast<T*>(data + row * view.row + column * view.column);
    }
};

// The rows that a query head reads, of an array whose heads may be shared.
DEVICE Rows shared_rows(const View& view, long long batch, unsigned head) {
    return Rows(view, batch, view.group > 1 ? head / view.group : head);
}

DEVICE bool key_is_live(const View& key_mask, int batch, int row, int keys) {
    if (row >= keys) return false;
    return !key_mask.data || key_mask.data[batch * key_mask.batch + row * key_mask.row];
}

// Row by row, a thread works on eight neighbouring columns, and ROW_LANES threads on one row.
constexpr int ROW_LANES = WIDTH / 8;
DEVICE int own_column() { return threadIdx.x % ROW_LANES * 8; }
DEVICE int own_row() { return threadIdx.x / ROW_LANES; }

struct Eight {
    float at[8];

    DEVICE float& operator[](int i) { return at[i]; }
    DEVICE float operator[](int i) const { return at[i]; }
};

// The same, as global memory holds them.
struct Stored {
    unsigned words[2 * ITEM];
};

DEVICE unsigned pack(float low, float high) {
    return DTYPE == float16 ? ptx::pack_f16(low, high) : ptx::pack_bf16(low, high);
}

DEVICE Stored narrowed(const Eight& x) {
    Stored stored;
    UNROLLED for (int i = 0; i < 2 * ITEM; ++i) {
        if constexpr (NARROW) {
            stored.words[i] = pack(x[2 * i], x[2 * i + 1]);
        } else {
            stored.words[i] = __float_as_uint(x[i]);
        }
    }
    return stored;
}

DEVICE Eight widened(const Stored& stored) {
    Eight x;
    UNROLLED for (int i = 0; i < 8; ++i) {
        const unsigned word = stored.words[i * ITEM / 4];
        if constexpr (DTYPE == float16) {
            x[i] = ptx::widen_f16(static_cast<unsigned short>(i % 2 ? word >> 16 : word));
        } else if constexpr (DTYPE == bfloat16) {
            x[i] = __uint_as_float(i % 2 ? word & 0xffff0000u : word << 16);
        } else {
            x[i] = __uint_as_float(word);
        }
    }
    return x;
}

// This thread's columns of a row. They are zeros, and not read, past the width or unless `live`.
DEVICE Stored fetch(const Rows& rows, int row, bool live) {
    const int column = own_column();
    Stored stored = {};
    if (!live || column >= rows.view.width) return stored;
    const char* from = rows.data + row * rows.view.row + column * rows.view.column;
    if (rows.view.packed) {
        UNROLLED for (int i = 0; i < 2 * ITEM; i += 4) {
            const uint4 words = *reinterpret_cast<const uint4*>(from + 4 * i);
            stored.words[i] = words.x, stored.words[i + 1] = words.y;
            stored.words[i + 2] = words.z, stored.words[i + 3] = words.w;
        }
        return stored;
    }
    // Last column first, shifting the others up: a rolled loop cannot index registers.
    ROLLED for (int i = min(8, rows.view.width - column) - 1; i >= 0; --i) {
        const char* item = from + i * rows.view.column;
        UNROLLED for (int w = 2 * ITEM - 1; w > 0; --w) {
            const unsigned below = stored.words[w - 1];
            stored.words[w] = NARROW ? stored.words[w] << 16 | below >> 16 : below;
        }
        stored.words[0] =
            NARROW ? stored.words[0] << 16 | *reinterpret_cast<const unsigned short*>(item)
                   : *reinterpret_cast<const unsigned*>(item);
    }
    return stored;
}

DEVICE Eight load(const Rows& rows, int row, bool live) { return widened(fetch(rows, row, live)); }

DEVICE void store(const Rows& rows, int row, Stored stored) {
    const int column = own_column();
    if (column >= rows.view.width) return;
    char* to = rows.data + row * rows.view.row + column * rows.view.column;
    if (rows.view.packed) {
        UNROLLED for (int i = 0; i < 2 * ITEM; i += 4) {
            const unsigned* w = stored.words + i;
            *reinterpret_cast<uint4*>(to + 4 * i) = make_uint4(w[0], w[1], w[2], w[3]);
        }
        return;
    }
    ROLLED for (int left = min(8, rows.view.width - column); left > 0; --left) {
        if constexpr (NARROW) {
            *reinterpret_cast<unsigned short*>(to) = static_cast<unsigned short>(stored.words[0]);
        } else {
            *reinterpret_cast<unsigned*>(to) = stored.words[0];
        }
        to += rows.view.column;
        UNROLLED for (int w = 0; w < 2 * ITEM; ++w) {
            const unsigned above = stored.words[(w + 1) % (2 * ITEM)];
            stored.words[w] = NARROW ? stored.words[w] >> 16 | above << 16 : above;
        }
    }
}

// This thread's columns of a row of WIDTH aligned floats.
DEVICE Eight read(const float* row) {
    const float4* from = reinterpret_cast<const float4*>(row + own_column());
    const float4 a = from[0], b = from[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

DEVICE void write(float* row, const Eight& x) {
    float4* to = reinterpret_cast<float4*>(row + own_column());
    to[0] = make_float4(x[0], x[1], x[2], x[3]);
    to[1] = make_float4(x[4], x[5], x[6], x[7]);
}

DEVICE Eight finite_part(Eight x) {
    UNROLLED for (int i = 0; i < 8; ++i) x[i] = select(is_finite(x[i]), x[i], 0.0f);
    return x;
}

// The product of two whole rows.
DEVICE float row_product(const Eight& x, const Eight& y) {
    float sum = 0.0f;
    UNROLLED for (int i = 0; i < 8; ++i) sum += x[i] * y[i];
    return sum_across<ROW_LANES>(sum);
}

// A warp's matrix of sums, laid out as the tensor cores want it. A thread has every eighth row, and
// two neighbouring columns of every eight; at[r][c] is at row sum_row(r) and column sum_column(c).
template <int RowCount, int ColumnCount>
struct Sums {
    static constexpr int R = RowCount / 8, C = ColumnCount / 4;
    float at[R][C];

    template <class Visit>
    DEVICE void each(Visit visit) {
        UNROLLED for (int r = 0; r < R; ++r) {
            UNROLLED for (int c = 0; c < C; ++c) visit(at[r][c], r, c);
        }
    }
};

DEVICE int sum_row(int r) { return 8 * r + lane() / 4; }
DEVICE int sum_column(int c) { return c / 2 * 8 + c % 2 + lane() % 4 * 2; }
