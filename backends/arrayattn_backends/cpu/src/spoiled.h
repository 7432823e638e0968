// Tokens that hold NaN or infinity are *spoiled*. A weight of zero would not hide one from a
// product, so its rows become zeros, and the pairs that do count it are marked instead.
#pragma once

#include "functions.h"
#include "matrices.h"

namespace arrayattn {
namespace {

// For a matrix with no gaps between its rows.
template <class T>
ARRAYATTN_LOOP bool is_finite(Matrix<T> x, Index rows) {
    const Vec<T> zero(0);
    Vec<T> sums[4] = {zero, zero, zero, zero};
    const T *at = x.data, *const end = x[rows];
    for (; end - at >= 4 * kLanes<T>; at += 4 * kLanes<T>) {
        ARRAYATTN_UNROLL
        for (int i = 0; i < 4; ++i) sums[i] = multiply_add(load(at + i * kLanes<T>), zero, sums[i]);
    }
    for (; at < end; at += kLanes<T>) sums[0] = multiply_add(load(at), zero, sums[0]);
    return !any_lane((sums[0] + sums[1] + sums[2] + sums[3]).raw != 0);
}

// Without a softmax, zeros would make a weight like q.k look hidden.
template <class T>
void stand_in(Matrix<T> token, Index width, bool softmax) {
    token.clear(1);
    for (Index c = 0; !softmax && c < width; ++c) token.data[c] = 1;
}

template <class T>
bool is_zero(const T* row, Index width) {
    for (Index c = 0; c < width; c += kLanes<T>) {
        if (any_lane(load(row + c).raw != 0)) return false;
    }
    return true;
}

}  // namespace
}  // namespace arrayattn
