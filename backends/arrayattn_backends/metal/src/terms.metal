// Computes what a rule needs only once a head, a query, a key or a lag. A thread takes one place.

// The context of `Rule::head`, `query`, `key` and `lag`.
struct Token {
    using Float = float;
    using Int = long;

    const thread Call* call;
    thread Head* head;
    int place;
    int float_row, int_row;  // where this scope's terms start; below zero for a head's own
    bool is_lag;
    float norm2;

    INLINE bool backward() const thread { return call->backward; }
    INLINE long width() const thread { return call->width; }
    INLINE long offset() const thread { return head->start + (place - call->keys); }
    INLINE float query_norm2() const thread { return norm2; }
    INLINE float key_norm2() const thread { return norm2; }
    INLINE float head_float(int slot) const thread { return head->floats[slot]; }
    INLINE long head_int(int slot) const thread { return head->ints[slot]; }

    INLINE long operand_at(int operand) const thread {
        const long entry = is_lag ? lag_entry(*call, operand, offset()) : float_row < 0 ? 0 : place;
        return operand_row(*call, *head, operand) + entry;
    }
    INLINE float operand_float(int n) const thread { return call->floats[operand_at(n)]; }
    INLINE long operand_int(int n) const thread { return call->ints[operand_at(n)]; }
    INLINE bool operand_bool(int n) const thread { return operand_float(n) != 0.0f; }

    INLINE void set_float(int slot, float x) const thread {
        if (float_row < 0) head->floats[slot] = x;
        if (float_row >= 0) call->float_terms[head->float_at(float_row + slot, place)] = x;
        if (float_row < 0 && place == 0) call->float_terms[head->float_block + slot] = x;
    }
    INLINE void set_int(int slot, long x) const thread {
        if (int_row < 0) head->ints[slot] = x;
        if (int_row >= 0) call->int_terms[head->int_at(int_row + slot, place)] = x;
        if (int_row < 0 && place == 0) call->int_terms[head->int_block + slot] = x;
    }
};

INLINE float norm2_of(const device Data* rows, const constant long* strides, int row, int width) {
    float total = 0.0f;
    for (int d = 0; d < width; ++d) {
        const float x = finite_part(float(rows[row * strides[2] + d * strides[3]]));
        total = metal::fma(x, x, total);
    }
    return total;
}

INLINE void run(const thread Call& call) {
    const int places = call.queries + call.keys;
    const int index = place_in_grid(call) / places, place = place_in_grid(call) % places;
    if (index >= call.batch * call.heads) return;
    Head head = head_at(call, index);
    Token own = {&call, &head, place, -1, -1, false, 0.0f};
    Rule::head(own);
    if (place < call.queries) {
        const float norm2 =
            norm2_of(queries_of(call, head), call.q_rows_strides, place, call.width);
        Token query = {&call, &head, place, 0, 0, false, norm2 * call.scale * call.scale};
        Rule::query(query);
    }
    if (place < call.keys && is_real_key(call, head, place)) {
        const float norm2 = norm2_of(keys_of(call, head), call.k_rows_strides, place, call.width);
        Token key = {&call, &head, place, kKeyFloatRow, kKeyIntRow, false, norm2};
        Rule::key(key);
    }
    Token lag = {&call, &head, place, kLagFloatRow, kLagIntRow, true, 0.0f};
    Rule::lag(lag);
}
