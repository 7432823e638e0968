// Where each token of a pairwise problem stands, what it sees, and how it is rotated.
#include "common.cuh"

constexpr int TILE = 32;

// Of a token's rows as the sweeps see them: rotated, and rounded. A token is *spoiled* if they are
// not finite: see spoiled.py. Such a key's norm is NaN. Such a query's product is infinite if its
// cotangent is zero, and otherwise NaN.
struct alignas(8) Measures {
    float norm2;    // of the features; a query's are scaled
    float product;  // a key's value times itself, or a query's cotangent times its output
};

template <bool Keys>
DEVICE const Side& side_of(const Pairwise& a) {
    return Keys ? a.keys : a.queries;
}

// Where a head's records begin in an array of shape (B, H, tiles).
DEVICE long long first_tile(const Pairwise& a, const Side& side, int batch, int head) {
    return (static_cast<long long>(batch) * a.heads + head) * side.tiles;
}

DEVICE int strips_of(const Side& side) { return (side.panels + 31) / 32; }

DEVICE Measures& measures_of(const Pairwise& a, const Side& side, int batch, int head, int row) {
    return static_cast<Measures*>(side.measures)[first_tile(a, side, batch, head) * TILE + row];
}

template <bool Keys>
DEVICE bool is_live(const Pairwise& a, int batch, int row) {
    return Keys ? key_is_live(a.key_mask, batch, row, a.keys.length) : row < a.queries.length;
}

template <bool Keys>
DEVICE long long position_of(const Pairwise& a, int batch, int row) {
    if (Keys) return row;
    if (!a.query_starts.data) return a.query_start + row;
    const Rows starts(a.query_starts, batch, 0);
    return (a.query_starts.item == 8 ? starts.at<long long>() : starts.at<int>()) + row;
}

template <bool Keys>
DEVICE double time_of(const Pairwise& a, int batch, int row) {
    const View& times = side_of<Keys>(a).times;
    return times.data ? Rows(times, batch, 0).at<double>(row) : position_of<Keys>(a, batch, row);
}

// Rows or tiles, with both ends included.
struct alignas(8) Range {
    int first, last;

    DEVICE int size() const { return max(last - first + 1, 0); }
    DEVICE bool has(int i) const { return first <= i && i <= last; }
    DEVICE Range within(Range other) const {
        return {max(first, other.first), min(last, other.last)};
    }
    DEVICE Range joined(Range other) const {
        if (!size() || !other.size()) return size() ? *this : other;
        return {min(first, other.first), max(last, other.last)};
    }
    DEVICE Range tiles() const { return size() ? Range{first / TILE, last / TILE} : Range{0, -1}; }
    DEVICE Range whole_tiles() const { return {(first + TILE - 1) / TILE, (last + 1) / TILE - 1}; }
    DEVICE Range rows() const { return {first * TILE, last * TILE + TILE - 1}; }
};

// The other side's rows in a token's window and document. Neither end falls from row to row.
template <bool Keys>
DEVICE Range seen_by(const Pairwise& a, int batch, int row) {
    const long long position = position_of<Keys>(a, batch, row), keys = a.keys.length;
    long long first = position - (Keys ? a.right : a.left);
    long long last = position + (Keys ? a.left : a.right);
    if (a.segment_first.data) {
        if (position < 0) {
            last = -1;
        } else if (position >= keys) {
            first = keys;
        } else {
            first = max(first, 0ll + Rows(a.segment_first, batch, 0).at<int>(position));
            last = min(last, Rows(a.segment_stop, batch, 0).at<int>(position) - 1ll);
        }
    }
    const long long start = position_of<!Keys>(a, batch, 0), length = side_of<!Keys>(a).length;
    return {static_cast<int>(min(max(first - start, 0ll), length)),
            static_cast<int>(max(min(last - start, length - 1), -1ll))};
}

// The same for any of some rows, of which the first must exist.
template <bool Keys>
DEVICE Range seen_by(const Pairwise& a, int batch, Range rows) {
    const int last = min(rows.last, side_of<Keys>(a).length - 1);
    return {seen_by<Keys>(a, batch, rows.first).first, seen_by<Keys>(a, batch, last).last};
}

// The frequencies of this thread's four complex channels, in turns per unit of time.
struct Frequencies {
    double turns[4];

    DEVICE Frequencies(const Pairwise& a, int head) {
        const Rows omega(a.omega, 0, head);
        UNROLLED for (int c = 0; c < 4; ++c) {
            const int channel = own_column() / 2 + c;
            double radians = 0.0;
            if (channel < a.omega.width) {
                const bool wide = a.omega.item == 8;
                radians = wide ? omega.at<double>(0, channel) : omega.at<float>(0, channel);
            }
            turns[c] = radians * 0.15915494309189535;
        }
    }
};

// exp(i omega time). Whole turns are dropped in float64, so late tokens keep their phase.
struct Rotation {
    float cosine[4], sine[4];

    DEVICE Rotation(const Frequencies& frequencies, double time) {
        UNROLLED for (int c = 0; c < 4; ++c) {
            const double turns = frequencies.turns[c] * time;
            const float rest = static_cast<float>(turns - rint(turns));
            if constexpr (NARROW) {
                __sincosf(6.283185307179586f * rest, &sine[c], &cosine[c]);
            } else {
                sincospif(2.0f * rest, &sine[c], &cosine[c]);
            }
        }
    }

    DEVICE Eight operator()(const Eight& x) const {
        Eight turned;
        UNROLLED for (int c = 0; c < 4; ++c) {
            turned[2 * c] = x[2 * c] * cosine[c] - x[2 * c + 1] * sine[c];
            turned[2 * c + 1] = x[2 * c] * sine[c] + x[2 * c + 1] * cosine[c];
        }
        return turned;
    }
};

// The output has the data's dtype, or is float32 for a backward to read.
DEVICE Eight load_output(const Pairwise& a, int batch, int head, int row, bool live) {
    const Rows out(a.out, batch, head);
    if (!NARROW || a.out.item == ITEM) return load(out, row, live);
    Eight x = {};
    UNROLLED for (int i = 0; i < 8; ++i) {
        if (live && own_column() + i < a.out.width) x[i] = out.at<float>(row, own_column() + i);
    }
    return x;
}

DEVICE void store_output(const Pairwise& a, int batch, int head, int row, Eight x,
                         const Frequencies& frequencies) {
    if (a.rotate_values) x = Rotation(frequencies, time_of<false>(a, batch, row))(x);
    const Rows out(a.out, batch, head);
    if (!NARROW || a.out.item == ITEM) {
        store(out, row, narrowed(x));
    } else if (a.out.packed) {
        if (own_column() < a.out.width) write(&out.at<float>(row), x);
    } else {
        UNROLLED for (int i = 0; i < 8; ++i) {
            if (own_column() + i < a.out.width) out.at<float>(row, own_column() + i) = x[i];
        }
    }
}
