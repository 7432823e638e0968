// What the recurrent engine's kernels share. CUDA and Metal both compile these files, after a
// dialect that gives them address spaces, barriers, shuffles and one matrix product.
//
// A chunk is kRows rows. A token has a row for each of its writes or reads, whichever are more, and
// each row has a key, a value, a feedback, a reader and a fade, which is exp(decay) in a token's
// first row and one in its others. Scratch arrays are (heads x chunks, kRows, padded width).
//
// The decay between two rows is a product of their fades, and never a quotient. What a row must not
// see is left out by a selection, since a product with zero would let NaN through.

enum { kGroup = 128, kRows = 32, kPitch = kRows + 4, kSquare = kRows * kPitch, kStrip = 16 };

// A chunk's table has these for each row: the first row of its document, or -1 if that continues
// the state before the chunk; and as bits, the keys that its reader sees, the keys that its
// feedback sees, and the readers that see its key.
enum { kFirst = 0, kSeen = kRows, kFed = 2 * kRows, kSeenBy = 3 * kRows, kTable = 4 * kRows };

#define LOWEST_PEAK (-3.402823466e38f)

INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE int larger(int a, int b) { return a < b ? b : a; }
INLINE bool has_bit(uint bits, int n) { return (bits >> n & 1u) != 0u; }
INLINE int place_of(const LOCAL Call& call) { return 32 * warp_of(call) + lane_of(call); }

// A layout is an array's four strides, and how many consecutive heads share one of its heads.
INLINE Long offset(const LOCAL Long* layout, int batch, int head, int row, int column) {
    return batch * layout[0] + head / int(layout[4]) * layout[1] + row * layout[2] +
           column * layout[3];
}

// Where a token's document starts. The first document continues the initial state.
template <class C>
INLINE int document_start(const LOCAL C& call, int batch, int position) {
    const int first =
        call.has_firsts ? call.firsts[offset(call.firsts_layout, batch, 0, position, 0)] : 0;
    return first == 0 ? -1 : first;
}

// One head's state in an array of the caller's. One that is absent has no rows.
template <class Pointer>
struct Outer {
    Pointer data;
    Long row, column;
    int rows, columns;
};

using Initial = Outer<const GLOBAL float*>;
using Last = Outer<GLOBAL float*>;

// Going back, the state's gradient starts in the first head of those that share a state.
template <class C>
INLINE Initial initial_of(const LOCAL C& call, int index) {
    const int head = index % call.heads;
    const bool is_given = call.has_initial && head % call.initial_step == 0;
    return {call.initial + offset(call.initial_layout, index / call.heads, head, 0, 0),
            call.initial_layout[2], call.initial_layout[3], is_given ? call.width : 0,
            call.value_width};
}

template <class C>
INLINE Last last_of(const LOCAL C& call, int index) {
    const bool is_wanted = call.wants_last && index % call.last_step == 0;
    return {call.last + Long(index / call.last_step) * call.width * call.value_width,
            Long(call.value_width), Long(1), is_wanted ? call.width : 0, call.value_width};
}

INLINE float entry_of(Initial state, int d, int e) {
    const bool is_inside = d < state.rows && e < state.columns;
    return is_inside ? state.data[d * state.row + e * state.column] : 0.0f;
}

INLINE void set_entry(Last state, int d, int e, float x) {
    if (d < state.rows && e < state.columns) state.data[d * state.row + e * state.column] = x;
}

// A rate below zero stands for a factor of 1 + rate, which keeps the digits of a slow decay.
INLINE float rate_of(float decay) {
    return decay > -0.5f && decay <= 0.0f ? op::minimum(op::expm1(decay), -1e-30f) : op::exp(decay);
}

// Under such a rate the sum also keeps its rounding error, so that a long memory does not drift.
INLINE void fade_and_add(LOCAL float& sum, LOCAL float& excess, float rate, float x) {
    const float kept = rate < 0.0f ? sum : 0.0f;
    const float change = rate * sum + (rate < 0.0f ? x - excess : x);
    sum = kept + change;
    excess = (sum - kept) - change;
}
