// Which pairs a head has, and what its rule reads about query i and key j.

INLINE Head head_with_terms(const thread Call& call, int index, bool backward) {
    Head head = head_at(call, index);
    const int floats = backward ? int(Rule::kHeadFloats) : int(Rule::kForwardHeadFloats);
    const int ints = backward ? int(Rule::kHeadInts) : int(Rule::kForwardHeadInts);
    UNROLL for (int n = 0; n < floats; ++n) head.floats[n] = call.float_terms[head.float_block + n];
    UNROLL for (int n = 0; n < ints; ++n) head.ints[n] = call.int_terms[head.int_block + n];
    return head;
}

INLINE Tokens query_tokens(const thread Call& call, const thread Head& head) {
    return {queries_of(call, head), call.q_rows_strides[2], call.q_rows_strides[3], call.width};
}

INLINE Tokens key_tokens(const thread Call& call, const thread Head& head) {
    return {keys_of(call, head), call.k_rows_strides[2], call.k_rows_strides[3], call.width};
}

INLINE Tokens value_tokens(const thread Call& call, const thread Head& head) {
    return {values_of(call, head), call.v_rows_strides[2], call.v_rows_strides[3], call.value_width};
}

INLINE Span keys_of_block(const thread Call& call, const thread Head& head, int block) {
    const int last = metal::min(kRows * (block + 1), call.queries) - 1;
    return {keys_near(call, head, kRows * block).first, keys_near(call, head, last).stop};
}

// The first of the other side's `tokens`, from `token` on, in a tile that is listed for a block.
INLINE int next_listed(const thread Call& call, const thread Head& head, int block, int rows,
                       int token, int tokens) {
    if (!call.has_listed) return token;
    const int strips = strips_of(call, tokens), shift = call.panel_shift;
    const device int* words =
        call.listed + (head.index * panels_of(call, rows) + (kRows * block >> shift)) * strips;
    for (int panel = token >> shift; panel / 32 < strips; panel = (panel | 31) + 1) {
        const uint bits = uint(words[panel / 32]) >> panel % 32;
        if (bits != 0) return metal::max(token, (panel + int(metal::ctz(bits))) << shift);
    }
    return tokens;
}

INLINE long pair_offset(const constant long* strides, const thread Head& head, int i, int j) {
    return head.batch * strides[0] + head.head * strides[1] + i * strides[2] + j * strides[3];
}

INLINE bool is_allowed(const thread Call& call, const thread Head& head, int i, int j) {
    return is_real_key(call, head, j) &&
           (!call.has_dense || call.dense[pair_offset(call.dense_strides, head, i, j)]);
}

// Bit n says whether a query sees the key of its lane's nth entry in the tile from `first`.
INLINE int seen_keys(const thread Call& call, const thread Head& head, int i, Span span,
                     int first) {
    int seen = 0;
    UNROLL for (int n = 0; n < kHeld; ++n) {
        const int j = first + column_of(call.lane, n);
        if (span.holds(j) && is_allowed(call, head, i, j)) seen |= 1 << n;
    }
    return seen;
}

INLINE uint mixed(uint x) {
    x = (x ^ (x >> 16)) * 0x7feb352du;
    x = (x ^ (x >> 15)) * 0x846ca68bu;
    return x ^ (x >> 16);
}

// Dropout, by the hash in hashing.py.
INLINE uint stream_of(const thread Call& call, const thread Head& head) {
    if (!call.has_seed) return 0;
    const uint key = mixed(mixed(uint(call.seed[0]) + 0x9e3779b9u) + uint(call.seed[1]));
    return mixed(mixed(key + uint(head.batch)) + uint(head.head));
}

INLINE float dropout(const thread Call& call, uint stream, long position, int j) {
    if (!call.has_seed) return 1.0f;
    const uint row = mixed(mixed(uint(position)) ^ stream);
    const uint x = (row ^ mixed(mixed(uint(j)) ^ mixed(stream + 0x9e3779b9u))) * 0x7feb352du;
    return int(((x ^ (x >> 15)) * 0x846ca68bu) >> 8) >= call.threshold ? call.boost : 0.0f;
}

// The context of `Rule::logit`, `weight` and `pull`.
struct Pair {
    using Float = float;
    using Int = long;

    const thread Call* call;
    const thread Head* head;
    int i, j;
    float product;
    int wanted;  // bit n, for gradient n
    float given_probability, given_d_weight, given_mean;
    float steps[Rule::kKept + 1];
    float weight, d_dot, gradients[Rule::kGradients + 1];

    INLINE float dot() const thread { return op::multiply(product, call->scale); }
    INLINE float probability() const thread { return given_probability; }
    INLINE float d_weight() const thread { return given_d_weight; }
    INLINE float mean() const thread { return given_mean; }
    INLINE float kept(int n) const thread { return steps[n]; }
    INLINE void keep(int n, float x) thread { steps[n] = x; }

    INLINE float time_lag() const thread {
        if (!call->has_key_times) return float(head->start + (i - j));
        const device float* query = call->query_times + 2 * long(head->batch * call->queries + i);
        const device float* key = call->key_times + 2 * long(head->batch * call->keys + j);
        return (query[0] - key[0]) + (query[1] - key[1]);
    }

    INLINE float float_term(int row, int place) const thread {
        return call->float_terms[head->float_at(row, place)];
    }
    INLINE long int_term(int row, int place) const thread {
        return call->int_terms[head->int_at(row, place)];
    }
    INLINE int lag() const thread { return i - j + call->keys; }
    INLINE float head_float(int slot) const thread { return head->floats[slot]; }
    INLINE long head_int(int slot) const thread { return head->ints[slot]; }
    INLINE float query_float(int slot) const thread { return float_term(slot, i); }
    INLINE long query_int(int slot) const thread { return int_term(slot, i); }
    INLINE float key_float(int slot) const thread { return float_term(kKeyFloatRow + slot, j); }
    INLINE long key_int(int slot) const thread { return int_term(kKeyIntRow + slot, j); }
    INLINE float lag_float(int slot) const thread { return float_term(kLagFloatRow + slot, lag()); }
    INLINE long lag_int(int slot) const thread { return int_term(kLagIntRow + slot, lag()); }

    // Pair operands are stacked along a first axis, and `layout` has each one's place there.
    INLINE long operand_at(const constant long* strides, int n) const thread {
        return call->layout[4 * n] * strides[0] + pair_offset(strides + 1, *head, i, j);
    }
    INLINE float operand_float(int n) const thread {
        return call->pair_floats[operand_at(call->pair_floats_strides, n)];
    }
    INLINE long operand_int(int n) const thread {
        return call->pair_ints[operand_at(call->pair_ints_strides, n)];
    }
    INLINE bool operand_bool(int n) const thread { return operand_float(n) != 0.0f; }

    INLINE bool wants(int n) const thread { return (wanted >> n & 1) != 0; }
    INLINE void set_weight(float x) thread { weight = x; }
    INLINE void set_d_dot(float x) thread { d_dot = x; }
    INLINE void add_head(int n, float x) thread { gradients[n] = x; }
    INLINE void add_query(int n, float x) thread { gradients[n] = x; }
    INLINE void add_key(int n, float x) thread { gradients[n] = x; }
    INLINE void add_lag(int n, float x) thread { gradients[n] = x; }
    INLINE void add_pair(int n, float x) thread { gradients[n] = x; }
    INLINE void add_time_lag(int n, float x) thread { gradients[n] = x; }
};

INLINE Pair pair_at(const thread Call& call, const thread Head& head, int i, int j, float product) {
    Pair pair = {};
    pair.call = &call, pair.head = &head, pair.i = i, pair.j = j, pair.product = product;
    return pair;
}
