// Moving numbers between lanes: transposes and reductions.
#pragma once

#include "simd.h"

namespace arrayattn {
namespace {

// Lane l of the result is lane From::lane(l) of x and y laid end to end.
template <class From, class T, int... Lane>
ARRAYATTN_INLINE Vec<T> shuffle(Vec<T> x, Vec<T> y, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
    return __builtin_shufflevector(x.raw, y.raw, From::lane(Lane, kLanes<T>)...);
#else
    using Words = typename Vec<T>::Words;
    return __builtin_shuffle(x.raw, y.raw, Words{Word<T>(From::lane(Lane, kLanes<T>))...});
#endif
}
template <class From, class T>
ARRAYATTN_INLINE Vec<T> shuffle(Vec<T> x, Vec<T> y) {
    return shuffle<From>(x, y, std::make_integer_sequence<int, kLanes<T>>());
}

// With lanes in groups of Size: the even groups of x and y in turn, or their odd groups.
template <int Size>
struct EvenGroups {
    static constexpr int lane(int l, int lanes) { return l & Size ? lanes + l - Size : l; }
};
template <int Size>
struct OddGroups {
    static constexpr int lane(int l, int lanes) { return l & Size ? lanes + l : l + Size; }
};
struct Neighbours {
    static constexpr int lane(int l, int) { return l ^ 1; }
};

template <int Size = 1, class T>
ARRAYATTN_INLINE void transpose_square(Vec<T>* rows) {
    if constexpr (Size < kLanes<T>) {
        ARRAYATTN_UNROLL
        for (int i = 0; i < kLanes<T>; ++i) {
            if (i & Size) continue;
            const Vec<T> x = rows[i], y = rows[i + Size];
            rows[i] = shuffle<EvenGroups<Size>>(x, y);
            rows[i + Size] = shuffle<OddGroups<Size>>(x, y);
        }
        transpose_square<2 * Size>(rows);
    }
}

// Lane l of the result combines all the lanes of rows[l].
template <class Op, int Count, class T>
ARRAYATTN_INLINE Vec<T> reduce_each(const Vec<T>* rows) {
    if constexpr (Count == 1) {
        return rows[0];
    } else {
        constexpr int kHalf = Count / 2;
        const Vec<T> x = reduce_each<Op, kHalf>(rows), y = reduce_each<Op, kHalf>(rows + kHalf);
        return Op()(shuffle<EvenGroups<kHalf>>(x, y), shuffle<OddGroups<kHalf>>(x, y));
    }
}

template <class Op, int Size = 1, class T>
ARRAYATTN_INLINE T reduce(Vec<T> x) {
    if constexpr (Size == kLanes<T>) {
        return x.raw[0];
    } else {
        return reduce<Op, 2 * Size>(
            Op()(shuffle<EvenGroups<Size>>(x, x), shuffle<OddGroups<Size>>(x, x)));
    }
}

template <class T, int... Lane>
ARRAYATTN_INLINE Vec<T> lane_numbers(std::integer_sequence<int, Lane...>) {
    return typename Vec<T>::Raw{T(Lane)...};
}
template <class T>
ARRAYATTN_INLINE Vec<T> lane_numbers() {
    return lane_numbers<T>(std::make_integer_sequence<int, kLanes<T>>());
}

}  // namespace
}  // namespace arrayattn
