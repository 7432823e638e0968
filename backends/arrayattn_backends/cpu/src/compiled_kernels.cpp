// Runs our own formulas from their generated source.
#include "program.h"

#ifdef ARRAYATTN_SET_EXISTS
#include "operations.h"

namespace arrayattn {
namespace {

#define RULE_FUNCTION static ARRAYATTN_INLINE
#define RULE_CONTEXT At&
#define RULE_INFINITY kInfinity
#define RULE_NAN kNan

// What generated source reads and writes, for the rows from `row` on that fill a V.
template <class Formula, class V, Stage kStage, bool kWantsAll, class T = typename V::Scalar>
class Context {
public:
    using Float = V;
    using Int = Ints<T>;

    Index row = 0;

    ARRAYATTN_INLINE Context(const Frame<T>& frame, unsigned wanted)
        : frame_(frame), wanted_(wanted) {
        ARRAYATTN_UNROLL
        for (V& sum : sums_) sum = V(0);
    }

    ARRAYATTN_INLINE bool backward() const { return frame_.backward; }
    ARRAYATTN_INLINE bool wants(int n) const { return kWantsAll || (wanted_ >> n & 1); }

    ARRAYATTN_INLINE Int width() const { return get_int(kGiven, 0); }
    ARRAYATTN_INLINE Int offset() const { return get_int(kGiven, 0); }
    ARRAYATTN_INLINE V query_norm2() const { return get(kGiven, 0); }
    ARRAYATTN_INLINE V key_norm2() const { return get(kGiven, 0); }
    ARRAYATTN_INLINE V time_lag() const { return get(kGiven, 0); }
    ARRAYATTN_INLINE V operand_float(int place) const { return get(kGiven, 1 + place); }
    ARRAYATTN_INLINE Int operand_int(int place) const { return get_int(kGiven, 1 + place); }
    ARRAYATTN_INLINE V head_float(int slot) const { return get(kHead, slot); }
    ARRAYATTN_INLINE Int head_int(int slot) const { return get_int(kHead, slot); }
    ARRAYATTN_INLINE V query_float(int slot) const { return get(kQuery, slot); }
    ARRAYATTN_INLINE V key_float(int slot) const { return get(kKey, slot); }
    ARRAYATTN_INLINE V lag_float(int slot) const { return get(kLag, slot); }
    ARRAYATTN_INLINE V kept(int n) const { return get(kTemporaries, n); }
    ARRAYATTN_INLINE V dot() const { return get(kDots, 0); }
    ARRAYATTN_INLINE V probability() const { return get(kProbabilities, 0); }
    ARRAYATTN_INLINE V d_weight() const { return get(kDWeights, 0); }
    ARRAYATTN_INLINE V mean() const { return get(kMeans, 0); }

    ARRAYATTN_INLINE void set_float(int slot, V x) const { set(kStage, slot, x); }
    ARRAYATTN_INLINE void set_int(int slot, Int x) const {
        store(frame_.banks[kStage].ints + start(kStage, slot, row), x);
    }
    ARRAYATTN_INLINE void keep(int n, V x) const { set(kTemporaries, n, x); }
    // These two take the place of inputs that a later statement may read, so they wait.
    ARRAYATTN_INLINE void set_weight(V x) { weight_ = x; }
    ARRAYATTN_INLINE void set_d_dot(V x) { d_dot_ = x; }
    ARRAYATTN_INLINE void add_head(int n, V x) { sums_[n] = sums_[n] + x; }
    ARRAYATTN_INLINE void add_query(int n, V x) { sums_[n] = sums_[n] + x; }
    ARRAYATTN_INLINE void add_key(int n, V x) const { set(kGradients, n, x); }
    ARRAYATTN_INLINE void add_lag(int n, V x) const { set(kGradients, n, x); }
    ARRAYATTN_INLINE void add_pair(int n, V x) const { set(kGradients, n, x); }
    ARRAYATTN_INLINE void add_time_lag(int n, V x) const { set(kGradients, n, x); }

    ARRAYATTN_INLINE void step() {
        if constexpr (kStage == kHeadStage) Formula::head(*this);
        if constexpr (kStage == kQueryStage) Formula::query(*this);
        if constexpr (kStage == kKeyStage) Formula::key(*this);
        if constexpr (kStage == kLagStage) Formula::lag(*this);
        if constexpr (kStage == kLogit) set(kProbabilities, 0, Formula::logit(*this));
        if constexpr (kStage == kWeight) set(kDots, 0, Formula::weight(*this));
        if constexpr (kStage == kPull) {
            Formula::pull(*this);
            set(kDots, 0, weight_), set(kDWeights, 0, d_dot_);
        }
    }
    ARRAYATTN_INLINE void add_sums() const {
        ARRAYATTN_UNROLL
        for (int n = 0; n < Formula::kGradients; ++n) {
            add_to(frame_.banks[kSums].floats + start(kSums, n, 0), fold<Sum>(sums_[n]));
        }
    }

private:
    // The layouts that `Evaluator` never changes are spelled out, which saves registers.
    static constexpr bool is_one_row(int bank) {
        return bank == kHead || bank == kMeans || (bank == kQuery && kStage != kQueryStage);
    }
    ARRAYATTN_INLINE Index start(int bank, int slot, Index i) const {
        const bool is_table = kStage < kLogit && bank == kStage;
        const Bank<T>& x = frame_.banks[bank];
        if (bank == kHead) return slot * kLanes<T>;
        if (is_one_row(bank)) return slot * x.stride;
        if (bank == kLag && !is_table) return slot * kMostRows * kLanes<T> + i * x.step;
        if (is_table || bank == kSums || bank == kDots || bank == kDWeights) {
            return slot * x.stride + i * x.step;
        }
        return (slot * kMostRows + i) * kLanes<T>;
    }
    ARRAYATTN_INLINE V get(int bank, int slot) const {
        return gather<V>(
            row, [&](Index i) { return load(frame_.banks[bank].floats + start(bank, slot, i)); });
    }
    ARRAYATTN_INLINE Int get_int(int bank, int slot) const {
        return Int::from(frame_.banks[bank].ints + start(bank, slot, row));
    }
    ARRAYATTN_INLINE void set(int bank, int slot, V x) const {
        scatter(row, x, [&](Index i, Vec<T> one) {
            store(frame_.banks[bank].floats + start(bank, slot, i), one);
        });
    }

    const Frame<T>& frame_;
    const unsigned wanted_;
    V sums_[Formula::kGradients + 1], weight_, d_dot_;
};

template <class Formula, class V, Stage kStage, bool kWantsAll = false, class T>
ARRAYATTN_LOOP void run_rows(const Frame<T>& frame, Index rows, unsigned wanted = 0) {
    Context<Formula, V, kStage, kWantsAll> at(frame, wanted);
    for (; at.row < rows; at.row += V::kCount) at.step();
    if constexpr (kStage == kPull) at.add_sums();
}

template <class Formula, class T>
void pull(const Frame<T>& frame, Index rows) {
    unsigned wanted = 0;
    for (int n = 0; n < Formula::kGradients; ++n) {
        wanted |= unsigned(frame.program->gradients[n].of != kUnwanted) << n;
    }
    // A test for each of many gradients would slow the loop.
    if constexpr (Formula::kGradients > 2 && !kIsDouble<T>) {
        const bool is_all = wanted + 1 == 1u << Formula::kGradients;
        if (is_all) return run_rows<Formula, Vec<T>, kPull, true>(frame, rows);
    }
    run_rows<Formula, Vec<T>, kPull>(frame, rows, wanted);
}

template <class Formula, class T>
void run(const Frame<T>& frame, Stage stage, Index rows) {
    using V = Vec<T>;
    static_assert(kRowsTogether == 4);
    if (stage == kLogit) return run_rows<Formula, Two<Two<V>>, kLogit>(frame, rows);
    if (stage == kWeight) return run_rows<Formula, V, kWeight>(frame, rows);
    if (stage == kPull) return pull<Formula>(frame, rows);
    if (stage == kHeadStage) return run_rows<Formula, V, kHeadStage>(frame, rows);
    if (stage == kQueryStage) return run_rows<Formula, V, kQueryStage>(frame, rows);
    if (stage == kKeyStage) return run_rows<Formula, V, kKeyStage>(frame, rows);
    run_rows<Formula, V, kLagStage>(frame, rows);
}

template <class F, class T>
constexpr CompiledFormula<T> compiled(Index fingerprint, int operands) {
    const Sizes forward{
        {F::kForwardHeadFloats, F::kForwardQueryFloats, F::kForwardKeyFloats, F::kForwardLagFloats,
         0, 0, F::kKept},
        {F::kForwardHeadInts, F::kForwardQueryInts, F::kForwardKeyInts, F::kForwardLagInts}};
    const Sizes backward{
        {F::kHeadFloats, F::kQueryFloats, F::kKeyFloats, F::kLagFloats, 0, 0, F::kKept},
        {F::kHeadInts, F::kQueryInts, F::kKeyInts, F::kLagInts}};
    return {fingerprint, operands, F::kGradients, forward, backward, run<F, T>};
}

#include "generated/formulas.h"

}  // namespace

template <InstructionSet, class T>
const CompiledFormula<T>* find_compiled(Index fingerprint) {
    for (const CompiledFormula<T>& formula : kCompiled<T>) {
        if (formula.fingerprint == fingerprint) return &formula;
    }
    return nullptr;
}

template const CompiledFormula<float>* find_compiled<InstructionSet(ARRAYATTN_SET), float>(Index);
template const CompiledFormula<double>* find_compiled<InstructionSet(ARRAYATTN_SET), double>(Index);

}  // namespace arrayattn
#endif
