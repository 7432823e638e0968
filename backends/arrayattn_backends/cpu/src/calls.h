// What the Python binding hands to a kernel. The records follow those of problems.py.
//
// Code built for different instruction sets includes this file, so it must define no function:
// the linker would keep one copy, perhaps with instructions that the processor lacks.
#pragma once

#include <cstdint>

namespace arrayattn {

using Index = std::int64_t;

// Strides count elements. An absent array has no data. Results are C-contiguous.
struct Array {
    void* data;
    Index stride[4];
};

struct Shape {
    Index batch, heads, key_heads, value_heads, queries, keys, width, value_width;
};

enum class Rule { kDotProduct, kStudent, kGaussian };

struct PairwiseCall {
    Shape shape;
    int threads;
    Rule rule;
    double scale;
    Index left, right;  // unbounded sides hold a distance that no pair exceeds
    bool rotate_values, far_field;
    Array q, k, v, key_mask, alibi, noise;
    Array omega, key_times, query_times;  // float64
    Array out, peak, total;
    Array cotangent, d_q, d_k, d_v, d_alibi, d_noise, d_omega;  // present in a backward call
};

struct Summary {
    Array peak, total, values;
};

struct FactorisedCall {
    Shape shape;
    int threads;
    bool causal;
    Index order;
    Index most_segments;  // that a head may be cut into; `d_theta` has room for each, zeroed
    Array q, k, v, key_mask;
    Array s, theta, recurrence;  // present for AGF; the recurrence is float64, (order, 3)
    Summary past, summary;
    Array out;
    Array cotangent, d_q, d_k, d_v, d_s, d_theta;  // present in a backward call
};

struct PursuitCall {
    Shape shape;
    int threads;
    Array k, low, pending, threshold;
    Array cleaned, next;
    Array d_cleaned, d_next, d_k, d_low, d_pending, d_threshold;  // present in a backward call
};

struct RpcCall {
    // Over the keys as they come, with masked ones zero. It has no q or statistics.
    PairwiseCall attention;
    Index iterations;
    double weight;  // the threshold is this times the mean of |k|,
    bool inverse;   // or over it
};

// One instruction set's kernels for one dtype. Each runs backward if given a gradient.
struct Kernels {
    void (*pairwise)(const PairwiseCall&);
    void (*factorised)(const FactorisedCall&);
    void (*pursuit)(const PursuitCall&);
    void (*rpc)(const RpcCall&);
};

struct InstructionSet {
    const char* name;  // null if the set was not built
    Kernels float32, float64;
};

extern const InstructionSet kAvx512, kAvx2, kBaseline;

}  // namespace arrayattn
