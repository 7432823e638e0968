// The context in which a rule sees one of a thread's pairs: see formulas/source.py.
#include "sweep.cuh"

// What a pair holds in registers from the rule's logit to its later functions.
struct Kept {
    float at[Rule::kKept + 1];
    float4 lags[LAG_PLANES + 1];
};

template <class S>
struct Pair : Context<Rule, Pair<S>> {
    using QueryTerms = Terms<false>;
    const S& sweep;
    const typename S::Streamed& streamed;
    int tile, r, c;
    float product;  // of the rows, before the scale
    Kept& held;
    float own_probability = 0.0f;

    DEVICE Pair(const S& sweep, const HeadWords<Rule>& of_head,
                const typename S::Streamed& streamed, int tile, int r, int c, float product,
                Kept& held)
        : Context<Rule, Pair>{sweep.a, sweep.batch, sweep.head, of_head},
          sweep(sweep),
          streamed(streamed),
          tile(tile),
          r(r),
          c(c),
          product(product),
          held(held) {}

    // The query's or the key's index, which may be past the end.
    template <bool Keys>
    DEVICE int index() const {
        return Keys == S::OWNS_KEYS ? sweep.row_of(r) : tile * TILE + sum_column(c);
    }
    DEVICE int row() const { return min(index<false>(), this->a.queries.length - 1); }
    DEVICE int column(int) const { return min(index<true>(), this->a.keys.length - 1); }

    template <bool Keys>
    DEVICE float word(int w) const {
        if constexpr (Keys == S::OWNS_KEYS) {
            return sweep.own_terms().at(w, sweep.own_token(r));
        } else {
            return streamed.terms.at(w, sum_column(c));
        }
    }

    template <bool Keys>
    DEVICE long long token_int(int slot) const {
        return int_from([&](int w) { return word<Keys>(w); }, Terms<Keys>::FLOATS, slot);
    }

    DEVICE float query_float(int slot) const { return word<false>(slot); }
    DEVICE float key_float(int slot) const { return word<true>(slot); }
    DEVICE long long query_int(int slot) const { return token_int<false>(slot); }
    DEVICE long long key_int(int slot) const { return token_int<true>(slot); }

    // Call this before the rule. Pairs on one diagonal share their loads.
    DEVICE void read_lags() {
        const int lanes = warp() * S::WARP_ROWS + sum_row(0) - sum_column(0);
        const int steps = 8 * r - c / 2 * 8 - c % 2;
        const int corner = S::OWNS_KEYS ? WARPS * S::WARP_ROWS - lanes : TILE + lanes;
        const float4* entry = streamed.lags + corner + (S::OWNS_KEYS ? -steps : steps);
        UNROLLED for (int i = 0; i < LAG_PLANES; ++i) held.lags[i] = entry[i * S::Shared::LAGS];
    }

    DEVICE float lag_float(int slot) const {
        const float4& x = held.lags[slot / 4];
        return slot % 4 == 0 ? x.x : slot % 4 == 1 ? x.y : slot % 4 == 2 ? x.z : x.w;
    }
    DEVICE long long lag_int(int slot) const {
        return int_from([&](int w) { return lag_float(w); }, LagWords::FLOATS, slot);
    }

    DEVICE float time_lag() const {
        using K = Terms<true>;
        const float high = word<false>(QueryTerms::TIME_HIGH) - word<true>(K::TIME_HIGH);
        return high + (word<false>(QueryTerms::TIME_LOW) - word<true>(K::TIME_LOW));
    }

    // The rounded product is never fused with what follows, so all sweeps get the same bits.
    DEVICE float dot() const { return SCALED ? __fmul_rn(this->a.scale, product) : product; }
    DEVICE void keep(int n, float x) { held.at[n] = x; }
    DEVICE float kept(int n) const { return held.at[n]; }
    DEVICE float probability() const { return own_probability; }

    // x, or zero if dropout takes this pair. The caller scales what is left.
    DEVICE float dropped(float x) const {
        if constexpr (DROPOUT) {
            const unsigned of_query = __float_as_uint(word<false>(QueryTerms::HASH));
            const unsigned of_key = __float_as_uint(word<true>(Terms<true>::HASH));
            x = select(dropout::keeps(this->a, of_query, of_key), x, 0.0f);
        }
        return x;
    }
};
