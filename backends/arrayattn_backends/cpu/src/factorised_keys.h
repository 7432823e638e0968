// The factorised engine's right side: a chunk of keys, and the running summary of those before.
#pragma once

#include "elementary.h"
#include "factorised_call.h"
#include "matrices.h"

namespace arrayattn {
namespace {

constexpr Index kChunk = 32;  // tokens

// log(elu(x) + 1), linear attention's logit, and its slope.
template <class V>
ARRAYATTN_INLINE V log_feature(V x) {
    return select(x < V(0), x, log1p_of(at_least_zero(x)));
}
template <class V>
ARRAYATTN_INLINE V log_feature_slope(V x) {
    return reciprocal(V(1) + at_least_zero(x));
}

// Calls step(V(), row, column) to cover a matrix of whole vectors, several rows at a time.
template <class W, class Step>
ARRAYATTN_INLINE void sweep_matrix(Index rows, Index width, Step step) {
    sweep<W>(0, rows, [&](auto v, Index i) {
        for (Index c = 0; c < width; c += kLanes<typename W::Scalar>) step(v, i, c);
    });
}

// A chunk that is soon to be read or written, if x lies in place. The very next would come too
// late.
template <class T>
ARRAYATTN_INLINE Ahead next_chunk(Matrix<T> x, Index width) {
    return ahead(x.from(2 * kChunk), kChunk, width);
}

// A bit for each masked token of a chunk.
inline std::uint32_t hidden_keys(const Array& key_mask, Index item, Index first, Index count) {
    std::uint32_t hidden = 0;
    for (Index i = 0; key_mask.data && i < count; ++i) {
        hidden |= std::uint32_t(!element<unsigned char>(key_mask, item, first + i)) << i;
    }
    return hidden;
}

// Gives a chunk of a caller's array as whole vectors, in place if it can.
template <class T>
class ChunkReader {
public:
    ChunkReader(Scratch& scratch, Index width, T filler)
        : buffer_(take_matrix<T>(scratch, kChunk, width)), filler_(filler) {}

    // Spare columns, and the rows that `hidden` marks, hold the filler.
    Matrix<T> read(Strided<T> x, Index first, Index count, std::uint32_t hidden = 0) const {
        if (x.is_matrix() && !hidden) return x.as_matrix().from(first);
        for (Index i = 0; i < count; ++i) {
            if (hidden >> i & 1) {
                for (Index c = 0; c < buffer_.stride; ++c) buffer_[i][c] = filler_;
            } else {
                x.copy_row(first + i, buffer_[i], filler_);
            }
        }
        return buffer_;
    }

private:
    const Matrix<T> buffer_;
    const T filler_;
};

// Fills a chunk of a result through whole vectors, in place if it can.
template <class T>
class ChunkWriter {
public:
    ChunkWriter(Scratch& scratch, Index width) : buffer_(take_matrix<T>(scratch, kChunk, width)) {}

    template <class Fill>
    void write(Strided<T> x, Index first, Index count, Fill fill) const {
        fill(x.is_matrix() ? x.as_matrix().from(first) : buffer_);
        for (Index i = 0; !x.is_matrix() && i < count; ++i) x.set_row(first + i, buffer_[i]);
    }

private:
    const Matrix<T> buffer_;
};

// For each feature: a peak, and sums over tokens in units of exp(peak). Going forward they are the
// keys' summary; going backward, its gradient. A view of memory that someone else owns.
template <class T>
struct Sums {
    Index width;
    T *peak, *total;
    Matrix<T> values;

    static Index size(const Shape& shape) {
        return padded<T>(shape.width) * (2 + padded<T>(shape.value_width));
    }
    Sums(const Shape& shape, T* memory)
        : width(padded<T>(shape.width)),
          peak(memory),
          total(memory + width),
          values{memory + 2 * width, padded<T>(shape.value_width)} {}
    Sums(const Shape& shape, Scratch& scratch) : Sums(shape, take<T>(scratch, size(shape))) {}

    void clear() const {
        for (Index d = 0; d < width; ++d) peak[d] = kLowest<T>, total[d] = 0;
        values.clear(width);
    }

    void read(const Summary& from, const Shape& shape, Index item, Index head) const {
        clear();
        const Strided<T> rows(from.values, item, head, shape.value_width);
        for (Index d = 0; d < shape.width; ++d) {
            peak[d] = element<T>(from.peak, item, head, d);
            total[d] = element<T>(from.total, item, head, d);
            rows.copy_row(d, values[d]);
        }
    }

    void write(const Summary& to, const Shape& shape, Index item, Index head) const {
        const Strided<T> rows(to.values, item, head, shape.value_width);
        for (Index d = 0; d < shape.width; ++d) {
            element<T>(to.peak, item, head, d) = peak[d];
            element<T>(to.total, item, head, d) = total[d];
            rows.set_row(d, values[d]);
        }
    }

    // Changes to a higher peak, under which the sums shrink.
    ARRAYATTN_LOOP void move_to(const T* next) const {
        for (Index c = 0; c < width; c += kLanes<T>) {
            const Vec<T> distance = magnitude(load(next + c) - load(peak + c));
            if (reduce<Sum>(distance) == 0) continue;
            const Vec<T> keep = exp_of(-distance);
            store(peak + c, load(next + c));
            store(total + c, load(total + c) * keep);
            for (int l = 0; l < kLanes<T>; ++l)
                scale_row(values[c + l], values.stride, keep.raw[l]);
        }
    }

    // Adds sums that have the same peak, or a lower one.
    ARRAYATTN_LOOP void add(const Sums& other) const {
        for (Index c = 0; c < width; c += kLanes<T>) {
            const Vec<T> share = exp_of(load(other.peak + c) - load(peak + c));
            add_to(total + c, load(other.total + c) * share);
            for (int l = 0; l < kLanes<T>; ++l) {
                for (Index e = 0; e < values.stride; e += kLanes<T>) {
                    add_to(values[c + l] + e, load(other.values[c + l] + e) * Vec<T>(share.raw[l]));
                }
            }
        }
    }
};

template <class T>
class KeyChunk {
public:
    const Index width, value_width;  // padded
    Index first, count;
    Matrix<T> k, v;           // a masked key is minus infinity, and its value zero
    T* const peak;            // of these keys and those before
    const Matrix<T> weights;  // exp(logit - peak)

    KeyChunk(const FactorisedCall& call, Scratch& scratch)
        : width(padded<T>(call.shape.width)),
          value_width(padded<T>(call.shape.value_width)),
          peak(take<T>(scratch, width)),
          weights(take_matrix<T>(scratch, kChunk, width)),
          call_(call),
          k_reader_(scratch, width, -kInfinity),
          v_reader_(scratch, value_width, 0),
          weight_total_(take<T>(scratch, width)) {}

    // Reads the tokens from `begin` on, as many as fit and come before `end`.
    void read(Index item, Index head, Index begin, Index end) {
        allow_interruption();
        first = begin, count = smaller(end - begin, kChunk);
        const std::uint32_t hidden = hidden_keys(call_.key_mask, item, first, count);
        k = k_reader_.read({call_.k, item, head, call_.shape.width}, first, count, hidden);
        v = v_reader_.read({call_.v, item, head, call_.shape.value_width}, first, count, hidden);
        logits_ = call_.s.data ? k : take_logs();
    }

    // Weighs the keys under the peak that they reach together with `summary`, and moves it there.
    void follow(const Sums<T>& summary) {
        find_peak(summary.peak);
        summary.move_to(peak);
        weigh(peak);
    }

    ARRAYATTN_LOOP void weigh(const T* under) const {
        const Matrix<T> from = logits_, to = weights, soon = k.from(2 * kChunk);
        for (Index c = 0; c < width; c += kLanes<T>) {
            const Vec<T> top = load(under + c);
            Vec<T> sum(0);
            sweep<Wide<T>>(0, count, [&](auto v, Index i) {
                using V = decltype(v);
                soon.template prefetch<V>(i, c);
                const V weight = exp_of(from.template get<V>(i, c) - V(top));
                to.set(i, c, weight);
                sum = sum + fold<Sum>(weight);
            });
            store(weight_total_ + c, sum);
        }
    }

    void add_to_summary(const Sums<T>& summary) const {
        for (Index c = 0; c < width; c += kLanes<T>)
            add_to(summary.total + c, load(weight_total_ + c));
        multiply(summary.values, transposed(weights), v, call_.shape.width, count, value_width,
                 Into::kAdd, next_chunk(v, value_width));
    }

private:
    ARRAYATTN_LOOP Matrix<T> take_logs() const {
        const Matrix<T> from = k, to = weights;
        sweep_matrix<Wide<T>>(count, width, [&](auto v, Index i, Index c) {
            to.set(i, c, log_feature(from.template get<decltype(v)>(i, c)));
        });
        return to;
    }

    ARRAYATTN_LOOP void find_peak(const T* before) const {
        const Matrix<T> from = logits_;
        for (Index c = 0; c < width; c += kLanes<T>) {
            Vec<T> top = load(before + c);
            // Key by key, because a fold could let one NaN hide its neighbours.
            Vec<T> other = top;
            for (Index i = 0, j = count - 1; i <= j; ++i, --j) {
                top = larger(load(from[i] + c), top), other = larger(load(from[j] + c), other);
            }
            store(peak + c, larger(other, top));
        }
    }

    const FactorisedCall& call_;
    const ChunkReader<T> k_reader_, v_reader_;
    T* const weight_total_;
    Matrix<T> logits_;
};

}  // namespace
}  // namespace arrayattn
