// The list of live tiles: see skipping/device.py. rules.py adds the struct Search, FIELDS,
// GRADIENTS and FADES. Warps work alone here, so there is no shared memory and no barrier.
#include "terms.cuh"

constexpr int THREADS = 128;

struct Maxima {
    float at[FIELDS];

    DEVICE Maxima() {
        UNROLLED for (int n = 0; n < FIELDS; ++n) at[n] = -infinity();
    }
    DEVICE void set_float(int n, float x) { at[n] = ptx::max_or_nan(at[n], x); }
};

// A head has FIELDS numbers for each panel, and then for each strip.
DEVICE float* maxima_of(const Side& side, unsigned pair, int place) {
    return side.maxima + (1ll * pair * (side.panels + strips_of(side)) + place) * FIELDS;
}

// One of so many jobs that each head has on each side.
struct Job {
    unsigned pair;
    int batch, head, index;
    bool of_keys;

    DEVICE Job(const Pairwise& a, unsigned for_queries, unsigned for_keys) {
        const unsigned job = blockIdx.x * (THREADS / 32) + warp();
        const unsigned place = job % (for_queries + for_keys);
        pair = job / (for_queries + for_keys), batch = pair / a.heads, head = pair % a.heads;
        of_keys = place >= for_queries, index = of_keys ? place - for_queries : place;
    }
};

DEVICE Range tokens_of(const Side& side, int index, int shift) {
    return {index << shift, min((index + 1) << shift, side.length) - 1};
}

using Place = Hoisting<Rule, Maxima>;

template <bool Keys>
struct Token : Place {
    float features, values, out;  // the sums of their squares
    double first_time;

    DEVICE float of_row(const View& view) const { return Rows(view, batch, head).at<float>(token); }
    DEVICE float q_squares() const { return features; }
    DEVICE float k_squares() const { return features; }
    DEVICE float v_squares() const { return values; }
    DEVICE float cotangent_squares() const { return values; }
    DEVICE float out_squares() const { return out; }
    DEVICE float peak() const { return of_row(a.peak); }
    DEVICE float total() const { return of_row(a.total); }
    DEVICE float d_lse() const { return a.d_lse.data ? of_row(a.d_lse) : 0.0f; }
    DEVICE float scale() const { return fabsf(a.scale); }
    DEVICE float time() const { return time_of<Keys>(a, batch, token) - first_time; }
    DEVICE float origin() const { return first_time; }
};

template <bool Keys>
DEVICE void measure(const Pairwise& a, const Job& job) {
    constexpr int LANES = FADES ? ROW_LANES : 1;  // for each token
    const Side& side = side_of<Keys>(a);
    const int batch = job.batch, head = job.head;
    const Range rows = tokens_of(side, job.index, a.panel_shift);
    const HeadWords<Rule> none;
    Token<Keys> at = {{{a, batch, head, none}, 0, 0.0f, 0, {}}, 0.0f, 0.0f, 0.0f, 0.0};
    at.first_time = time_of<false>(a, batch, a.queries.length / 2);  // the least likely padded
    ROLLED for (int first = rows.first; first <= rows.last; first += 32 / LANES) {
        const int row = at.token = first + lane() / LANES;
        const bool live = is_live<Keys>(a, batch, row);
        if constexpr (FADES) {
            const Stored x = fetch(shared_rows(side.features, batch, head), row, live);
            const Stored y =
                fetch(shared_rows(side.values, batch, head), row, live && (Keys || BACKWARD));
            const Eight z = load_output(a, batch, head, row, live && !Keys);
            at.features = row_product(widened(x), widened(x));
            at.values = row_product(widened(y), widened(y)), at.out = row_product(z, z);
        }
        if (live && Keys) Search::key(at);
        if (live && !Keys) Search::query(at);
    }
    UNROLLED for (int n = 0; n < FIELDS; ++n) {
        const float most =
            across<32>(at.filled.at[n], [](float x, float y) { return ptx::max_or_nan(x, y); });
        if (lane() == 0) maxima_of(side, job.pair, job.index)[n] = most;
    }
}

// A warp for each panel.
KERNEL(THREADS, 2) measure_panels(ARGUMENT Pairwise a) {
    const Job job(a, a.queries.panels, a.keys.panels);
    if (job.batch >= a.batch) return;
    if (job.of_keys) {
        measure<true>(a, job);
    } else {
        measure<false>(a, job);
    }
}

// A warp for each strip, and a lane for each field.
KERNEL(THREADS, 2) measure_strips(ARGUMENT Pairwise a) {
    const Job job(a, strips_of(a.queries), strips_of(a.keys));
    if (job.batch >= a.batch) return;
    const Side& side = job.of_keys ? a.keys : a.queries;
    const int first = 32 * job.index, stop = min(first + 32, side.panels);
    ROLLED for (int n = lane(); n < FIELDS; n += 32) {
        float most = -infinity();
        for (int i = first; i < stop; ++i) {
            most = ptx::max_or_nan(most, maxima_of(side, job.pair, i)[n]);
        }
        maxima_of(side, job.pair, side.panels + job.index)[n] = most;
    }
}

struct Box : Place {
    const float *of_queries, *of_keys, *floors;
    long long low, high;
    Maxima of_lags;

    DEVICE float query_most(int n) const { return of_queries[n]; }
    DEVICE float key_most(int n) const { return of_keys[n]; }
    DEVICE float lag_most(int n) const { return of_lags.at[n]; }
    DEVICE long long least_offset() const { return low; }
    DEVICE long long most_offset() const { return high; }
    DEVICE float gradient_floor(int n) const { return floors[n]; }
    DEVICE float allowance() const { return a.allowance; }
    DEVICE float scale() const { return fabsf(a.scale); }
};

// Whether the job's panel needs one of the other side's panels or strips.
DEVICE bool matters(const Pairwise& a, const Job& job, Range seen, int index, bool is_strip) {
    const Side &own = job.of_keys ? a.keys : a.queries, &other = job.of_keys ? a.queries : a.keys;
    if (index >= (is_strip ? strips_of(other) : other.panels)) return false;
    const Range rows = tokens_of(own, job.index, a.panel_shift);
    const Range columns = tokens_of(other, index, a.panel_shift + 5 * is_strip).within(seen);
    const float* of_rows = maxima_of(own, job.pair, job.index);
    const float* of_columns = maxima_of(other, job.pair, is_strip * other.panels + index);
    const float* of_keys = job.of_keys ? of_rows : of_columns;
    if (!columns.size() || of_keys[0] != 1.0f) return false;

    const Range queries = job.of_keys ? columns : rows, keys = job.of_keys ? rows : columns;
    const long long low = max(position_of<false>(a, job.batch, queries.first) - keys.last, -a.right);
    const long long high = min(position_of<false>(a, job.batch, queries.last) - keys.first, a.left);
    const HeadWords<Rule> none;
    const Place place = {{a, job.batch, job.head, none}, 0, 0.0f, 0, {}};
    Place lags = place;
    const int last = max(-1ll * a.reach, min(high, 1ll * a.reach));
    ROLLED for (int lag = max(-1ll * a.reach, min(low, 1ll * a.reach)); lag <= last; ++lag) {
        lags.apart = lag;
        Search::lag(lags);
    }
    const float* floors = a.floors + 1ll * job.pair * GRADIENTS;
    Box box = {place, job.of_keys ? of_columns : of_rows, of_keys, floors, low, high, lags.filled};
    Search::box(box);
    return box.filled.at[0] != 0.0f;
}

// A warp for each panel of queries, and going back of keys too.
KERNEL(THREADS, 2) list_tiles(ARGUMENT Pairwise a) {
    const Job job(a, a.queries.panels, BACKWARD ? a.keys.panels : 0);
    if (job.batch >= a.batch) return;
    const Side& own = job.of_keys ? a.keys : a.queries;
    const Range rows = tokens_of(own, job.index, a.panel_shift);
    const Range seen =
        job.of_keys ? seen_by<true>(a, job.batch, rows) : seen_by<false>(a, job.batch, rows);
    const int strips = strips_of(job.of_keys ? a.queries : a.keys);
    unsigned* words = own.listed + (1ll * job.pair * own.panels + job.index) * strips;
    ROLLED for (int first = 0; first < strips; first += 32) {
        unsigned left = __ballot_sync(WHOLE_WARP, matters(a, job, seen, first + lane(), true));
        unsigned word = 0;
        ROLLED for (; left; left &= left - 1) {
            const int strip = __ffs(left) - 1, panel = 32 * (first + strip) + lane();
            const unsigned bits = __ballot_sync(WHOLE_WARP, matters(a, job, seen, panel, false));
            if (lane() == strip) word = bits;
        }
        if (first + lane() < strips) words[first + lane()] = word;
    }
}
