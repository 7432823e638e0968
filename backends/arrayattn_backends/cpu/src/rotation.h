// Rotations by omega. Adjacent features are the real and imaginary parts of a channel.
#pragma once

#include "elementary.h"
#include "pairwise_call.h"
#include "sources.h"

namespace arrayattn {
namespace {

// 1 on real parts and -1 on imaginary parts.
template <class T>
ARRAYATTN_INLINE Vec<T> alternating() {
    return shuffle<EvenGroups<1>>(Vec<T>(1), Vec<T>(-1));
}

template <class T>
ARRAYATTN_INLINE Vec<T> swapped(Vec<T> x) {
    return shuffle<Neighbours>(x, x);
}

// A phase's cosine and sine, each in both lanes of its channel.
template <class T>
struct Angle {
    Vec<T> cosine, sine;

    ARRAYATTN_INLINE explicit Angle(const T* phase, Index offset = 0) {
#if defined(__AVX2__)
        if constexpr (!kIsDouble<T>) {
            const T* again = phase;
            asm("" : "+r"(again));  // two loads can each double their lanes, with no shuffle
            cosine = ARRAYATTN_X86(moveldup_ps)(load(phase + offset).raw);
            sine = ARRAYATTN_X86(movehdup_ps)(load(again + offset).raw);
            return;
        }
#endif
        const Vec<T> both = load(phase + offset);
        cosine = shuffle<EvenGroups<1>>(both, both), sine = shuffle<OddGroups<1>>(both, both);
    }
};

// x times the conjugate of `phase`, or with Back times `phase`.
template <bool Back, class T>
ARRAYATTN_INLINE Vec<T> rotate(Vec<T> x, const T* phase) {
    const Angle<T> by(phase);
    const Vec<T> across = rounded(swapped(x) * by.sine);
#if defined(__AVX2__)
    if constexpr (!kIsDouble<T>) {
        return Back ? ARRAYATTN_X86(fmaddsub_ps)(x.raw, by.cosine.raw, across.raw)
                    : ARRAYATTN_X86(fmsubadd_ps)(x.raw, by.cosine.raw, across.raw);
    }
#endif
    return multiply_add(x, by.cosine,
                        rounded(across * (Back ? -alternating<T>() : alternating<T>())));
}

// Whole turns are dropped in float64, so a phase is as exact far along a sequence as near zero.
template <class T>
ARRAYATTN_LOOP void compute_phases(const double* turns_per_time, double time, Index width, T* row) {
    using Exact = Vec<double>;
    const Exact quarter_for_cosines = shuffle<EvenGroups<1>>(Exact(0.25), Exact(0));
    const Exact rounder(kRounder<double>);
    for (Index c = 0; c < width; c += kLanes<T>) {
        const Vec<T> fraction = narrowed<T>([&](Index lane) {
            const Exact turns = load(turns_per_time + c + lane) * Exact(time) + quarter_for_cosines;
            return turns - ((turns + rounder) - rounder);
        });
        store(row + c, sine_of_turns(fraction));
    }
}

// Rows of exp(i omega t) for one head. The latest are remembered, because a token's query, key,
// value and output share theirs, and so do batch items with the same times.
template <class T>
struct Phases {
    Matrix<T> rows{};  // none if there is no rotation
    double *times = nullptr, *turns_per_time = nullptr;
    mutable Span counted{};  // places whose rows are known to be there, with themselves as times
    Index slots = 1, head = -1;

    Phases(const PairwiseCall& call, Scratch& scratch, Index wanted_slots) {
        if (!call.omega.data) return;
        while (slots < wanted_slots) slots *= 2;
        rows = take_matrix<T>(scratch, slots, call.shape.width);
        times = take<double>(scratch, slots), turns_per_time = take<double>(scratch, rows.stride);
    }

    void set_head(const PairwiseCall& call, Index next) {
        if (!rows.data || next == head) return;
        head = next;
        for (Index c = 0; c < rows.stride; c += 2) {
            const double omega =
                c < call.shape.width ? element<double>(call.omega, head, c / 2) : 0;
            turns_per_time[c] = turns_per_time[c + 1] = omega / kTwoPi;
        }
        for (Index slot = 0; slot < slots; ++slot) times[slot] = __builtin_nan("");
        counted = {0, 0};
    }

    // Valid until the next call.
    ARRAYATTN_INLINE const T* at(Index place, double time) const {
        const Index slot = place & (slots - 1);
        if (times[slot] != time) {
            times[slot] = time, counted = {0, 0};
            compute_phases(turns_per_time, time, rows.stride, rows[slot]);
        }
        return rows[slot];
    }
};

// How some tokens turn, if at all. Token i has the place i + shift in its document.
template <class T>
struct Turning {
    const Phases<T>* phases;
    const double* times;  // otherwise the places
    Index step, shift;

    explicit operator bool() const { return phases; }
    ARRAYATTN_INLINE const T* phase(Index i) const {
        return phases->at(i + shift, times ? times[i * step] : i + shift);
    }
    // The rows of tokens from i on. It lowers `count` to the number that lie together.
    ARRAYATTN_INLINE const T* phases_from(Index i, Index& count) const {
        const Index place = i + shift, slot = place & (phases->slots - 1);
        count = smaller(count, phases->slots - slot);
        if (times || place < phases->counted.begin || place + count > phases->counted.end) {
            for (Index j = i; j < i + count; ++j) phase(j);
            if (!times) phases->counted = {place, place + count};
        }
        return phases->rows[slot];
    }
};

// Calls use(i, token(i), number, their phases or null) for stretches of tokens that follow each
// other. There is at least one token.
template <class T, class Token, class Use>
ARRAYATTN_INLINE void for_each_stretch(Index count, Token token, const Turning<T>& turning,
                                       Use use) {
    const Index first = token(0);
    if (token(count - 1) - first != count - 1) {
        for (Index i = 0; i < count; ++i) {
            use(i, token(i), 1, turning ? turning.phase(token(i)) : nullptr);
        }
        return;
    }
    for (Index i = 0, some; i < count; i += some) {
        some = count - i;
        const T* const phases = turning ? turning.phases_from(first + i, some) : nullptr;
        use(i, first + i, some, phases);
    }
}

// Row i of `to` is row token(i) of a caller's array, times `scale`, turned.
template <class T, class Token>
ARRAYATTN_LOOP void read_rows(const Source<T>& from, Index count, Token token,
                              const Turning<T>& turning, T scale, Matrix<T> to) {
    const bool is_matrix = from.is_matrix();
    for (Index i = 0; !is_matrix && i < count; ++i) from.copy_row(token(i), to[i]);
    if (!is_matrix && !turning && scale == 1) return;
    for_each_stretch(count, token, turning, [&](Index i, Index first, Index rows, const T* phase) {
        const Matrix<T> x = is_matrix ? from.as_matrix().from(first) : to.from(i);
        const Vec<T> factor(scale);
        Index width = to.stride;
        if (x.stride == width) width *= rows, rows = 1;
        T* into = to[i];
        for (Index row = 0; row < rows; ++row, into += width) {
            const T* const source = x[row];
            if (!phase) {
                for (Index c = 0; c < width; c += kLanes<T>)
                    store(into + c, load(source + c) * factor);
                continue;
            }
            for (Index c = 0; c < width; c += kLanes<T>) {
                store(into + c, rotate<false>(load(source + c) * factor, phase + c));
            }
            phase += width;
        }
    });
}

// The way back, into a result, with scale(i). It adds to the tokens before `first_new`.
template <class T, class Token, class Scale>
ARRAYATTN_LOOP void write_rows(Matrix<T> from, Index count, Token token, const Turning<T>& turning,
                               Scale scale, const Strided<T>& to, Index first_new = 0) {
    const Index width = to.width, phase_stride = padded<T>(width);
    for_each_stretch(count, token, turning, [&](Index i, Index first, Index rows, const T* phases) {
        const auto each_vector = [&](auto put) {
            const auto each = [&](auto turn) {
                for (Index row = 0; row < rows; ++row) {
                    const Vec<T> factor(scale(i + row));
                    Index c = 0;
                    do put(first + row, c, turn(load(from[i + row] + c) * factor, row, c));
                    while ((c += kLanes<T>) < width);
                }
            };
            if (!phases) return each([](Vec<T> x, Index, Index) { return x; });
            each([&](Vec<T> x, Index row, Index c) {
                return rotate<true>(x, phases + row * phase_stride + c);
            });
        };
        const Matrix<T> whole = to.as_matrix();
        if (to.is_matrix() && first >= first_new) {
            each_vector([=](Index row, Index c, Vec<T> x) { store(whole[row] + c, x); });
        } else {
            each_vector([=](Index row, Index c, Vec<T> x) {
                to.set(row, c, row < first_new ? to.get(row, c) + x : x);
            });
        }
    });
}

// A scale that is the same for all rows.
template <class T>
struct Always {
    T factor;
    ARRAYATTN_INLINE T operator()(Index) const { return factor; }
};

// Tokens for the two functions above, in rising order.
struct InOrder {
    Index first;
    ARRAYATTN_INLINE Index operator()(Index i) const { return first + i; }
};
struct Listed {
    const Index* tokens;
    ARRAYATTN_INLINE Index operator()(Index i) const { return tokens[i]; }
};

}  // namespace
}  // namespace arrayattn
