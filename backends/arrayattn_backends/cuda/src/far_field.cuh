// RFA's far field: the distant keys that a sweep may count, and not read. See FarField in
// problems.py. This is the only code here that knows a rule.
#include "terms.cuh"

// The times of a tile's live tokens. Padded queries stand at time zero, among queries of any time,
// so those at zero are noted apart.
struct alignas(16) Span {
    float earliest, latest;
    int has_origin;
};

// The other side's tiles that are not far: from a tile's span, and for queries, from time zero.
struct alignas(16) Near {
    Range to_span, to_origin;
};

// Squared norms. The least value is kept negated, so that every field is a maximum.
struct Extremes {
    float query, key, value, minus_least_value;
};

// A lag beyond which the far logit may stand for a key, or -1 if there is none.
//
// Beyond it a logit is within `rounding` of the far logit, and E v is within `rounding` of the
// smallest value that is not zero. Any NaN or infinity gives -1, so that it spreads as it would
// without a far field.
DEVICE float far_cutoff(const Pairwise& a, int head, const Extremes& e) {
    const auto parameter = [&](int place) { return Rows(a.operands[place], 0, head).at<float>(); };
    const float mu = parameter(0), sigma2 = parameter(1), eta2 = parameter(2);
    const float gamma2 = parameter(3), nu = parameter(4), tau = fabsf(parameter(5));
    if (!(mu > 0.0f && nu > 0.0f)) return -1.0f;
    const float spread = ptx::max_or_nan(sqrtf(e.value) / sqrtf(-e.minus_least_value), 1.0f);
    const float power = a.student ? nu / (a.queries.features.width / 2) + 1.0f : 1.0f;
    // Sigma = far + E^2 (near - far), so it lies between the two.
    const float far = sigma2 / (mu + mu) + gamma2, near = eta2 + gamma2;
    const float least = far < near ? far : near;
    const float swing = fabsf(far - near) / least, per_scale = 1.0f / nu / least;
    // |logit - far logit| <= linear E + square E^2. A relative change in Sigma moves the Student
    // misfit by at most as much, and the Gaussian one by z times as much.
    const float leverage = a.student ? 1.0f : e.query * per_scale;
    const float linear = tau * power * 2.0f * sqrtf(e.query) * sqrtf(e.key) * per_scale;
    const float square = tau * (swing + power * (e.key * per_scale + leverage * swing));
    if (!(least > 0.0f && (linear + square + spread) * 0.0f == 0.0f)) return -1.0f;

    const float for_linear = log_of(fmaxf(linear + linear, spread));
    const float for_square = 0.5f * (log_of(square + square + a.rounding) + log_of(a.rounding));
    return (fmaxf(for_linear, for_square) - log_of(a.rounding)) / mu;
}

DEVICE Extremes across_warp(const Extremes& e) {
    const auto largest = [](float x) {
        return across<32>(x, [](float a, float b) { return ptx::max_or_nan(a, b); });
    };
    return {largest(e.query), largest(e.key), largest(e.value), largest(e.minus_least_value)};
}

// Notes the span of each tile's times, and the largest and least norms. A warp takes a tile.
template <bool Keys>
DEVICE void survey(const Pairwise& a, int batch, int head, Extremes& e) {
    const Side& side = side_of<Keys>(a);
    ROLLED for (int tile = warp(); tile < side.tiles; tile += blockDim.x / 32) {
        const int row = tile * TILE + lane();
        const bool live = is_live<Keys>(a, batch, row);
        const float time = live ? time_of<Keys>(a, batch, row) : 0.0;
        const Measures measures = measures_of(a, side, batch, head, row);
        // A time that is not finite turns the norm to NaN, and so switches the far field off.
        float& norm2 = Keys ? e.key : e.query;
        norm2 = ptx::max_or_nan(norm2, measures.norm2 + 0.0f * time);
        if (Keys) e.value = ptx::max_or_nan(e.value, measures.product);
        if (Keys && measures.product > 0.0f) {
            e.minus_least_value = fmaxf(e.minus_least_value, -measures.product);
        }

        const bool at_origin = !Keys && live && time == 0.0f, counts = live && !at_origin;
        const float slack = fabsf(time) * 0x1p-22f;  // covers the time's rounding
        const Span span = {-max_across<32>(counts ? slack - time : -infinity()),
                           max_across<32>(counts ? time + slack : -infinity()),
                           __any_sync(WHOLE_WARP, at_origin)};
        if (lane() == 0)
            static_cast<Span*>(side.spans)[first_tile(a, side, batch, head) + tile] = span;
    }
}

// Tiles are far apart when their spans of time are, which holds for any order of the times.
template <bool Keys>
DEVICE void find_near(const Pairwise& a, int batch, int head, float cutoff) {
    const Side &own = side_of<Keys>(a), &other = side_of<!Keys>(a);
    const long long first = first_tile(a, own, batch, head);
    const Span* spans = static_cast<const Span*>(other.spans) + first_tile(a, other, batch, head);
    const Span origin = {0.0f, 0.0f, 0};
    const auto close = [&](const Span& x, const Span& y) {
        return !(x.earliest - y.latest > cutoff || y.earliest - x.latest > cutoff);
    };
    ROLLED for (int tile = thread(); tile < own.tiles; tile += blockDim.x) {
        const Range seen = seen_by<Keys>(a, batch, Range{tile, tile}.rows()).tiles();
        Near near = {seen, {0, -1}};
        if (cutoff >= 0.0f) {
            const Span span = static_cast<const Span*>(own.spans)[first + tile];
            near.to_span = {0, -1};
            ROLLED for (int i = seen.first; i <= seen.last; ++i) {
                if (close(span, spans[i]) || (spans[i].has_origin && close(span, origin))) {
                    near.to_span = near.to_span.joined({i, i});
                }
                if (span.has_origin && close(origin, spans[i])) {
                    near.to_origin = near.to_origin.joined({i, i});
                }
            }
        }
        static_cast<Near*>(own.near)[first + tile] = near;
    }
}

DEVICE void plan_far_field(const Pairwise& a, int batch, int head, Extremes (&of_warp)[32]) {
    Extremes e = {0.0f, 0.0f, 0.0f, LOWEST};
    survey<false>(a, batch, head, e);
    survey<true>(a, batch, head, e);
    e = across_warp(e);
    if (lane() == 0) of_warp[warp()] = e;
    __syncthreads();
    const float cutoff = far_cutoff(a, head, across_warp(of_warp[lane() % (blockDim.x / 32)]));
    find_near<false>(a, batch, head, cutoff);
    if (BACKWARD) find_near<true>(a, batch, head, cutoff);
}

// How many keys of a range the key mask allows.
DEVICE int allowed_keys(const Pairwise& a, int batch, Range keys) {
    if (!keys.size() || !a.key_mask.data) return keys.size();
    const Rows counts(a.key_counts, batch, 0);
    const long long before = keys.first ? counts.at<long long>(keys.first - 1) : 0;
    return static_cast<int>(counts.at<long long>(keys.last) - before);
}

// The context of one query and all its far keys, which have one logit and add no value.
struct FarPair : Context<Far, FarPair> {
    QueryWords<Far> of_query;
    float held[Far::kKept + 1], all_probabilities, row_mean;
    float gradients[PLACES];

    DEVICE FarPair(const Pairwise& a, int batch, int head, const HeadWords<Far>& of_head, int row)
        : Context{a, batch, head, of_head}, gradients{} {
        const float norm2 = measures_of(a, a.queries, batch, head, row).norm2;
        Hoisting<Far, QueryWords<Far>> at = {{a, batch, head, of_head}, row, norm2, 0, {}};
        Far::query(at);
        of_query = at.filled;
    }

    DEVICE float query_float(int slot) const { return of_query.words[slot]; }
    DEVICE void keep(int n, float x) { held[n] = x; }
    DEVICE float kept(int n) const { return held[n]; }
    DEVICE float probability() const { return all_probabilities; }
    DEVICE float d_weight() const { return 0.0f; }
    DEVICE float mean() const { return row_mean; }
    DEVICE bool wants(int) const { return true; }
    DEVICE void set_weight(float) {}
    DEVICE void set_d_dot(float) {}
    DEVICE void add_head(int n, float x) { gradients[place_in_far(n)] = x; }
    DEVICE void add_query(int n, float x) { gradients[place_in_far(n)] = x; }
};
