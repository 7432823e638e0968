// The list of live tiles, in three stages: see skipping/device.py. SIMD groups work alone here, so
// there is no threadgroup memory and no barrier.

// One of so many jobs that each head has on each side.
struct Job {
    Head head;
    bool of_keys;
    int index, own_tokens, other_tokens;
};

INLINE Job job_of(const thread Call& call, int for_queries, int for_keys) {
    const int number = place_in_grid(call) / 32, count = for_queries + for_keys;
    const int last = call.batch * call.heads - 1, place = number % count;
    const bool of_keys = place >= for_queries;
    const int index = number / count > last ? -1 : of_keys ? place - for_queries : place;
    return {head_at(call, metal::min(number / count, last)), of_keys, index,
            of_keys ? call.keys : call.queries, of_keys ? call.queries : call.keys};
}

// A head has kFields numbers for each panel, or each strip, of its queries and then of its keys.
INLINE long maxima_at(const thread Call& call, int head, bool of_keys, int index, bool is_strip) {
    const int queries = is_strip ? strips_of(call, call.queries) : panels_of(call, call.queries);
    const int keys = is_strip ? strips_of(call, call.keys) : panels_of(call, call.keys);
    return (long(head) * (queries + keys) + (of_keys ? queries : 0) + index) * kFields;
}

INLINE Span tokens_of(int index, int shift, int tokens) {
    return {index << shift, metal::min((index + 1) << shift, tokens)};
}

INLINE float squares_of(const device Data* rows, const constant long* strides, int row, int width) {
    float total = 0.0f;
    for (int d = 0; d < width; ++d) {
        const float x = float(rows[row * strides[2] + d * strides[3]]);
        total = metal::fma(x, x, total);
    }
    return total;
}

// The context of all that `Search` computes: of a token, of a lag or of a box.
struct Place {
    using Float = float;
    using Int = long;

    const thread Call* call;
    const thread Head* head;
    bool is_key, is_lag;
    int token;  // or the lag
    float most[kFields];
    const device float* of_queries;
    const device float* of_keys;
    const thread Place* of_lags;
    long low, high;

    INLINE void set_float(int n, float x) thread { most[n] = op::maximum(most[n], x); }

    INLINE long operand_at(int n) const thread {
        return operand_row(*call, *head, n) + (is_lag ? lag_entry(*call, n, token) : long(token));
    }
    INLINE float operand_float(int n) const thread { return call->floats[operand_at(n)]; }
    INLINE long operand_int(int n) const thread { return call->ints[operand_at(n)]; }
    INLINE bool operand_bool(int n) const thread { return operand_float(n) != 0.0f; }
    INLINE long width() const thread { return call->width; }
    INLINE float scale() const thread { return metal::fabs(call->scale); }

    INLINE long row() const thread { return long(head->index) * call->queries + token; }
    INLINE float peak() const thread { return call->peaks[row()]; }
    INLINE float total() const thread { return call->totals[row()]; }
    INLINE float d_lse() const thread { return call->has_d_lses ? call->d_lses[row()] : 0.0f; }
    INLINE float q_squares() const thread {
        return squares_of(queries_of(*call, *head), call->q_rows_strides, token, call->width);
    }
    INLINE float k_squares() const thread {
        return squares_of(keys_of(*call, *head), call->k_rows_strides, token, call->width);
    }
    INLINE float v_squares() const thread {
        return squares_of(values_of(*call, *head), call->v_rows_strides, token, call->value_width);
    }
    INLINE float cotangent_squares() const thread {
        const constant long* strides = call->cotangent_strides;
        const device Data* rows = call->cotangent + head_offset(strides, head->batch, head->head);
        return squares_of(rows, strides, token, call->value_width);
    }
    INLINE float out_squares() const thread {
        const device float* x = call->out + row() * call->value_width;
        float sum = 0.0f;
        for (int d = 0; d < call->value_width; ++d) sum = metal::fma(x[d], x[d], sum);
        return sum;
    }

    // Times count from the middle query, which is the least likely to be padded.
    INLINE const device float* middle() const thread {
        return call->query_times + 2 * long(head->batch * call->queries + call->queries / 2);
    }
    INLINE float origin() const thread { return call->has_key_times ? middle()[0] : 0.0f; }
    INLINE float time() const thread {
        if (!call->has_key_times) return float(is_key ? token - head->start : long(token));
        const device float* own = is_key ? call->key_times : call->query_times;
        own += 2 * long(head->batch * (is_key ? call->keys : call->queries) + token);
        return (own[0] - middle()[0]) + (own[1] - middle()[1]);
    }

    INLINE float query_most(int n) const thread { return of_queries[n]; }
    INLINE float key_most(int n) const thread { return of_keys[n]; }
    INLINE float lag_most(int n) const thread { return of_lags->most[n]; }
    INLINE long least_offset() const thread { return low; }
    INLINE long most_offset() const thread { return high; }
    INLINE float allowance() const thread { return call->allowance; }
    INLINE float gradient_floor(int n) const thread {
        return call->floors[head->index * kGradientFloors + n];
    }
};

INLINE Place place_of(const thread Call& call, const thread Job& job) {
    Place place = {};
    place.call = &call, place.head = &job.head, place.is_key = job.of_keys;
    UNROLL for (int n = 0; n < kFields; ++n) place.most[n] = -INFINITY;
    return place;
}

// A SIMD group for each panel.
INLINE void measure_panels(const thread Call& call) {
    const Job job = job_of(call, panels_of(call, call.queries), panels_of(call, call.keys));
    if (job.index < 0) return;
    const Span rows = tokens_of(job.index, call.panel_shift, job.own_tokens);
    Place at = place_of(call, job);
    for (at.token = rows.first + call.lane; at.token < rows.stop; at.token += 32) {
        if (!job.of_keys) {
            Search::query(at);
        } else if (is_real_key(call, job.head, at.token)) {
            Search::key(at);
        }
    }
    device float* to = call.maxima + maxima_at(call, job.head.index, job.of_keys, job.index, false);
    UNROLL for (int n = 0; n < kFields; ++n) {
        float most = at.most[n];
        UNROLL for (int step = 16; step > 0; step /= 2) {
            most = op::maximum(most, metal::simd_shuffle_xor(most, ushort(step)));
        }
        if (call.lane == 0) to[n] = most;
    }
}

// A SIMD group for each strip, and a lane for each field.
INLINE void measure_strips(const thread Call& call) {
    const Job job = job_of(call, strips_of(call, call.queries), strips_of(call, call.keys));
    if (job.index < 0) return;
    const Span panels = tokens_of(job.index, 5, panels_of(call, job.own_tokens));
    for (int n = call.lane; n < kFields; n += 32) {
        float most = -INFINITY;
        for (int i = panels.first; i < panels.stop; ++i) {
            const long at = maxima_at(call, job.head.index, job.of_keys, i, false);
            most = op::maximum(most, call.of_panels[at + n]);
        }
        call.maxima[maxima_at(call, job.head.index, job.of_keys, job.index, true) + n] = most;
    }
}

// Whether the job's panel needs one of the other side's panels or strips.
INLINE bool matters(const thread Call& call, const thread Job& job, Span seen, int index,
                    bool is_strip) {
    const int tokens = job.other_tokens, head = job.head.index;
    if (index >= (is_strip ? strips_of(call, tokens) : panels_of(call, tokens))) return false;
    const Span rows = tokens_of(job.index, call.panel_shift, job.own_tokens);
    const Span all = tokens_of(index, call.panel_shift + (is_strip ? 5 : 0), tokens);
    const Span columns = {metal::max(all.first, seen.first), metal::min(all.stop, seen.stop)};
    const device float* of_rows =
        call.of_panels + maxima_at(call, head, job.of_keys, job.index, false);
    const device float* of_columns = (is_strip ? call.of_strips : call.of_panels) +
                                     maxima_at(call, head, !job.of_keys, index, is_strip);
    Place box = place_of(call, job), lags = place_of(call, job);
    box.of_queries = job.of_keys ? of_columns : of_rows;
    box.of_keys = job.of_keys ? of_rows : of_columns;
    if (columns.first >= columns.stop || box.of_keys[0] != 1.0f) return false;

    const Span queries = job.of_keys ? columns : rows, keys = job.of_keys ? rows : columns;
    box.low = op::maximum(job.head.start + (queries.first - keys.stop + 1), -call.right);
    box.high = op::minimum(job.head.start + (queries.stop - 1 - keys.first), call.left);
    const int last = clamped(box.high + call.reach, 2 * call.reach) - call.reach;
    lags.is_lag = true, lags.token = clamped(box.low + call.reach, 2 * call.reach) - call.reach;
    for (; lags.token <= last; ++lags.token) Search::lag(lags);
    box.of_lags = &lags;
    Search::box(box);
    return box.most[0] != 0.0f;
}

INLINE uint votes(const thread Call& call, bool x) { return metal::simd_or(uint(x) << call.lane); }

// A SIMD group for each panel of queries, and going back of keys too.
INLINE void list_tiles(const thread Call& call) {
    const int key_panels = kBackward ? panels_of(call, call.keys) : 0;
    const Job job = job_of(call, panels_of(call, call.queries), key_panels);
    if (job.index < 0) return;
    const Span rows = tokens_of(job.index, call.panel_shift, job.own_tokens);
    const int top = rows.first, bottom = rows.stop - 1, strips = strips_of(call, job.other_tokens);
    const Span seen = {
        (job.of_keys ? queries_near(call, job.head, top) : keys_near(call, job.head, top)).first,
        (job.of_keys ? queries_near(call, job.head, bottom) : keys_near(call, job.head, bottom)).stop,
    };
    device int* words = job.of_keys ? call.by_keys : call.by_queries;
    words += (job.head.index * panels_of(call, job.own_tokens) + job.index) * strips;
    for (int first = 0; first < strips; first += 32) {
        uint left = votes(call, matters(call, job, seen, first + call.lane, true)), word = 0;
        for (; left != 0; left &= left - 1) {
            const int strip = int(metal::ctz(left)), panel = 32 * (first + strip) + call.lane;
            const uint bits = votes(call, matters(call, job, seen, panel, false));
            if (call.lane == strip) word = bits;
        }
        if (first + call.lane < strips) words[first + call.lane] = as_type<int>(word);
    }
}

INLINE void run(const thread Call& call) {
    if (call.stage == 0) measure_panels(call);
    if (call.stage == 1) measure_strips(call);
    if (call.stage == 2) list_tiles(call);
}
