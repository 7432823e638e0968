// A rule's terms: what it computes once a head, a token or a lag, and where they are kept.
#include "tokens.cuh"
#include "operations.cuh"

enum class Storage { float16, bfloat16, float32, float64, int32, int64, boolean };
enum class Summed { never, head, query, key, lag, pair };  // what a wanted gradient belongs to

// rules.py writes this: the structs Rule and Far, and the constants in capitals.
#include "rule"

// A gradient's place is its operand's, or one of these.
[[maybe_unused]] constexpr int OF_NORM2 = OPERANDS, OF_TIMES = OPERANDS + 1, PLACES = OPERANDS + 2;

template <class T>
DEVICE T read_operand(const Pairwise& a, int place, int batch, int head, int row, int column) {
    const Rows rows(a.operands[place], batch, head);
    switch (storage_of(place)) {
        case Storage::float16: return ptx::widen_f16(rows.at<unsigned short>(row, column));
        case Storage::bfloat16:
            return __uint_as_float(unsigned{rows.at<unsigned short>(row, column)} << 16);
        case Storage::float32: return rows.at<float>(row, column);
        case Storage::float64: return rows.at<double>(row, column);
        case Storage::int32: return rows.at<int>(row, column);
        case Storage::int64: return rows.at<long long>(row, column);
        default: return rows.at<char>(row, column) != 0;
    }
}

// Terms are kept as words: a scope's floats, and then its integers, each in two halves.
template <class Word>
DEVICE long long int_from(Word word, int floats, int slot) {
    const unsigned long long high = __float_as_uint(word(floats + 2 * slot + 1));
    return high << 32 | __float_as_uint(word(floats + 2 * slot));
}

template <int Floats, int Ints>
struct Words {
    static constexpr int FLOATS = Floats, COUNT = Floats + 2 * Ints;
    float words[COUNT + 4] = {};  // lags are stored four words at a time

    DEVICE void set_float(int slot, float x) { words[slot] = x; }
    DEVICE void set_int(int slot, long long x) {
        words[Floats + 2 * slot] = __uint_as_float(static_cast<unsigned>(x));
        words[Floats + 2 * slot + 1] = __uint_as_float(static_cast<unsigned>(x >> 32));
    }
};

template <class R> using HeadWords = Words<R::kHeadFloats, R::kHeadInts>;
template <class R> using QueryWords = Words<R::kQueryFloats, R::kQueryInts>;
using KeyWords = Words<Rule::kKeyFloats, Rule::kKeyInts>;
using LagWords = Words<Rule::kLagFloats, Rule::kLagInts>;

// What all contexts of the rule R share. `Self` says where in an operand it stands.
template <class R, class Self>
struct Context {
    using Float = float;
    using Int = long long;
    const Pairwise& a;
    int batch, head;
    const HeadWords<R>& of_head;

    DEVICE float head_float(int slot) const { return of_head.words[slot]; }
    DEVICE Int head_int(int slot) const {
        return int_from([&](int i) { return head_float(i); }, R::kHeadFloats, slot);
    }

    template <class T>
    DEVICE T operand(int place) const {
        const Self& self = static_cast<const Self&>(*this);
        return read_operand<T>(a, place, batch, head, self.row(), self.column(place));
    }
    DEVICE float operand_float(int place) const { return operand<float>(place); }
    DEVICE Int operand_int(int place) const { return operand<Int>(place); }
    DEVICE bool operand_bool(int place) const { return operand<Int>(place) != 0; }
};

// The context that fills the words of one head, token or lag.
template <class R, class Filled>
struct Hoisting : Context<R, Hoisting<R, Filled>> {
    int token;
    float norm2;
    long long apart;
    Filled filled;

    DEVICE int row() const { return token; }
    DEVICE int column(int place) const {
        const long long reach = this->a.operands[place].width / 2;  // zero, but for a lag's table
        return reach + max(-reach, min(apart, reach));
    }
    DEVICE long long width() const { return this->a.queries.features.width; }
    DEVICE float query_norm2() const { return norm2; }
    DEVICE float key_norm2() const { return norm2; }
    DEVICE long long offset() const { return apart; }
    DEVICE bool backward() const { return true; }  // a forward's source has no other terms
    DEVICE void set_float(int slot, float x) { filled.set_float(slot, x); }
    DEVICE void set_int(int slot, long long x) { filled.set_int(slot, x); }
};

template <class R>
DEVICE HeadWords<R> head_words(const Pairwise& a, int head) {
    const HeadWords<R> none;
    Hoisting<R, HeadWords<R>> at = {{a, 0, head, none}, 0, 0.0f, 0, {}};
    R::head(at);
    return at.filled;
}

// All that a sweep knows of a tile of tokens beside their rows: the rule's words, then its own.
template <bool Keys>
struct alignas(16) Terms {
    static constexpr int FLOATS = Keys ? KeyWords::FLOATS : QueryWords<Rule>::FLOATS;
    static constexpr int OF_RULE = Keys ? KeyWords::COUNT : QueryWords<Rule>::COUNT;
    static constexpr int TIME_HIGH = OF_RULE, TIME_LOW = TIME_HIGH + 1;  // their sum is the time
    static constexpr int HASH = TIME_HIGH + 2 * READS_TIMES;
    // Going back, a pair's probability is exp(logit - PEAK) 2^LOG_SCALE. Without a softmax, PEAK is
    // that of a pair whose weight is not zero.
    static constexpr int PEAK = HASH + DROPOUT, LOG_SCALE = PEAK + 1, MEAN = PEAK + 2;
    static constexpr int COUNT = PEAK + (BACKWARD && !Keys ? 3 : 0);

    float words[COUNT * TILE + 4];

    DEVICE float& at(int word, int token) { return words[word * TILE + token]; }
    DEVICE float at(int word, int token) const { return words[word * TILE + token]; }
    // A bit for each token that exists and is not masked, nor a spoiled query that gives nothing.
    DEVICE unsigned live() const { return __float_as_uint(at(COUNT, 0)); }
    DEVICE unsigned spoiled() const { return __float_as_uint(at(COUNT, 1)); }
};

constexpr int LAG_PLANES = (LagWords::COUNT + 3) / 4;

// A head's first plane. A plane has four words of every lag.
DEVICE float4* lag_table(const Pairwise& a, int batch, int head) {
    const long long table = static_cast<long long>(a.tables > 1 ? batch : 0) * a.heads + head;
    return static_cast<float4*>(a.lags) + table * LAG_PLANES * a.table_length;
}

// Dropout's hash, as hashing.py defines it.
namespace dropout {

DEVICE unsigned mix(unsigned x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

template <bool Keys>
DEVICE unsigned of_token(const Pairwise& a, int batch, int head, int row) {
    constexpr unsigned OFFSET = 0x9e3779b9u;
    const Rows seed(a.seed, 0, 0);
    const unsigned key = mix(mix(seed.at<unsigned>(0) + OFFSET) + seed.at<unsigned>(1));
    const unsigned stream = mix(mix(key + batch) + head);
    const unsigned position = static_cast<unsigned>(position_of<Keys>(a, batch, row));
    return mix(mix(position) ^ (Keys ? mix(stream + OFFSET) : stream));
}

DEVICE bool keeps(const Pairwise& a, unsigned of_query, unsigned of_key) {
    const unsigned x = (of_query ^ of_key) * 0x7feb352du;
    return static_cast<int>((x ^ x >> 15) * 0x846ca68bu >> 8) >= a.drop_threshold;
}

}  // namespace dropout
