// A formula at work on one thread: its memory, and the stages that fill it.
#pragma once

#include "matrices.h"
#include "operations.h"
#include "pairwise_plan.h"

namespace arrayattn {
namespace {

// Queries go through the kernel in blocks, side by side in the lanes of a few vectors.
template <class T>
constexpr Index kBlock = 256 / sizeof(T);
// The numbers in a full slot.
template <class T>
constexpr Index kSlot = kMostRows * kLanes<T>;

template <class T>
ARRAYATTN_INLINE Bank<T> shifted(Bank<T> x, Index by, Index step) {
    return {x.floats + by, x.ints + by, x.stride, step};
}

// `stride` numbers for each of a program's slots in one bank.
template <class T>
Bank<T> take_bank(Scratch& scratch, const Program& program, int bank, Index stride) {
    return {take<T>(scratch, program.sizes.floats[bank] * stride),
            take<Index>(scratch, program.sizes.ints[bank] * stride), stride, kLanes<T>};
}

template <class T>
class Evaluator {
public:
    const Program& program;

    Evaluator(const PairwiseCall& call, const Program& own, Scratch& scratch)
        : program(own), call_(call), run_(stages_of(own)) {
        frame_.program = &program, frame_.backward = call.cotangent.data;
        const Sizes& sizes = program.sizes;
        const int given = 1 + program.operand_count, gradients = program.gradient_count;
        const struct {
            int bank, floats, ints;
            Index stride, step;
        } layout[] = {{kHead, sizes.floats[kHead], sizes.ints[kHead], kLanes<T>, 0},
                      {kQuery, sizes.floats[kQuery], sizes.ints[kQuery], kBlock<T>, 0},
                      {kKey, sizes.floats[kKey], sizes.ints[kKey], kSlot<T>, kLanes<T>},
                      {kLag, sizes.floats[kLag], sizes.ints[kLag], kSlot<T>, kLanes<T>},
                      {kConstants, sizes.floats[kConstants], sizes.ints[kConstants], kLanes<T>, 0},
                      {kPassing, sizes.floats[kPassing], 0, kLongBundle * kLanes<T>, kLanes<T>},
                      {kTemporaries, sizes.floats[kTemporaries], sizes.ints[kTemporaries], kSlot<T>,
                       kLanes<T>},
                      {kGiven, given, given, kSlot<T>, kLanes<T>},
                      {kGradients, gradients, 0, kSlot<T>, kLanes<T>},
                      {kSums, gradients, 0, kBlock<T>, 0},
                      {kProbabilities, 1, 0, kSlot<T>, kLanes<T>}};
        Index float_count = 0, int_count = 0;
        for (const auto& x : layout)
            float_count += x.floats * x.stride, int_count += x.ints * x.stride;
        T* floats = take<T>(scratch, float_count);
        Index* ints = take<Index>(scratch, int_count);
        for (const auto& x : layout) {
            frame_.banks[x.bank] = own_[x.bank] = {floats, ints, x.stride, x.step};
            floats += x.floats * x.stride, ints += x.ints * x.stride;
        }
        for (int i = 0; i < sizes.floats[kConstants]; ++i) {
            store(slot(kConstants, i), Vec<T>(program.float_constants[i]));
        }
        for (int i = 0; i < sizes.ints[kConstants]; ++i) {
            store(own_[kConstants].ints + i * kLanes<T>, Ints<T>(program.int_constants[i]));
        }
    }

    bool has_terms(Scope scope) const {
        return program.sizes.floats[scope] + program.sizes.ints[scope] > 0;
    }
    // In the rule's own memory, whatever the stages are told to use.
    ARRAYATTN_INLINE T* slot(int bank, int number = 0) const {
        return own_[bank].floats + number * own_[bank].stride;
    }
    ARRAYATTN_INLINE Matrix<T> rows(int bank, int number = 0) const {
        return {slot(bank, number), kLanes<T>};
    }
    Bank<T> own(int bank) const { return own_[bank]; }

    ARRAYATTN_INLINE void use(int bank, Bank<T> memory) { frame_.banks[bank] = memory; }
    ARRAYATTN_INLINE void use(int bank, Matrix<T> x) { use(bank, {x.data, nullptr, 0, x.stride}); }
    // For the vector of a block's queries at `lane`.
    ARRAYATTN_INLINE void use_lane(Index lane) {
        use(kQuery, shifted(own_[kQuery], lane, 0));
        frame_.banks[kSums].floats = own_[kSums].floats + lane;
    }
    ARRAYATTN_INLINE void run(Stage stage, Index rows) const { run_(frame_, stage, rows); }

    void set_head(Index item, Index head) {
        item_ = item;
        if (head == head_) return;
        head_ = head;
        if (!has_terms(kHead)) return;
        store(own_[kGiven].ints, Ints<T>(call_.shape.width));
        give(kHead, 1, [](Index) { return 0; });
        run(kHeadStage, 1);
    }

    // The terms of `count` queries or keys, of which the ith is token(i). `norm2` is whole vectors.
    template <class Token>
    void hoist_tokens(Scope scope, Bank<T> to, Index count, const T* norm2, Token token) {
        const bool reads = scope == kQuery ? program.reads_query_norm2 : program.reads_key_norm2;
        hoist(scope, to, count, token, [&](Index first, Index i) {
            if (reads) store(slot(kGiven) + i, load(norm2 + first + i));
        });
    }

    // The terms of `count` lags. offsets(i) gives a vector of them, from the ith on.
    template <class Offsets>
    void hoist_lags(Bank<T> to, Index count, Offsets offsets) {
        Index* const given = own_[kGiven].ints;
        hoist(
            kLag, to, count, [=](Index i) { return given[i % kSlot<T>]; },
            [&](Index first, Index i) { store(given + i, offsets(first + i)); });
    }

    // Puts numbers from an operand in its slot: the ith is at(i) elements from its head's first.
    // The last one is repeated up to a whole vector.
    template <class At>
    ARRAYATTN_INLINE void gather_operand(int place, Index count, At at) const {
        const Array& x = call_.operands[place].values;
        const Index start = item_ * x.stride[0] + head_ * x.stride[1];
        const auto fill = [&](auto* to, const auto* from, auto convert) {
            for (Index i = 0; i < count; ++i) to[i] = convert(from[start + at(i)]);
            for (Index i = count; i < padded<T>(count); ++i) to[i] = to[count - 1];
        };
        const auto same = [](auto value) { return value; };
        T* const floats = slot(kGiven, 1 + place);
        const Type type = program.operands[place].type;
        if (type == kFloat) return fill(floats, static_cast<const T*>(x.data), same);
        if (type == kInt) {
            return fill(own_[kGiven].ints + (1 + place) * kSlot<T>,
                        static_cast<const Index*>(x.data), same);
        }
        fill(floats, static_cast<const char*>(x.data), [](char byte) { return T(byte != 0); });
    }

private:
    static RunStage<T> stages_of(const Program& program) {
        constexpr InstructionSet kSet = InstructionSet(ARRAYATTN_SET);
        if (!program.fingerprint) return interpret<kSet, T>;
        return find_compiled<kSet, T>(program.fingerprint)->run;
    }

    template <class Token>
    void give(Scope kind, Index count, Token token) const {
        for (int place = 0; place < program.operand_count; ++place) {
            if (program.operands[place].kind != kind) continue;
            const Index radius = call_.operands[place].radius;
            const Index step = call_.operands[place].values.stride[2];
            gather_operand(place, count, [&](Index i) {
                return step * (kind == kLag ? radius + clamp(token(i), -radius, radius) : token(i));
            });
        }
    }

    template <class Token, class GiveLeaf>
    void hoist(Scope scope, Bank<T> to, Index count, Token token, GiveLeaf give_leaf) {
        if (!has_terms(scope)) return;
        for (Index first = 0; first < count; first += kSlot<T>) {
            if (first > 0) allow_interruption();
            const Index some = smaller(count - first, kSlot<T>);
            for (Index i = 0; i < some; i += kLanes<T>) give_leaf(first, i);
            give(scope, some, [&](Index i) { return token(first + i); });
            use(scope, shifted(to, first, kLanes<T>));
            run(Stage(scope), padded<T>(some) / kLanes<T>);
        }
        use(scope, own_[scope]);
    }

    const PairwiseCall& call_;
    const RunStage<T> run_;
    Frame<T> frame_{};
    Bank<T> own_[kBanks];
    Index item_ = 0, head_ = -1;
};

}  // namespace
}  // namespace arrayattn
