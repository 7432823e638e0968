// The interpreter's cheap operations. A bundle of rows goes through a run of them in registers.
#pragma once

#include "evaluator.h"

#define ARRAYATTN_WHOLE_BUNDLE _Pragma("GCC unroll 24")

namespace arrayattn {
namespace {

template <class T>
ARRAYATTN_INLINE Truth<T> truth(Vec<T> x) {
    return op::not_equal(x, Vec<T>(0));
}
template <class T>
ARRAYATTN_INLINE Vec<T> as_number(Truth<T> x) {
    return op::where(x, Vec<T>(1), Vec<T>(0));
}

// What becomes of the held value h. A jump lies between two of these, so each rounds by itself and
// both passes get the same bits for a logit.
template <Op kOp, class V>
ARRAYATTN_INLINE V changed(V h, V a, V b) {
    if (kOp == kNegative) return -h;
    if (kOp == kAbs) return op::abs(h);
    if (kOp == kSqrt) return op::sqrt(h);
    if (kOp == kNonnegative) return op::nonnegative(h);
    if (kOp == kLogicalNot) return as_number(op::equal(h, V(0)));
    if (kOp == kLoad) return a;
    if (kOp == kAdd) return h + a;
    if (kOp == kSubtract) return h - a;
    if (kOp == kSubtractFrom) return a - h;
    if (kOp == kMultiply) return h * a;
    if (kOp == kDivide) return h / a;
    if (kOp == kDivideInto) return a / h;
    if (kOp == kMaximum) return op::maximum(h, a);
    if (kOp == kMinimum) return op::minimum(h, a);
    if (kOp == kLess) return as_number(op::less(h, a));
    if (kOp == kLessEqual) return as_number(op::less_equal(h, a));
    if (kOp == kEqual) return as_number(op::equal(h, a));
    if (kOp == kNotEqual) return as_number(op::not_equal(h, a));
    if (kOp == kLogicalAnd) return as_number(op::logical_and(truth(h), truth(a)));
    if (kOp == kLogicalOr) return as_number(op::logical_or(truth(h), truth(a)));
    if (kOp == kKeepWhere) return op::where(truth(a), h, V(0));
    if (kOp == kKeepUnless) return op::where(truth(a), V(0), h);
    if (kOp == kWhere) return op::where(truth(a), h, b);
    if (kOp == kUnless) return op::where(truth(a), b, h);
    return op::multiply_add(h, a, b);
}

template <int kRows, class T>
class Bundle {
public:
    ARRAYATTN_INLINE Bundle(const Frame<T>& frame, Index first) : frame_(frame), first_(first) {
        ARRAYATTN_WHOLE_BUNDLE
        for (int i = 0; i < kRows; ++i) held_[i] = V(0);
    }

    // Whether there is code for this layout, and the slot has it now. Lags do not slide over a gap
    // in the keys, and a few queries have no tile.
    template <Op kOp, Layout kLayout>
    ARRAYATTN_INLINE bool suits(const Instruction& x) const {
        if (kLayout == kAny) return true;
        if (kRows < kLongBundle || (kOp != kStore && (kOp < kLoad || kOp >= kWhere))) return false;
        const Index step = frame_.banks[(kOp == kStore ? x.to : x.from[0]).bank].step;
        return kLayout == kSliding ? step == -1 : kLayout != kInTile || step == kBlock<T>;
    }

    template <Op kOp, Layout kLayout>
    ARRAYATTN_INLINE void execute(const Instruction& x) {
        if constexpr (kOp == kStore) {
            const Matrix<T> to = rows<kLayout>(x.to);
            ARRAYATTN_WHOLE_BUNDLE
            for (int i = 0; i < kRows; ++i) store(to[i], held_[i]);
        } else if constexpr (kOp == kAccumulate) {
            V sums[] = {V(0), V(0), V(0)};
            ARRAYATTN_WHOLE_BUNDLE
            for (int i = 0; i < kRows; ++i) sums[i % 3] = i < 3 ? held_[i] : sums[i % 3] + held_[i];
            add_to(rows<kOneRow>(x.to)[0], sums[0] + sums[1] + sums[2]);
        } else if constexpr (kOp == kKeepLive) {
            if (has_hidden_pairs()) change<kKeepWhere, kPacked>({kProbabilities, 0}, {});
        } else {
            change<kOp, kLayout>(x.from[0], x.from[1]);
        }
    }

private:
    using V = Vec<T>;

    template <Layout kLayout>
    ARRAYATTN_INLINE Matrix<T> rows(Place place) const {
        Matrix<T> found = located<kLayout>(place);
        asm("" : "+r"(found.data));  // or GCC works out each row's offset beforehand, and spills it
        return found;
    }

    // A step that is known spares the sums of addresses, which would take as long as the work.
    template <Layout kLayout>
    ARRAYATTN_INLINE Matrix<T> located(Place place) const {
        constexpr Index kRow = kLanes<T>;
        T* const floats = frame_.banks[kLayout == kOneBundle ? kPassing : place.bank].floats;
        if (kLayout == kOneBundle) return {floats + place.slot * kLongBundle * kRow, kRow};
        if (kLayout == kPacked) return {floats + place.slot * kSlot<T> + first_ * kRow, kRow};
        if (kLayout == kSliding) return {floats + place.slot * kSlot<T> - first_, -1};
        if (kLayout == kInTile) return {floats + first_ * kBlock<T>, kBlock<T>};
        const Bank<T>& bank = frame_.banks[place.bank];
        T* const slot = floats + place.slot * bank.stride;
        if (kLayout == kOneRow) return {slot, 0};
        return {slot + (place.bank == kPassing ? 0 : first_ * bank.step), bank.step};
    }

    template <Op kOp, Layout kLayout>
    ARRAYATTN_INLINE void change(Place first, Place second) {
        const Matrix<T> a = rows<kLayout>(first), b = rows<kAny>(second);
        ARRAYATTN_WHOLE_BUNDLE
        for (int i = 0; i < kRows; ++i) {
            const V h = held_[i];
            held_[i] = changed<kOp>(h, kOp < kLoad ? h : load(a[i]), kOp < kWhere ? h : load(b[i]));
        }
    }

    // Every gradient asks, and in most bundles the answer is no.
    ARRAYATTN_INLINE bool has_hidden_pairs() {
        if (!has_looked_) {
            const Matrix<T> probabilities = rows<kPacked>({kProbabilities, 0});
            V live(1);
            ARRAYATTN_WHOLE_BUNDLE
            for (int i = 0; i < kRows; ++i)
                live = rounded(unless_zero(load(probabilities[i]), live));
            has_looked_ = true, has_hidden_pairs_ = any_lane(live.raw == 0);
        }
        return has_hidden_pairs_;
    }

    const Frame<T>& frame_;
    const Index first_;
    bool has_looked_ = false, has_hidden_pairs_ = false;
    V held_[kRows];
};

// Each operation has code for each layout, and jumps straight to the next one's. With a `switch`,
// the registers would save no time. Both lists are in the order of their enum.
// clang-format off
#define ARRAYATTN_OPS(X)                                                                        \
    X(kStore) X(kAccumulate) X(kKeepLive) X(kNegative) X(kAbs) X(kSqrt) X(kNonnegative)         \
    X(kLogicalNot) X(kLoad) X(kAdd) X(kSubtract) X(kSubtractFrom) X(kMultiply) X(kDivide)       \
    X(kDivideInto) X(kMaximum) X(kMinimum) X(kLess) X(kLessEqual) X(kEqual) X(kNotEqual)        \
    X(kLogicalAnd) X(kLogicalOr) X(kKeepWhere) X(kKeepUnless) X(kWhere) X(kUnless) X(kMultiplyAdd)
#define ARRAYATTN_LAYOUTS(X, op) \
    X(op, kOneBundle) X(op, kPacked) X(op, kOneRow) X(op, kSliding) X(op, kInTile) X(op, kAny)
#define ARRAYATTN_LABEL(op, layout) &&op##layout,
#define ARRAYATTN_LABELS(op) ARRAYATTN_LAYOUTS(ARRAYATTN_LABEL, op)
#define ARRAYATTN_HANDLER(op, layout)                             \
    op##layout:                                                   \
        if (!bundle.template suits<op, layout>(*x)) goto op##kAny; \
        bundle.template execute<op, layout>(*x);                   \
        goto *kLabels[(++x)->label];
#define ARRAYATTN_HANDLERS(op) ARRAYATTN_LAYOUTS(ARRAYATTN_HANDLER, op)

// Gives the instruction after the run.
template <int kRows, class T>
ARRAYATTN_LOOP const Instruction* run_bundles(const Frame<T>& frame, const Instruction* run,
                                             Index first, Index end) {
    static const void* const kLabels[] = {ARRAYATTN_OPS(ARRAYATTN_LABELS) &&finished};
    static_assert(sizeof kLabels / sizeof *kLabels == kEndOfRun + 1);
    const Instruction* x = run;
    for (; first < end; first += kRows) {
        Bundle<kRows, T> bundle(frame, first);
        goto *kLabels[(x = run)->label];
        ARRAYATTN_OPS(ARRAYATTN_HANDLERS)
    finished:;
    }
    return x;
}
// clang-format on

template <class T>
const Instruction* run_in_bundles(const Frame<T>& frame, const Instruction* run, Index rows) {
    const Index long_end = rows - rows % kLongBundle, short_end = rows - rows % 4;
    const Instruction* next = nullptr;
    if (long_end > 0) next = run_bundles<kLongBundle>(frame, run, 0, long_end);
    if (short_end > long_end) next = run_bundles<4>(frame, run, long_end, short_end);
    return rows > short_end ? run_bundles<1>(frame, run, short_end, rows) : next;
}

}  // namespace
}  // namespace arrayattn
