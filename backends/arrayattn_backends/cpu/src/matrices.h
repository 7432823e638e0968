// Small matrices in scratch memory: moving them in and out, and their product.
#pragma once

#include "runtime.h"
#include "shuffles.h"

namespace arrayattn {
namespace {

// Rounded up to whole vectors.
template <class T>
ARRAYATTN_INLINE Index padded(Index count) {
    return (count + kLanes<T> - 1) / kLanes<T> * kLanes<T>;
}

// For a loop over rows, each of which is quick.
ARRAYATTN_INLINE void allow_interruption_at(Index row) {
    if (row % 256 == 255) allow_interruption();
}

template <class T>
T* take(Scratch& scratch, Index count) {
    return static_cast<T*>(scratch.take(count * sizeof(T)));
}

template <class T>
ARRAYATTN_INLINE T& element(const Array& x, Index i, Index j = 0, Index k = 0) {
    return static_cast<T*>(x.data)[i * x.stride[0] + j * x.stride[1] + k * x.stride[2]];
}

// Rows of whole vectors.
template <class T>
struct Matrix {
    T* data;
    Index stride;

    ARRAYATTN_INLINE T* operator[](Index row) const { return data + row * stride; }
    ARRAYATTN_INLINE Matrix from(Index row, Index column = 0) const {
        return {data + row * stride + column, stride};
    }
    // One vector from each of V's number of rows.
    template <class V>
    ARRAYATTN_INLINE V get(Index row, Index column = 0) const {
        return gather<V>(row, [&](Index i) { return load((*this)[i] + column); });
    }
    template <class V>
    ARRAYATTN_INLINE void set(Index row, Index column, V x) const {
        scatter(row, x, [&](Index i, Vec<T> one) { store((*this)[i] + column, one); });
    }
    // Asks for the memory that `get` would read. It need not exist.
    template <class V>
    ARRAYATTN_INLINE void prefetch(Index row, Index column) const {
        ARRAYATTN_UNROLL
        for (int i = 0; i < V::kCount; ++i) __builtin_prefetch((*this)[row + i] + column);
    }
    // Only for a matrix with no gaps between its rows.
    void clear(Index rows) const { std::memset(data, 0, rows * stride * sizeof(T)); }
};

template <class T>
ARRAYATTN_INLINE Matrix<T> as_matrix(Vec<T>* rows) {
    return {reinterpret_cast<T*>(rows), kLanes<T>};
}

template <class T>
Matrix<T> take_matrix(Scratch& scratch, Index rows, Index columns) {
    return {take<T>(scratch, rows * padded<T>(columns)), padded<T>(columns)};
}

// One head of a caller's array, with any strides and any width.
template <class T>
struct Strided {
    T* data;
    Index stride, step, width;

    Strided(const Array& x, Index item, Index head, Index columns)
        : data(static_cast<T*>(x.data) + item * x.stride[0] + head * x.stride[1]),
          stride(x.stride[2]),
          step(x.stride[3]),
          width(columns) {}
    Strided(Matrix<T> x, Index columns) : data(x.data), stride(x.stride), step(1), width(columns) {}

    ARRAYATTN_INLINE Vec<T> get(Index row, Index column, T filler = 0) const {
        return load_first(data + row * stride + column * step, step, width - column, filler);
    }
    // Only for results, whose step is one.
    ARRAYATTN_INLINE void set(Index row, Index column, Vec<T> x) const {
        store_first(data + row * stride + column, width - column, x);
    }
    ARRAYATTN_INLINE void copy_row(Index row, T* to, T filler = 0) const {
        for (Index c = 0; c < width; c += kLanes<T>) store(to + c, get(row, c, filler));
    }
    ARRAYATTN_INLINE void set_row(Index row, const T* from) const {
        for (Index c = 0; c < width; c += kLanes<T>) set(row, c, load(from + c));
    }
    bool is_matrix() const { return step == 1 && width % kLanes<T> == 0; }
    Matrix<T> as_matrix() const { return {data, stride}; }
};

template <class T>
ARRAYATTN_INLINE void scale_row(T* row, Index width, T factor) {
    for (Index c = 0; c < width; c += kLanes<T>) store(row + c, load(row + c) * Vec<T>(factor));
}

// Both counts are multiples of the number of lanes.
template <class T>
ARRAYATTN_LOOP void transpose(Matrix<T> from, Index rows, Index columns, Matrix<T> to) {
    for (Index i = 0; i < rows; i += kLanes<T>) {
        for (Index j = 0; j < columns; j += kLanes<T>) {
            Vec<T> square[kLanes<T>];
            ARRAYATTN_UNROLL
            for (int l = 0; l < kLanes<T>; ++l) square[l] = load(from[i + l] + j);
            transpose_square(square);
            ARRAYATTN_UNROLL
            for (int l = 0; l < kLanes<T>; ++l) store(to[j + l] + i, square[l]);
        }
    }
}

// out[i] combines term(i, 0), term(i, lanes), ... up to `width`. `out` is written in whole vectors.
template <class Op, class T, class Term>
ARRAYATTN_LOOP void reduce_rows(Index rows, Index width, T* out, Term term) {
    for (Index first = 0; first < rows; first += kLanes<T>) {
        Vec<T> partial[kLanes<T>];
        const Index count = smaller(rows - first, kLanes<T>);
        for (Index l = 0; l < count; ++l) {
            Vec<T> x = term(first + l, 0);
            for (Index c = kLanes<T>; c < width; c += kLanes<T>) x = Op()(x, term(first + l, c));
            partial[l] = x;
        }
        for (Index l = count; l < kLanes<T>; ++l) partial[l] = Vec<T>(0);
        store(out + first, reduce_each<Op, kLanes<T>>(partial));
    }
}

template <class Op, class T>
void reduce_rows(Matrix<T> x, Index rows, Index width, T* out) {
    reduce_rows<Op>(rows, width, out, [x](Index i, Index c) { return load(x[i] + c); });
}

template <class T>
ARRAYATTN_LOOP void dot_rows(Matrix<T> x, Matrix<T> y, Index rows, Index width, T* out) {
    Index first = 0;
    for (; first + kLanes<T> <= rows; first += kLanes<T>) {
        Vec<T> sums[kLanes<T>];
        ARRAYATTN_UNROLL
        for (Vec<T>& sum : sums) sum = Vec<T>(0);
        for (Index c = 0; c < width; c += kLanes<T>) {
            const T *a = x[first] + c, *b = y[first] + c;
            asm("" : "+r"(a), "+r"(b));  // or GCC keeps an address for every row
            ARRAYATTN_UNROLL
            for (Vec<T>& sum : sums) {
                sum = multiply_add(load(a), load(b), sum);
                a += x.stride, b += y.stride;
            }
        }
        store(out + first, reduce_each<Sum, kLanes<T>>(sums));
    }
    if (first == rows) return;
    x = x.from(first), y = y.from(first);
    reduce_rows<Sum>(rows - first, width, out + first,
                     [x, y](Index i, Index c) { return load(x[i] + c) * load(y[i] + c); });
}

// The left factor of a product. It is read one number at a time, so it may lie either way.
template <class T>
struct Factor {
    const T* data;
    Index stride, step;
};
template <class T>
ARRAYATTN_INLINE Factor<T> plain(Matrix<T> x) {
    return {x.data, x.stride, 1};
}
template <class T>
ARRAYATTN_INLINE Factor<T> transposed(Matrix<T> x) {
    return {x.data, 1, x.stride};
}

enum class Into { kSet, kAdd, kRescale };

// Memory that will be wanted soon. A product asks for it bit by bit, while it has none to wait for.
struct Ahead {
    const char* next;
    Index bytes;
};

// Little by little, which overlaps the wait with the arithmetic.
ARRAYATTN_INLINE void fetch_some(Ahead& x, int lines) {
    if (x.bytes <= 0) return;
    ARRAYATTN_UNROLL
    for (int i = 0; i < lines; ++i) __builtin_prefetch(x.next + 64 * i);
    x = {x.next + 64 * lines, x.bytes - 64 * lines};
}

// Rows with gaps between them are left to the processor's own guesses.
template <class T>
ARRAYATTN_INLINE Ahead ahead(Matrix<T> x, Index rows, Index width) {
    return {reinterpret_cast<const char*>(x.data),
            x.stride == width ? rows * width * Index(sizeof(T)) : 0};
}

template <class T>
struct Product {
    Matrix<T> c;
    Factor<T> a;
    Matrix<T> b;
    Index rows, depth;
    Into into;
    const T* rescale;
    Ahead ahead[2];  // with the bytes for each step of a tile
};

// Rows by Vectors of the product, summed in registers. The sum starts from zero and meets the old
// value last, which keeps rounding small over a long sequence.
template <class Step, int Rows, int Vectors, bool Prefetch = false, class T>
ARRAYATTN_INLINE void multiply_tile(Product<T>& p, Index row, Index column) {
    Vec<T> sum[Rows][Vectors];
    ARRAYATTN_UNROLL
    for (int r = 0; r < Rows; ++r) {
        ARRAYATTN_UNROLL
        for (int v = 0; v < Vectors; ++v) sum[r][v] = Vec<T>(0);
    }
    const Index a_stride = p.a.stride, a_step = p.a.step, b_stride = p.b.stride;
    const T *a = p.a.data + row * a_stride, *b = p.b.data + column;
    Ahead first = p.ahead[0], second = p.ahead[1];
    Index remaining = p.depth;
    do {
        if constexpr (Prefetch) {
            __builtin_prefetch(first.next += first.bytes);
            __builtin_prefetch(second.next += second.bytes);
        }
        Vec<T> right[Vectors];
        ARRAYATTN_UNROLL
        for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes<T>);
        ARRAYATTN_UNROLL
        for (int r = 0; r < Rows; ++r) {
            const Vec<T> left(a[r * a_stride]);
            ARRAYATTN_UNROLL
            for (int v = 0; v < Vectors; ++v) sum[r][v] = Step::add(left, right[v], sum[r][v]);
        }
        a += a_step;
        b += b_stride;
    } while (--remaining);
    if constexpr (Prefetch) p.ahead[0] = first, p.ahead[1] = second;

    T* c = p.c[row] + column;
    const Index c_stride = p.c.stride;
    asm("" : "+r"(c));  // or GCC keeps an address for every vector, and they do not fit
    if (p.into != Into::kSet) {
        Vec<T> keep[Vectors];
        ARRAYATTN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
            keep[v] = p.into == Into::kAdd ? Vec<T>(1) : load(p.rescale + column + v * kLanes<T>);
        }
        ARRAYATTN_UNROLL
        for (int r = 0; r < Rows; ++r, c += c_stride) {
            ARRAYATTN_UNROLL
            for (int v = 0; v < Vectors; ++v) {
                store(c + v * kLanes<T>, multiply_add(load(c + v * kLanes<T>), keep[v], sum[r][v]));
            }
        }
        return;
    }
    ARRAYATTN_UNROLL
    for (int r = 0; r < Rows; ++r, c += c_stride) {
        ARRAYATTN_UNROLL
        for (int v = 0; v < Vectors; ++v) store(c + v * kLanes<T>, sum[r][v]);
    }
}

constexpr int tile_rows(int vectors) { return vectors * 8 <= kRegisters * 3 / 4 ? 8 : 6; }

// Two narrow rows have too few sums to keep the processor busy, so 6 + 2 rows go as 4 + 4.
constexpr Index full_tiles(Index rows, int vectors) {
    const int each = tile_rows(vectors);
    return rows / each - (each == 6 && vectors <= 2 && rows > 6 && rows % 6 == 2);
}

template <class Step, int Vectors, class T>
ARRAYATTN_INLINE void multiply_panel(Product<T>& p, Index column) {
    constexpr int kRows = tile_rows(Vectors);
    const Index end = full_tiles(p.rows, Vectors) * kRows;
    Index row = 0;
    if (p.ahead[0].bytes || p.ahead[1].bytes) {
        for (; row < end; row += kRows) multiply_tile<Step, kRows, Vectors, true>(p, row, column);
    }
    for (; row < end; row += kRows) multiply_tile<Step, kRows, Vectors>(p, row, column);
    for (; row + 4 <= p.rows; row += 4) multiply_tile<Step, 4, Vectors>(p, row, column);
    for (; row + 2 <= p.rows; row += 2) multiply_tile<Step, 2, Vectors>(p, row, column);
    if (row < p.rows) multiply_tile<Step, 1, Vectors>(p, row, column);
}

// How a product takes one step along its depth.
struct MultiplyAdd {
    template <class T>
    static ARRAYATTN_INLINE Vec<T> add(Vec<T> left, Vec<T> right, Vec<T> sum) {
        return multiply_add(left, right, sum);
    }
    template <int Vectors, class T>
    static ARRAYATTN_LOOP void panel(Product<T>& p, Index column) {
        multiply_panel<MultiplyAdd, Vectors>(p, column);
    }
};

template <class Step, class T>
__attribute__((noinline)) void multiply_panels(Product<T>& p, Index columns) {
    constexpr int kPanel = kRegisters / 8;
    if (p.ahead[0].bytes || p.ahead[1].bytes) {
        const Index panels = columns / kLanes<T> / kPanel, rest = columns / kLanes<T> % kPanel;
        const Index tiles =
            panels * full_tiles(p.rows, kPanel) + (rest ? full_tiles(p.rows, rest) : 0);
        const Index steps = larger(tiles * p.depth, 1);
        for (Ahead& stream : p.ahead) {
            // Asking for an address that is not mapped would search the page tables every time.
            if (stream.bytes == 0) stream.next = reinterpret_cast<const char*>(&p);
            stream.bytes = (stream.bytes + steps - 1) / steps;
        }
    }
    Index column = 0;
    for (; column + kPanel * kLanes<T> <= columns; column += kPanel * kLanes<T>) {
        Step::template panel<kPanel>(p, column);
    }
    const Index vectors = (columns - column) / kLanes<T>;
    if (vectors == 1) Step::template panel<1>(p, column);
    if constexpr (kPanel == 4) {
        if (vectors == 2) Step::template panel<2>(p, column);
        if (vectors == 3) Step::template panel<3>(p, column);
    }
}

// c (rows, columns) = a (rows, depth) b (depth, columns), plus c as `into` says: not at all, as it
// is, or times `rescale`, which has a factor for each column. Columns are whole vectors; depth > 0.
// It is inlined because a copy of a record that was just written stalls the processor.
template <class Step = MultiplyAdd, class T>
ARRAYATTN_INLINE void multiply(Matrix<T> c, Factor<T> a, Matrix<T> b, Index rows, Index depth,
                               Index columns, Into into = Into::kSet, Ahead first = {},
                               Ahead second = {}, const T* rescale = nullptr) {
    Product<T> p{c, a, b, rows, depth, into, rescale, {first, second}};
    multiply_panels<Step>(p, columns);
}

// Runs tasks [0, count) on threads that each make one Worker(shared, scratch).
template <class Worker, class Shared>
void run_workers(Threads threads, Index count, const Shared& shared) {
    const Work work = [](const void* context, TaskQueue& queue) {
        Scratch scratch;
        Worker worker(*static_cast<const Shared*>(context), scratch);
        for (Index task; claim(queue, task);) worker.run(task);
    };
    run_tasks(threads, count, work, &shared);
}

}  // namespace
}  // namespace arrayattn
