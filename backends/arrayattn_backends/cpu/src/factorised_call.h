// A call of the factorised engine, after `Factorised` in problems.py. It must define no function.
#pragma once

#include "calls.h"

namespace arrayattn {

struct Summary {
    Array peak, total, values;
};

struct FactorisedCall {
    Shape shape;
    int threads;
    Index order;
    Index most_runs;  // that a head may be cut into; `d_theta` has room for each, zeroed
    Array q, k, v, key_mask;
    Array stops;                 // int32, for a packed row: where each key's document ends
    Array s, theta, recurrence;  // present for AGF; the recurrence is float64, (order, 3)
    Summary summary;
    Array out;
    Array cotangent, d_q, d_k, d_v, d_s, d_theta;  // present in a backward call
};

}  // namespace arrayattn
