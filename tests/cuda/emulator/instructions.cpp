// The PTX instructions. Layouts are those of the PTX manual's "Matrix Fragments for mma.m16n8k8",
// "Matrix Fragments for mma.m16n8k16 with floating point type" and "ldmatrix".
#include "device.h"

long emulated_products;  // for tests that count work

namespace {

int group_id() { return threadIdx.x % 32 / 4; }
int id_in_group() { return threadIdx.x % 4; }
float widen_bf16(unsigned short bits) { return __uint_as_float(unsigned(bits) << 16); }
float flushed(float x) { return fabsf(x) < 0x1p-126f ? 0.0f * x : x; }

// The approximate instructions are not correctly rounded. Spoiling the last bit keeps tests from
// leaning on exact results, except at powers of two.
float approximate(float x) {
    const unsigned bits = __float_as_uint(flushed(x));
    return __uint_as_float(bits & 0x7ffffe ? bits ^ (bits >> 1 & 1) : bits);
}

// An offer holds a lane's elements a0, a1, ... and then, from index 8, b0, b1, ...
// These give element (row, k) of A and (k, column) of B.
struct K16 {
    static constexpr int DEPTH = 16;
    static float a(const Offer* lanes, int row, int k) {
        return lanes[row % 8 * 4 + k % 8 / 2].numbers[k % 2 + row / 8 * 2 + k / 8 * 4];
    }
    static float b(const Offer* lanes, int k, int column) {
        return lanes[column * 4 + k % 8 / 2].numbers[8 + k % 2 + k / 8 * 2];
    }
};

struct K8 {
    static constexpr int DEPTH = 8;
    static float a(const Offer* lanes, int row, int k) {
        return lanes[row % 8 * 4 + k % 4].numbers[row / 8 + k / 4 * 2];
    }
    static float b(const Offer* lanes, int k, int column) {
        return lanes[column * 4 + k % 4].numbers[8 + k / 4];
    }
};

template <class Layout>
void multiply(const Offer& offer, float& c0, float& c1, float& c2, float& c3) {
    ++emulated_products;
    const Offer* lanes = emulated_meet(Meeting::mma, offer);
    // The first lane back lays out the factors for all: two rows by two columns for each.
    using Four = float __attribute__((vector_size(16)));
    static Four rows[8][Layout::DEPTH], columns[4][Layout::DEPTH];
    static long round;
    if (round != emulated_round) {
        round = emulated_round;
#pragma GCC unroll 16
        for (int k = 0; k < Layout::DEPTH; ++k) {
            for (int i = 0; i < 8; ++i) {
                const float upper = Layout::a(lanes, i, k), lower = Layout::a(lanes, i + 8, k);
                rows[i][k] = Four{upper, upper, lower, lower};
            }
            for (int j = 0; j < 4; ++j) {
                const float even = Layout::b(lanes, k, 2 * j), odd = Layout::b(lanes, k, 2 * j + 1);
                columns[j][k] = Four{even, odd, even, odd};
            }
        }
    }
    Four c = {c0, c1, c2, c3};
#pragma GCC unroll 16
    for (int k = 0; k < Layout::DEPTH; ++k) c += rows[group_id()][k] * columns[id_in_group()][k];
    c0 = c[0], c1 = c[1], c2 = c[2], c3 = c[3];
}

template <float widen(unsigned short)>
Offer halves(const unsigned (&a)[4], unsigned b0, unsigned b1) {
    const unsigned registers[6] = {a[0], a[1], a[2], a[3], b0, b1};
    Offer offer;
    for (int i = 0; i < 12; ++i) offer.numbers[i] = widen(registers[i / 2] >> i % 2 * 16);
    return offer;
}

unsigned narrow_bf16(float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

unsigned narrow_f16(float x) {
    if (x != x) return 0x7fff;
    const unsigned sign = __float_as_uint(x) >> 16 & 0x8000, bits = __float_as_uint(fabsf(x));
    if (fabsf(x) >= 65520.0f) return sign | 0x7c00;
    if (fabsf(x) < 0x1p-14f) return sign | unsigned(rint(fabsf(x) * 0x1p24));
    return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

}  // namespace

namespace ptx {

void load_matrices(unsigned (&m)[4], const void* row, bool transposed) {
    emulated_require_shared(row);
    Offer offer;
    offer.row = static_cast<const unsigned short*>(row);
    const Offer* lanes = emulated_meet(Meeting::load_matrices, offer);
    const int i = group_id(), j = 2 * id_in_group();
    for (int matrix = 0; matrix < 4; ++matrix) {
        const Offer* rows = lanes + 8 * matrix;
        const unsigned low = transposed ? rows[j].row[i] : rows[i].row[j];
        const unsigned high = transposed ? rows[j + 1].row[i] : rows[i].row[j + 1];
        m[matrix] = low | high << 16;
    }
}

void mma_f16(float& c0, float& c1, float& c2, float& c3, const unsigned (&a)[4], unsigned b0,
             unsigned b1) {
    multiply<K16>(halves<widen_f16>(a, b0, b1), c0, c1, c2, c3);
}

void mma_bf16(float& c0, float& c1, float& c2, float& c3, const unsigned (&a)[4], unsigned b0,
              unsigned b1) {
    multiply<K16>(halves<widen_bf16>(a, b0, b1), c0, c1, c2, c3);
}

void mma_tf32(float& c0, float& c1, float& c2, float& c3, const unsigned (&a)[4], unsigned b0,
              unsigned b1) {
    const auto truncated = [](unsigned bits) { return __uint_as_float(bits & 0xffffe000u); };
    Offer offer;
    for (int i = 0; i < 4; ++i) offer.numbers[i] = truncated(a[i]);
    offer.numbers[8] = truncated(b0), offer.numbers[9] = truncated(b1);
    multiply<K8>(offer, c0, c1, c2, c3);
}

unsigned pack_f16(float low, float high) { return narrow_f16(low) | narrow_f16(high) << 16; }
unsigned pack_bf16(float low, float high) { return narrow_bf16(low) | narrow_bf16(high) << 16; }

float widen_f16(unsigned short bits) {
    const unsigned sign = unsigned(bits & 0x8000) << 16, rest = unsigned(bits & 0x7fff) << 13;
    if ((bits & 0x7c00) == 0x7c00) return __uint_as_float(sign | rest | 0x7f800000u);
    if ((bits & 0x7c00) == 0)
        return __uint_as_float(sign | __float_as_uint((bits & 0x3ff) * 0x1p-24f));
    return __uint_as_float(sign | (rest + (112u << 23)));
}

float round_tf32(float x) {
    return x != x ? x : __uint_as_float((__float_as_uint(x) + 0x1000) & 0xffffe000u);
}

float exp2(float x) { return approximate(__builtin_exp2f(x)); }
float reciprocal(float x) { return approximate(1.0f / flushed(x)); }
float max_or_nan(float a, float b) { return a != a || b != b ? a + b : fmaxf(a, b); }

// Near one, the hardware's logarithm has an absolute error, not a relative one.
float log2(float x) {
    const double exact = __builtin_log2(flushed(x));
    return rint(exact * 0x1p22) * 0x1p-22;
}

}  // namespace ptx
