// What every kernel shares. programs.py puts `Data`, `kWidth` and `Call` before it.

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")
#define BARRIER metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup)

enum { kThreads = 128 };

INLINE int place_in_group(const thread Call& call) { return 32 * call.simd + call.lane; }

INLINE int place_in_grid(const thread Call& call) {
    return kThreads * call.group + place_in_group(call);
}

// For x up to zero.
INLINE float fast_exp(float x) { return metal::fast::exp2(x * M_LOG2E_F); }

INLINE float nonzero(float x) { return x == 0.0f ? 1.0f : x; }

INLINE bool is_finite(float x) { return metal::fabs(x) < INFINITY; }

INLINE float finite_part(float x) { return is_finite(x) ? x : 0.0f; }

// Where a head starts in a strided array.
INLINE long head_offset(const constant long* strides, int batch, int head) {
    return batch * strides[0] + head * strides[1];
}
