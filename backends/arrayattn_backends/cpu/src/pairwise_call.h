// Calls of the pairwise engine and of RPC's steps, after problems.py. It must define no function.
#pragma once

#include "program.h"

namespace arrayattn {

// Whatever its kind, an operand's strides are for the batch item, the head, the token or lag, and a
// pair's key.
struct OperandArrays {
    Array values, gradient;
    Index radius;  // of a table of lags
};

// Positions, or keys by their numbers.
struct Span {
    Index begin, end;
};

// After skipping/live.py. Each row of `height` queries has runs of keys, and needs no others.
struct LiveTiles {
    const Index* starts;  // of each batch item's, head's and row's runs; null if there is no list
    const Span* runs;
    Index height, rows;
};

struct PairwiseCall {
    Shape shape;
    int threads;
    const Program* program;
    const OperandArrays* operands;
    const Program* far_program;  // if there may be a far field
    bool student;                // its kind of weight

    double scale;
    Index left, right;  // unbounded sides hold a distance that no pair exceeds
    Index query_start;
    Array query_starts;  // for each batch item instead
    Array first, stop;   // of each key's document
    LiveTiles live;
    double dropout_rate;
    std::uint32_t dropout_threshold, seed[2];
    bool rotate_values, bfloat16_products;
    // The weights are not rounded on their way to the output. A backward pass takes each row's mean
    // from it, and the gradients of a row's logits would otherwise not add up to zero.
    bool wide_out;
    Data q, k, v;
    Array key_mask, mask, sinks;
    Array omega, key_times, query_times;  // float64
    Array out, peak, total;

    // A backward call has the cotangent, and the gradients that are wanted. All but those of q, k
    // and v start from zero.
    Data cotangent;
    Array d_lse, d_q, d_k, d_v, d_omega, d_query_times, d_key_times;
    bool shares_pair_gradient;  // among heads or batch items
};

struct PursuitCall {
    Shape shape;
    int threads;
    Array k, low, pending, threshold;
    Array cleaned, next;
    Array d_cleaned, d_next, d_k, d_low, d_pending, d_threshold;  // present in a backward call
};

// What a backward needs of one of RPC's iterations, as `_Kept` in Python.
struct Iteration {
    Array cleaned, low, peak, total, pending;
};

struct RpcCall {
    // Over the keys as they come, with masked ones zero. It has no q or statistics, and an `out`
    // only if nothing is kept.
    PairwiseCall attention;
    const Iteration* kept;  // null if no backward will follow
    Index iterations;
    double weight;  // the threshold is this times the mean of |k|,
    bool inverse;   // or over it
};

}  // namespace arrayattn
