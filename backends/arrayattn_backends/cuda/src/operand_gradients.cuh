// Going back through the rule, and the sums of its operands' gradients. Every sum has one owner and
// one order, so it repeats bit for bit: the keys' sweep has the keys', and the queries' all others.
#include "pair.cuh"

constexpr int BLOCK_ROWS = 64;

template <bool OwnsKeys>
using BackwardSweep = Sweep<OwnsKeys, BLOCK_ROWS>;
using Pairs = Sums<16, TILE>;
using Square = float[16][TILE + 1];

// A thread's sums, by place. Only those of wanted gradients are ever read, and so take a register.
struct Partial {
    float of_head[PLACES];
    float of_row[PLACES][2];
    float clipped[PLACES][2];  // for the first and the last entry of a lag's table
};

DEVICE float probability_from(float logit, float peak, float log_scale) {
    return ptx::exp2(fmaf(below_peak(logit, peak), LOG2E, log_scale));
}

template <bool OwnsKeys>
struct Pull : Pair<BackwardSweep<OwnsKeys>> {
    Partial& partial;
    Pairs (&of_lag)[PLACES];
    float own_d_weight, weight, d_dot;

    DEVICE float d_weight() const { return own_d_weight; }
    DEVICE float mean() const { return this->template word<false>(Terms<false>::MEAN); }
    DEVICE bool wants(int) const { return true; }  // the compiler drops what this sweep ignores
    DEVICE void set_weight(float x) { weight = x; }
    DEVICE void set_d_dot(float x) { d_dot = x; }

    DEVICE void add_to_row(int n, float x) { partial.of_row[place_in_rule(n)][this->r] += x; }
    DEVICE void add_head(int n, float x) { partial.of_head[place_in_rule(n)] += x; }
    DEVICE void add_query(int n, float x) {
        if (!OwnsKeys) add_to_row(n, x);
    }
    DEVICE void add_key(int n, float x) {
        if (OwnsKeys) add_to_row(n, x);
    }
    DEVICE void add_time_lag(int n, float x) { add_to_row(n, OwnsKeys ? -x : x); }
    DEVICE void add_lag(int n, float x) { of_lag[place_in_rule(n)].at[this->r][this->c] = x; }
    DEVICE void add_pair(int n, float x) { add_lag(n, x); }
};

DEVICE void store_pairs(const BackwardSweep<false>& sweep, int tile, int place, Pairs& pairs) {
    const Pairwise& a = sweep.a;
    const long long pair = static_cast<long long>(sweep.batch) * a.heads + sweep.head;
    pairs.each([&](float x, int r, int c) {
        const int i = sweep.row_of(r), j = tile * TILE + sum_column(c);
        const long long row = pair * a.pair_rows + i - a.first_block * BLOCK_ROWS;
        if (i < a.queries.length && j < a.keys.length) a.d_operands[place][row * a.keys.length + j] = x;
    });
}

// The row in which this warp sums the gradient of a lag's table.
DEVICE float* table_row(const BackwardSweep<false>& sweep, int place) {
    const Pairwise& a = sweep.a;
    const long long row =
        (1ll * sweep.batch * a.most_blocks + sweep.block - a.first_block) * WARPS + warp();
    return a.d_operands[place] + (row * a.heads + sweep.head) * a.operands[place].width;
}

// Adds each diagonal of a tile to its entry of the table.
DEVICE void add_diagonals(const BackwardSweep<false>& sweep, int tile, int place, Pairs& pairs,
                          float (&clipped)[2], Square& square) {
    const int reach = sweep.a.operands[place].width / 2;
    const long long corner =
        position_of<false>(sweep.a, sweep.batch, sweep.warp_row() - tile * TILE);
    const auto add = [&](long long offset, float sum) {
        if (offset >= reach) {
            clipped[1] += sum;
        } else if (offset <= -reach) {
            clipped[0] += sum;
        } else {
            table_row(sweep, place)[reach + offset] += sum;
        }
    };
    if (corner - (TILE - 1) >= reach || corner + 15 <= -reach) {
        float sum = 0.0f;
        pairs.each([&](float x, int, int) { sum += x; });
        return add(corner, sum);
    }
    __syncwarp();
    pairs.each([&](float x, int r, int c) { square[sum_row(r)][sum_column(c)] = x; });
    __syncwarp();
    ROLLED for (int diagonal = lane() - (TILE - 1); diagonal < 16; diagonal += 32) {
        float sum = 0.0f;
        UNROLLED for (int i = 0; i < 16; ++i) {
            if (Range{0, TILE - 1}.has(i - diagonal)) sum += square[i][i - diagonal];
        }
        add(corner + diagonal, sum);
    }
}

DEVICE void add_far_field(const BackwardSweep<false>& sweep, Partial& partial) {
    using T = Terms<false>;
    const HeadWords<Far> of_head = head_words<Far>(sweep.a, sweep.head);
    UNROLLED for (int r = 0; r < 2; ++r) {
        const int count = sweep.far_keys(r);
        if (count == 0 || lane() % 4 != 0) continue;
        const auto word = [&](int w) { return sweep.own_terms().at(w, sweep.own_token(r)); };
        FarPair far(sweep.a, sweep.batch, sweep.head, of_head, sweep.row_of(r));
        far.all_probabilities =
            count * probability_from(Far::logit(far), word(T::PEAK), word(T::LOG_SCALE));
        far.row_mean = word(T::MEAN);
        Far::pull(far);
        partial.of_row[OF_NORM2][r] += far.gradients[OF_NORM2];
        UNROLLED for (int i = 0; i < OPERANDS; ++i) partial.of_head[i] += far.gradients[i];
    }
}

template <bool OwnsKeys>
DEVICE void store_row_sums(const BackwardSweep<OwnsKeys>& sweep, const float (&sums)[2],
                           float* to) {
    const long long pair = static_cast<long long>(sweep.batch) * sweep.a.heads + sweep.head;
    UNROLLED for (int r = 0; r < 2; ++r) {
        const float sum = sum_across<4>(sums[r]);
        const int row = sweep.row_of(r);
        if (lane() % 4 == 0 && row < sweep.own.length) to[pair * sweep.own.length + row] = sum;
    }
}

template <bool OwnsKeys>
DEVICE void store_operand_gradients(const BackwardSweep<OwnsKeys>& sweep, const Partial& partial,
                                    float (&of_warp)[WARPS][32]) {
    const Pairwise& a = sweep.a;
    if constexpr (WANTS_TIMES) store_row_sums(sweep, partial.of_row[OF_TIMES], sweep.own.d_times);
    UNROLLED for (int place = 0; place < OPERANDS; ++place) {
        if (summed_by(place) == (OwnsKeys ? Summed::key : Summed::query)) {
            store_row_sums(sweep, partial.of_row[place], a.d_operands[place]);
        }
        if constexpr (!OwnsKeys) {
            if (summed_by(place) == Summed::head) {
                const float sum = sum_across<32>(partial.of_head[place]);
                if (lane() == 0) of_warp[warp()][place] = sum;
            } else if (summed_by(place) == Summed::lag) {
                UNROLLED for (int end = 0; end < 2; ++end) {
                    const float sum = sum_across<32>(partial.clipped[place][end]);
                    const int entry = end * (a.operands[place].width - 1);
                    if (lane() == 0) table_row(sweep, place)[entry] += sum;
                }
            }
        }
    }
    __syncthreads();
    const long long block =
        static_cast<long long>(sweep.batch) * sweep.blocks_of(a.queries) + sweep.block;
    UNROLLED for (int place = 0; place < OPERANDS; ++place) {
        if (OwnsKeys || summed_by(place) != Summed::head || thread() != 0) continue;
        float sum = 0.0f;
        UNROLLED for (int w = 0; w < WARPS; ++w) sum += of_warp[w][place];
        a.d_operands[place][block * a.heads + sweep.head] = sum;
    }
}
