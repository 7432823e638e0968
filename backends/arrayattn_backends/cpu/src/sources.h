// One head of a caller's data, which may have 16 bits, read where it lies.
#pragma once

#include "matrices.h"

namespace arrayattn {
namespace {

typedef std::uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));

template <Format kFormat>
ARRAYATTN_INLINE Vec<float> from_halves(Halves halves) {
    using V = Vec<float>;
#if defined(__AVX512F__)
    if (kFormat == Format::kFloat16) return _mm512_cvtph_ps((__m256i)halves);
    const V::Words bits = (V::Words)_mm512_cvtepu16_epi32((__m256i)halves);
#elif defined(__AVX2__)
    const V::Words bits = (V::Words)_mm256_cvtepu16_epi32((__m128i)halves);
#else
    const V::Words bits = __builtin_convertvector(halves, V::Words);
#endif
    if (kFormat == Format::kBfloat16) return (V::Raw)(bits << 16);
    // The exponent moves from a bias of 15 to one of 127, with no denormal on the way.
    const V::Words exponent = bits & 0x7c00, moved = ((bits & 0x7fff) << 13) + (112u << 23);
    const V::Raw tiny = (V::Raw)(moved + (1u << 23)) - 0x1p-14f;
    const V::Words size = exponent == 0        ? (V::Words)tiny
                          : exponent == 0x7c00 ? moved + (112u << 23)
                                               : moved;
    return (V::Raw)(size | (bits & 0x8000) << 16);
}

template <class T>
class Source {
public:
    const Index width;

    Source(const Data& x, Index item, Index head, Index columns)
        : width(columns),
          format_(x.format),
          stride_(x.stride[2]),
          step_(x.stride[3]),
          data_(static_cast<char*>(x.data) + (item * x.stride[0] + head * x.stride[1]) * size()),
          is_matrix_(format_ == Format::kWorking && step_ == 1 && width % kLanes<T> == 0) {}

    bool is_matrix() const { return is_matrix_; }
    Matrix<T> as_matrix() const { return {reinterpret_cast<T*>(data_), stride_}; }

    // `to` is filled with zeros up to a whole vector. Its vectors start `gap` numbers apart.
    ARRAYATTN_INLINE void copy_row(Index row, T* to, Index gap = kLanes<T>) const {
        if constexpr (!kIsDouble<T>) {
            if (format_ == Format::kBfloat16) return widen_row<Format::kBfloat16>(row, to, gap);
            if (format_ == Format::kFloat16) return widen_row<Format::kFloat16>(row, to, gap);
        }
        const T* const from = as_matrix()[row];
        for (Index c = 0; c < width; c += kLanes<T>, to += gap) {
            store(to, load_first(from + c * step_, step_, width - c, T(0)));
        }
    }

    // The memory of some rows, if nothing lies between them.
    Ahead ahead(Index row, Index rows) const {
        const bool is_dense = step_ == 1 && stride_ == width;
        return {data_ + row * stride_ * size(), is_dense ? rows * width * size() : 0};
    }

private:
    Index size() const { return format_ == Format::kWorking ? sizeof(T) : 2; }

    template <Format kFormat>
    ARRAYATTN_INLINE void widen_row(Index row, float* to, Index gap) const {
        const std::uint16_t* const from = reinterpret_cast<std::uint16_t*>(data_) + row * stride_;
        Index c = 0;
        for (Halves x; step_ == 1 && c + kLanes<T> <= width; c += kLanes<T>, to += gap) {
            std::memcpy(&x, from + c, sizeof x);
            store(to, from_halves<kFormat>(x));
        }
        for (; c < width; c += kLanes<T>, to += gap) {
            Halves x{};
            for (Index l = 0; l < smaller(width - c, kLanes<T>); ++l) x[l] = from[(c + l) * step_];
            store(to, from_halves<kFormat>(x));
        }
    }

    const Format format_;
    const Index stride_, step_;
    char* const data_;
    const bool is_matrix_;
};

}  // namespace
}  // namespace arrayattn
