// What standard_library.h leaves to be built once, with optimisation.
#include <string.h>

#include "scheduler.h"

extern "C" {

// A test sets this, to see that a kernel fails under another layout.
bool emulated_layout_is_wrong;
long emulated_simd_products;  // for tests that count work

// Lane l holds two neighbouring columns of one row of an 8 by 8 matrix.
static int row_of(int lane) {
    return emulated_layout_is_wrong ? lane / 4 : lane / 2 % 4 + 4 * (lane / 16);
}

static int column_of(int lane) {
    return emulated_layout_is_wrong ? 2 * (lane % 4) : 2 * (lane % 2) + 4 * (lane / 8 % 2);
}

// The lane that holds an entry, which is its number column % 2.
static int lane_of(int row, int column) {
    if (emulated_layout_is_wrong) return 4 * row + column / 2;
    return 16 * (row / 4) + 8 * (column / 4) + 2 * (row % 4) + column / 2 % 2;
}

void emulated_multiply_accumulate(float* result, const float* a, const float* b, const float* c) {
    ++emulated_simd_products;
    Offer offer;
    memcpy(offer.numbers, a, 8), memcpy(offer.numbers + 2, b, 8);
    const Offer* offers = emulated_meet(Meeting::mma, offer);
    const int row = row_of(threadIdx.x % 32), column = column_of(threadIdx.x % 32);
    float first = c[0], second = c[1];
#pragma GCC unroll 8
    for (int k = 0; k < 8; ++k) {
        const float left = offers[lane_of(row, k)].numbers[k % 2];
        const float* right = offers[lane_of(k, column)].numbers + 2;
        first += left * right[0], second += left * right[1];
    }
    result[0] = first, result[1] = second;
}

// The fast functions may be a few units off in the last place.
float emulated_roughly(float exact) {
    unsigned bits;
    memcpy(&bits, &exact, 4);
    if (exact == exact) bits = (bits + 1) & ~3u;
    memcpy(&exact, &bits, 4);
    return exact;
}

// clang calls this to narrow to bfloat, and older GNU libraries lack it. x86 and Arm return the
// result in the low bits of a float's register.
float __truncsfbf2(float x) {
    unsigned bits;
    memcpy(&bits, &x, 4);
    bits = x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
    memcpy(&x, &bits, 4);
    return x;
}
}
