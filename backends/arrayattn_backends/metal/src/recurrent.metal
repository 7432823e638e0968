// Metal's dialect for the recurrent engine's sources, which are in gpu/src.

#define GLOBAL device
#define SHARED threadgroup
#define LOCAL thread
#define ROLLED _Pragma("clang loop unroll(disable)")
#define UNROLL_4 _Pragma("clang loop unroll_count(4)")
#define GLOBAL_BARRIER \
    metal::threadgroup_barrier(metal::mem_flags::mem_device | metal::mem_flags::mem_threadgroup)

using Long = long;

// A lane's two entries of a right factor lie across the summed index.
enum { kHoldsAlong = 0, kFetchesAhead = 0 };

INLINE int block_of(const thread Call& call) { return call.group; }
INLINE int warp_of(const thread Call& call) { return call.simd; }
INLINE int lane_of(const thread Call& call) { return call.lane; }
INLINE threadgroup float* shared_of(const thread Call& call) { return call.room; }
INLINE float exchanged(float x, int mask) { return metal::simd_shuffle_xor(x, ushort(mask)); }

template <int kCount>
struct Floats {
    float x[kCount];
};

template <int kCount, class From>
INLINE Floats<kCount> floats_at(From from) {
    Floats<kCount> found;
    UNROLL for (int i = 0; i < kCount; ++i) found.x[i] = from[i];
    return found;
}

template <int kCount>
INLINE void put_floats(device float* to, Floats<kCount> x) {
    UNROLL for (int i = 0; i < kCount; ++i) to[i] = x.x[i];
}

// Two 8 x 8 matrices, one above the other. A lane has two neighbouring columns of a row of each.
struct Tile {
    Floats<2> rows[2];
};

INLINE int tile_row(const thread Call& call) { return call.lane / 2 % 4 + 4 * (call.lane / 16); }

INLINE int tile_column(const thread Call& call) {
    return 2 * (call.lane % 2) + 4 * (call.lane / 8 % 2);
}

// sums += left.right, always in float32.
template <int kIsExact>
INLINE void add_product(thread Tile& sums, Tile left, Floats<2> right) {
    UNROLL for (int h = 0; h < 2; ++h) {
        metal::simdgroup_matrix<float, 8, 8> a, b, before, after;
        UNROLL for (int n = 0; n < 2; ++n) {
            a.thread_elements()[n] = left.rows[h].x[n];
            b.thread_elements()[n] = right.x[n];
            before.thread_elements()[n] = sums.rows[h].x[n];
        }
        metal::simdgroup_multiply_accumulate(after, a, b, before);
        UNROLL for (int n = 0; n < 2; ++n) sums.rows[h].x[n] = after.thread_elements()[n];
    }
}
