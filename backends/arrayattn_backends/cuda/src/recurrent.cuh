// CUDA's dialect for the recurrent engine's sources, which are in gpu/src.
#include "operations.cuh"

#define INLINE DEVICE
#define GLOBAL
#define SHARED
#define LOCAL
#define UNROLL UNROLLED
#define UNROLL_4 _Pragma("unroll 4")
#define BARRIER __syncthreads()
#define GLOBAL_BARRIER __syncthreads()

struct Call;

namespace recurrent {

using Long = long long;
using uint = unsigned;

// A lane's two entries of a right factor lie along the summed index.
enum { kHoldsAlong = 1, kFetchesAhead = 1 };

struct Narrow {
    unsigned short bits;

    DEVICE explicit Narrow(float x) : bits(static_cast<unsigned short>(pack(x, 0.0f))) {}
    DEVICE explicit operator float() const {
        return DTYPE == float16 ? ptx::widen_f16(bits) : __uint_as_float(unsigned{bits} << 16);
    }
};

DEVICE int block_of(const Call&) { return blockIdx.x; }
DEVICE int warp_of(const Call&) { return warp(); }
DEVICE int lane_of(const Call&) { return lane(); }
DEVICE float* shared_of(const Call&) { return static_cast<float*>(ptx::shared_memory()); }
DEVICE float exchanged(float x, int mask) { return __shfl_xor_sync(WHOLE_WARP, x, mask); }

template <int Count>
struct alignas(4 * Count) Floats {
    float x[Count];
};

template <int Count>
DEVICE Floats<Count> floats_at(const float* from) {
    return *reinterpret_cast<const Floats<Count>*>(from);
}

template <int Count>
DEVICE void put_floats(float* to, Floats<Count> x) {
    *reinterpret_cast<Floats<Count>*>(to) = x;
}

// Of a 16 x 8 matrix, a lane has two neighbouring columns of a row and of the eighth row below.
struct Tile {
    Floats<2> rows[2];
};

DEVICE int tile_row(const Call&) { return sum_row(0); }
DEVICE int tile_column(const Call&) { return sum_column(0); }

// sums += left.right in TF32, or if `Exact` by three such products. The order of a sum is free, so
// columns 2t and 2t + 1 stand where the instruction has t and t + 4.
template <int Exact>
DEVICE void add_product(Tile& sums, Tile left, Floats<2> right) {
    unsigned high[6], low[6];
    UNROLLED for (int i = 0; i < 6; ++i) {
        const float x = i < 4 ? left.rows[i % 2].x[i / 2 % 2] : right.x[i % 2];
        // The cores cut a factor short. One product adds about half a unit first, and keeps NaN.
        high[i] = Exact ? (__float_as_uint(x) + 0x1000u) & 0xffffe000u
                        : __float_as_uint(x * (1.0f + 0.72f * 0x1p-11f));
        low[i] = __float_as_uint(__fsub_rn(x, __uint_as_float(high[i])));
    }
    // The tensor cores truncate their sums, so exact ones start from zero, or they would drift.
    Tile part = Exact ? Tile{} : sums;
    const auto add = [&](const unsigned (&a)[6], const unsigned (&b)[6]) {
        const unsigned own[4] = {a[0], a[1], a[2], a[3]};
        float *upper = part.rows[0].x, *lower = part.rows[1].x;
        ptx::mma_tf32(upper[0], upper[1], lower[0], lower[1], own, b[4], b[5]);
    };
    if (Exact) add(low, high), add(high, low);
    add(high, high);
    UNROLLED for (int i = 0; i < 4; ++i) {
        float& sum = sums.rows[i / 2].x[i % 2];
        sum = Exact ? sum + part.rows[i / 2].x[i % 2] : part.rows[i / 2].x[i % 2];
    }
}

}  // namespace recurrent
