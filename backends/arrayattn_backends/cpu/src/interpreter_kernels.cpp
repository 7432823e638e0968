// Runs any formula's program: cheap operations in bundles, and the others on all the rows at once.
#include "program.h"

#ifdef ARRAYATTN_SET_EXISTS
#include "bundles.h"

namespace arrayattn {
namespace {

// Walks down the rows of one slot, which holds X: Vec, Truth or Ints.
template <class T, class X>
class Cursor {
public:
    ARRAYATTN_INLINE Cursor(const Frame<T>& frame, Place place) {
        const Bank<T>& bank = frame.banks[place.bank];
        if constexpr (kIsInt) at_ = bank.ints + place.slot * bank.stride;
        if constexpr (!kIsInt) at_ = bank.floats + place.slot * bank.stride;
        step_ = bank.step;
    }
    ARRAYATTN_INLINE X read() {
        const auto* const row = advance();
        if constexpr (kIsInt) return X::from(row);
        if constexpr (kIsTruth) return truth(load(row));
        if constexpr (!kIsInt && !kIsTruth) return load(row);
    }
    ARRAYATTN_INLINE void write(X x) {
        if constexpr (kIsTruth) store(advance(), as_number(x));
        if constexpr (!kIsTruth) store(advance(), x);
    }

private:
    static constexpr bool kIsInt = std::is_same_v<X, Ints<T>>,
                          kIsTruth = std::is_same_v<X, Truth<T>>;

    ARRAYATTN_INLINE auto* advance() { return (at_ += step_) - step_; }

    std::conditional_t<kIsInt, Index, T>* at_;
    Index step_;
};

template <class Function, class To, class... From>
ARRAYATTN_INLINE void each_row(Index rows, Function function, To to, From... from) {
    for (; rows > 0; --rows) to.write(function(from.read()...));
}

template <class... X, class T, class Function, std::size_t... N>
ARRAYATTN_LOOP void apply(const Frame<T>& frame, const Instruction& x, Index rows,
                          Function function, std::index_sequence<N...>) {
    each_row(rows, function, Cursor<T, decltype(function(X()...))>(frame, x.to),
             Cursor<T, X>(frame, x.from[N])...);
}

template <class T>
void execute(const Frame<T>& frame, const Instruction& x, Index rows) {
    using F = Vec<T>;
    using I = Ints<T>;
    using B = Truth<T>;
// The arguments `a` have the types that follow the value.
#define ARRAYATTN_CASE(code, value, ...)                     \
    case code:                                               \
        return apply<__VA_ARGS__>(                           \
            frame, x, rows, [](auto... a) { return value; }, \
            std::index_sequence_for<__VA_ARGS__>());
    switch (x.op) {
        ARRAYATTN_CASE(kFloor, op::floor(a...), F)
        ARRAYATTN_CASE(kExp, op::exp(a...), F)
        ARRAYATTN_CASE(kExpm1, op::expm1(a...), F)
        ARRAYATTN_CASE(kLog, op::log(a...), F)
        ARRAYATTN_CASE(kLog1p, op::log1p(a...), F)
        ARRAYATTN_CASE(kSin, op::sin(a...), F)
        ARRAYATTN_CASE(kCos, op::cos(a...), F)
        ARRAYATTN_CASE(kTanh, op::tanh(a...), F)
        ARRAYATTN_CASE(kRemainder, op::remainder(a...), F, F)
        ARRAYATTN_CASE(kPow, op::pow(a...), F, F)
        ARRAYATTN_CASE(kLogaddexp, op::logaddexp(a...), F, F)
        ARRAYATTN_CASE(kToFloat, op::to_float(a...), I)
        ARRAYATTN_CASE(kIntLess, op::less(a...), I, I)
        ARRAYATTN_CASE(kIntLessEqual, op::less_equal(a...), I, I)
        ARRAYATTN_CASE(kIntEqual, op::equal(a...), I, I)
        ARRAYATTN_CASE(kIntNotEqual, op::not_equal(a...), I, I)
        ARRAYATTN_CASE(kIntCopy, (a, ...), I)
        ARRAYATTN_CASE(kIntNegative, (-a, ...), I)
        ARRAYATTN_CASE(kIntAbs, op::abs(a...), I)
        ARRAYATTN_CASE(kIntInvert, op::bitwise_invert(a...), I)
        ARRAYATTN_CASE(kIntAdd, (a + ...), I, I)
        ARRAYATTN_CASE(kIntSubtract, (a - ...), I, I)
        ARRAYATTN_CASE(kIntMultiply, (a * ...), I, I)
        ARRAYATTN_CASE(kIntFloorDivide, op::floor_divide(a...), I, I)
        ARRAYATTN_CASE(kIntRemainder, op::remainder(a...), I, I)
        ARRAYATTN_CASE(kIntMaximum, op::maximum(a...), I, I)
        ARRAYATTN_CASE(kIntMinimum, op::minimum(a...), I, I)
        ARRAYATTN_CASE(kIntAnd, op::bitwise_and(a...), I, I)
        ARRAYATTN_CASE(kIntOr, op::bitwise_or(a...), I, I)
        ARRAYATTN_CASE(kIntWhere, op::where(a...), B, I, I)
        default:
            return;
    }
}

}  // namespace

template <InstructionSet, class T>
void run_instructions(const Frame<T>& frame, const Instruction* x, Index rows) {
    while (rows > 0 && x->op != kEndOfStage) {
        if (x->op < kFloor) {
            x = run_in_bundles(frame, x, rows);
        } else {
            execute(frame, *x++, rows);
        }
    }
}

template <InstructionSet kSet, class T>
void interpret(const Frame<T>& frame, Stage stage, Index rows) {
    run_instructions<kSet>(frame, frame.program->stages[stage], rows);
}

constexpr InstructionSet kOwnSet = InstructionSet(ARRAYATTN_SET);
template void interpret<kOwnSet>(const Frame<float>&, Stage, Index);
template void interpret<kOwnSet>(const Frame<double>&, Stage, Index);
template void run_instructions<kOwnSet>(const Frame<float>&, const Instruction*, Index);
template void run_instructions<kOwnSet>(const Frame<double>&, const Instruction*, Index);

}  // namespace arrayattn
#endif
