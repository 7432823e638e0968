// What is found before the sweeps: the terms of tokens and lags, and the far field.
#include "far_field.cuh"

// Finding the far field is one block's work for a whole head. Other rules may need more registers.
constexpr int PLAN_THREADS = FAR_FIELD ? 1024 : 256;

// A warp takes a tile. A token past the end copies the last, so that all that it reads exists.
template <bool Keys>
DEVICE void hoist_tokens(const Pairwise& a, unsigned job) {
    using T = Terms<Keys>;
    const Side& side = side_of<Keys>(a);
    const int pair = job / side.tiles, batch = pair / a.heads, head = pair % a.heads;
    const int i = lane(), wanted_row = job % side.tiles * TILE + i;
    const int row = min(wanted_row, side.length - 1);
    bool live = is_live<Keys>(a, batch, wanted_row);
    Measures measures = side.measures ? measures_of(a, side, batch, head, row) : Measures{};
    const bool has_d_lse = BACKWARD && !Keys && a.d_lse.data;
    const float d_lse = has_d_lse ? Rows(a.d_lse, batch, head).at<float>(row) : 0.0f;
    const bool spoiled = Keys ? a.hides_pairs && measures.norm2 != measures.norm2
                              : BACKWARD && !is_finite(measures.product - d_lse);
    if (spoiled) measures.norm2 = SOFTMAX ? 0.0f : 1.0f;
    T& terms = static_cast<T*>(side.terms)[job];

    const HeadWords<Rule> of_head = head_words<Rule>(a, head);
    if constexpr (Keys) {
        Hoisting<Rule, KeyWords> at = {{a, batch, head, of_head}, row, measures.norm2, 0, {}};
        Rule::key(at);
        UNROLLED for (int w = 0; w < T::OF_RULE; ++w) terms.at(w, i) = at.filled.words[w];
    } else {
        Hoisting<Rule, QueryWords<Rule>> at = {
            {a, batch, head, of_head}, row, measures.norm2, 0, {}};
        Rule::query(at);
        UNROLLED for (int w = 0; w < T::OF_RULE; ++w) terms.at(w, i) = at.filled.words[w];
    }
    if constexpr (READS_TIMES) {
        const double time = live ? time_of<Keys>(a, batch, row) : 0.0;
        const float high = static_cast<float>(time);
        terms.at(T::TIME_HIGH, i) = high;
        terms.at(T::TIME_LOW, i) = static_cast<float>(time - high);
    }
    if constexpr (DROPOUT) {
        terms.at(T::HASH, i) = __uint_as_float(dropout::of_token<Keys>(a, batch, head, row));
    }
    if constexpr (BACKWARD && !Keys) {
        const float total = Rows(a.total, batch, head).at<float>(row);
        terms.at(T::PEAK, i) = SOFTMAX ? Rows(a.peak, batch, head).at<float>(row) : 1.0f;
        terms.at(T::LOG_SCALE, i) = total == 0.0f ? -infinity() : -log2f(total);
        terms.at(T::MEAN, i) = total == 0.0f || spoiled ? 0.0f : measures.product - d_lse;
        if (spoiled) {
            // Under the lowest peak, a pair that counts has an infinite probability: NaN gradients.
            live &= total != 0.0f && (measures.product != infinity() || d_lse != 0.0f);
            terms.at(T::PEAK, i) = !SOFTMAX ? not_a_number() : live ? LOWEST : infinity();
            terms.at(T::LOG_SCALE, i) = 0.0f;
        }
    }
    const unsigned live_bits = __ballot_sync(WHOLE_WARP, live);
    const unsigned spoiled_bits = __ballot_sync(WHOLE_WARP, spoiled);
    if (i < 4) terms.at(T::COUNT, i) = __uint_as_float(i == 1 ? spoiled_bits : live_bits);
}

// A warp takes 32 entries of a table.
DEVICE void hoist_lags(const Pairwise& a, unsigned job) {
    const int jobs = a.table_length / 32, table = job / jobs, entry = job % jobs * 32 + lane();
    const int batch = table / a.heads, head = table % a.heads;
    const HeadWords<Rule> of_head = head_words<Rule>(a, head);
    const long long offset = position_of<false>(a, batch, entry - a.table_origin);
    Hoisting<Rule, LagWords> at = {{a, batch, head, of_head}, 0, 0.0f, offset, {}};
    Rule::lag(at);
    float4* to = lag_table(a, batch, head) + entry;
    UNROLLED for (int plane = 0; plane < LAG_PLANES; ++plane, to += a.table_length) {
        const float* w = at.filled.words + 4 * plane;
        *to = make_float4(w[0], w[1], w[2], w[3]);
    }
}

// A block for each head's far field, then a warp for each tile of queries, of keys and of lags.
KERNEL(PLAN_THREADS, 1) plan_sweeps(ARGUMENT Pairwise a) {
    const unsigned pairs = a.batch * a.heads;
    if constexpr (FAR_FIELD) {
        if (blockIdx.x < pairs) {
            auto& of_warp = shared_as<Extremes[32], SHARED_plan_sweeps>();
            return plan_far_field(a, blockIdx.x / a.heads, blockIdx.x % a.heads, of_warp);
        }
    }
    const unsigned job = (blockIdx.x - FAR_FIELD * pairs) * (blockDim.x / 32) + warp();
    const unsigned queries = a.queries.terms ? pairs * a.queries.tiles : 0;
    const unsigned tokens = queries + (a.keys.terms ? pairs * a.keys.tiles : 0);
    if (job < queries) {
        hoist_tokens<false>(a, job);
    } else if (job < tokens) {
        hoist_tokens<true>(a, job - queries);
    } else if (job - tokens < a.tables * a.heads * (a.table_length / 32u)) {
        hoist_lags(a, job - tokens);
    }
}
