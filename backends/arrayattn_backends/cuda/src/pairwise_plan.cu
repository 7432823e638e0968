// RFA only: which tiles are in the far field, and for regular times, a table of the lag terms.
#include "tokens.cuh"

// Squared norms. The least value is kept negated, so that every field is a maximum.
struct Extremes {
    float query, key, value, minus_least_value;
};

struct PlanShared {
    Extremes of_warp[32];
};

DEVICE float max_or_nan_across(float x) {
    return across<32>(x, [](float a, float b) { return ptx::max_or_nan(a, b); });
}

DEVICE Extremes across_warp(const Extremes& e) {
    return {max_or_nan_across(e.query), max_or_nan_across(e.key), max_or_nan_across(e.value),
            max_or_nan_across(e.minus_least_value)};
}

// Notes the span of each tile's times, and the largest and least norms. A warp takes a tile.
DEVICE void survey(const Side& side, long long first, float& norm2, float& value_norm2,
                   float& minus_least_value) {
    for (int tile = warp(); tile < side.tiles; tile += blockDim.x / 32) {
        const Tokens& tokens = static_cast<const Tokens*>(side.tokens)[first + tile];
        const bool live = tokens.hidden[lane()] == 0.0f;
        const float time = tokens.time_high[lane()], value = tokens.value_norm2[lane()];
        // A time that is not finite turns the norm to NaN, and so switches the far field off.
        norm2 = ptx::max_or_nan(norm2, tokens.norm2[lane()] + 0.0f * time);
        value_norm2 = ptx::max_or_nan(value_norm2, value);
        if (value > 0.0f) minus_least_value = fmaxf(minus_least_value, -value);

        const float slack = fabsf(time) * 0x1p-22f;  // covers the low part
        const float earliest = -max_across<32>(live ? slack - time : LOWEST);
        const float latest = max_across<32>(live ? time + slack : LOWEST);
        if (lane() == 0) {
            static_cast<float2*>(side.spans)[first + tile] = make_float2(earliest, latest);
        }
    }
}

// Tiles are far apart when their spans of time are, which holds for any order of the times.
DEVICE void find_near(const Side& own, long long own_first, const Side& other,
                      long long other_first, float cutoff) {
    const float2* spans = static_cast<const float2*>(other.spans) + other_first;
    for (int tile = thread(); tile < own.tiles; tile += blockDim.x) {
        int first = 0, last = other.tiles - 1;
        if (cutoff >= 0.0f) {
            const float2 span = static_cast<const float2*>(own.spans)[own_first + tile];
            first = other.tiles, last = -1;
            for (int i = 0; i < other.tiles; ++i) {
                if (span.x - spans[i].y > cutoff || spans[i].x - span.y > cutoff) continue;
                first = min(first, i), last = i;
            }
        }
        static_cast<int2*>(own.near)[own_first + tile] = make_int2(first, last);
    }
}

DEVICE void plan_far_field(const Pairwise& a, int batch, int head) {
    PlanShared& shared = shared_as<PlanShared, SHARED_plan_sweeps>();
    const long long queries = first_tile(a, a.queries, batch, head);
    const long long keys = first_tile(a, a.keys, batch, head);

    Extremes e = {0.0f, 0.0f, 0.0f, LOWEST};
    survey(a.queries, queries, e.query, e.value, e.minus_least_value);
    survey(a.keys, keys, e.key, e.value, e.minus_least_value);
    e = across_warp(e);
    if (lane() == 0) shared.of_warp[warp()] = e;
    __syncthreads();
    e = across_warp(shared.of_warp[lane() % (blockDim.x / 32)]);

    const rfa::Head<float> parameters = head_parameters(a, head);
    const float query = sqrtf(e.query), key = sqrtf(e.key);
    const float spread = ptx::max_or_nan(sqrtf(e.value) / sqrtf(-e.minus_least_value), 1.0f);
    const float cutoff = a.student
                             ? rfa::far_cutoff<true>(parameters, query, key, spread, a.rounding)
                             : rfa::far_cutoff<false>(parameters, query, key, spread, a.rounding);
    find_near(a.queries, queries, a.keys, keys, cutoff);
    if (a.keys.near) find_near(a.keys, keys, a.queries, queries, cutoff);
}

DEVICE void fill_lag_table(const Pairwise& a, int head) {
    const rfa::Head<float> parameters = head_parameters(a, head);
    const long long first = static_cast<long long>(head) * a.table_length;
    for (int entry = thread(); entry < a.table_length; entry += blockDim.x) {
        const float lag = fabsf(static_cast<float>(entry - a.table_origin + a.queries.position));
        rfa::LagSlopes<float> slopes;
        static_cast<rfa::Lag<float>*>(a.lags)[first + entry] =
            rfa::lag_terms<false>(parameters, lag, slopes);
        if (a.slopes) static_cast<rfa::LagSlopes<float>*>(a.slopes)[first + entry] = slopes;
    }
}

// One block for each head of each batch item, then one for each head's table if there are tables.
KERNEL(1024, 1) plan_sweeps(ARGUMENT Pairwise a) {
    const int batch = blockIdx.x / a.heads, head = blockIdx.x % a.heads;
    if (batch < a.batch) {
        plan_far_field(a, batch, head);
    } else {
        fill_lag_table(a, head);
    }
}
