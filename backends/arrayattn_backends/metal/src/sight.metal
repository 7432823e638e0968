// What the sweeps and the search share: which tokens a token sees, and where the values lie.

// Tokens from `first` to before `stop`. Neither end ever falls from one row to the next.
struct Span {
    int first, stop;

    INLINE bool holds(int token) const thread { return first <= token && token < stop; }
};

INLINE int clamped(long x, int most) { return x < 0 ? 0 : x > most ? most : int(x); }

// The positions near `position` that are in its document, counted from `origin`.
INLINE Span near(const thread Call& call, const thread Head& head, long position, long before,
                 long after, long origin, int count) {
    long first = position - before, stop = position + after + 1;
    if (call.has_firsts) {
        const bool is_inside = 0 <= position && position < call.keys;
        const long at = head.batch * call.keys + position;
        first = is_inside ? op::maximum(first, long(call.firsts[at])) : position;
        stop = is_inside ? op::minimum(stop, long(call.stops[at])) : position;
    }
    return {clamped(first - origin, count), clamped(stop - origin, count)};
}

INLINE Span keys_near(const thread Call& call, const thread Head& head, int i) {
    if (i >= call.queries) return {0, 0};
    return near(call, head, head.start + i, call.left, call.right, 0, call.keys);
}

INLINE Span queries_near(const thread Call& call, const thread Head& head, int j) {
    if (j >= call.keys) return {0, 0};
    return near(call, head, j, call.right, call.left, head.start, call.queries);
}

INLINE int panels_of(const thread Call& call, int tokens) {
    return ((tokens - 1) >> call.panel_shift) + 1;
}

INLINE int strips_of(const thread Call& call, int tokens) {
    return (panels_of(call, tokens) + 31) / 32;
}

INLINE const device Data* values_of(const thread Call& call, const thread Head& head) {
    const int own = head.head / call.value_sharing;
    return call.v_rows + head_offset(call.v_rows_strides, head.batch, own);
}
