// A recurrence's formulas on one chunk: all that happens before and after the step on the state.
#pragma once

#include "functions.h"
#include "polynomials.h"
#include "recurrent_memory.h"
#include "sources.h"

namespace arrayattn {
namespace {

// x, with `filler` in the lanes past the width.
template <class T>
ARRAYATTN_INLINE Vec<T> within(Vec<T> x, Index features_left, double filler) {
    return select(lane_numbers<T>() < Vec<T>(features_left), x, Vec<T>(filler));
}

// Whether any of these rows of a panel is not zero.
template <class T>
ARRAYATTN_INLINE bool any_nonzero(const T* rows, Index begin, Index end) {
    using Words = typename Vec<T>::Words;
    Words bits{};
    for (Index t = begin; t < end; ++t) bits |= (Words)load(rows + t * kLanes<T>).raw;
    return any_lane(bits != 0);
}

template <class T>
class Actions {
public:
    Actions(const RecurrentCall& call, const StepProgram& program, Upcoming& upcoming,
            Scratch& scratch)
        : call_(call),
          program_(program),
          upcoming_(upcoming),
          widths_{1, call.width, call.value_width},
          terms_(take<Term<T>>(scratch, program.order + 2)),
          moments_(take<V>(scratch, program.order + 1)) {
        terms_[0] = terms_[program.order + 1] = {};
        for (int n = 0; n < program.order; ++n) {
            const double* const step = program.basis + 3 * n;
            terms_[n + 1] = {T(step[0]), T(step[1]), T(step[2])};
        }
        const int* const sizes = program.sizes.floats;
        const Index heads = 2 + program.head_value_count, row = kLanes<T>;
        const struct {
            int bank;
            Index slots, stride, step;
        } layout[] = {{kHead, heads, row, 0},
                      {kConstants, sizes[kConstants], row, 0},
                      {kPassing, sizes[kPassing], kLongBundle * row, row},
                      {kTemporaries, sizes[kTemporaries], kSlot, row}};
        Index size = 0;
        for (const auto& x : layout) size += x.slots * x.stride;
        T* memory = take<T>(scratch, size);
        for (const auto& x : layout) {
            frame_.banks[x.bank] = {memory, nullptr, x.stride, x.step};
            memory += x.slots * x.stride;
        }
        frame_.banks[kKey] = frame_.banks[kGiven] = {nullptr, nullptr, kSlot, row};
        for (int i = 0; i < sizes[kConstants]; ++i) set(kConstants, i, program.constants[i]);
        set(kHead, 0, call.width), set(kHead, 1, call.value_width);
    }

    void run(Workspace<T>& work, int side) {
        set_head(work.head->number);
        for (int n = 0; n < program_.action_count[side]; ++n) act(work, program_.actions[side][n]);
    }

    // This thread's columns of a value like v, to rows that outlast the chunk.
    static void keep(const Workspace<T>& work, Slot<T> from, Matrix<T> to) {
        const Index first = work.head->first_panel(), panels = work.head->end_panel() - first;
        copy<false>(to.from(0, first * kLanes<T>), {from.at(first, 0), from.stride},
                    work.chunk.count, panels * kLanes<T>);
    }
    void restore(const Workspace<T>& work, Matrix<T> from, Slot<T> to) const {
        copy<true>(from, to, work.chunk.count, call_.value_width);
    }

private:
    using V = Vec<T>;
    static constexpr Index kSlot = Workspace<T>::kSlot;
    static constexpr Index kLinesAPanel = kVectorBytes / 8;  // asked for while it is computed

    void set(int bank, int slot, double value) {
        store(frame_.banks[bank].floats + slot * kLanes<T>, V(value));
    }

    static T number(const RecurrentInput& x, Index i, Index j, Index k = 0, Index l = 0) {
        const Index last = l * x.values.stride[3];
        if (x.is_bool) return (&element<unsigned char>(x.values, i, j, k))[last] != 0;
        return (&element<T>(x.values, i, j, k))[last];
    }

    void set_head(Index head) {
        if (head == head_) return;
        head_ = head;
        for (int n = 0; n < program_.head_value_count; ++n) {
            const RecurrentInput& x = call_.inputs[program_.head_values[n].place];
            set(kHead, 2 + n, number(x, head / x.group, program_.head_values[n].entry));
        }
    }

    void act(Workspace<T>& work, const Action& x) {
        const Index width = widths_[x.axis], count = work.chunk.count;
        const Head<T>& head = *work.head;
        const auto slot = [&](int number) { return work.slot(x.axis, number); };
        const auto kept = [&](int n) {
            return head.records.kept.from(n * call_.tokens + work.chunk.begin);
        };
        switch (x.kind) {
            case kCompute:
                frame_.banks[kGiven].floats = work.banks[kToken].data;
                for (Index panel = 0; panel < panels_of<T>(width); ++panel) {
                    frame_.banks[kKey].floats = slot(0).at(panel, 0);
                    run_instructions<InstructionSet(ARRAYATTN_SET)>(
                        frame_, program_.instructions + x.from, count);
                }
                return;
            case kCompiled:
                for (Index panel = 0; panel < panels_of<T>(width); ++panel) {
                    T* rows[kMostPlaces];
                    for (int n = 0; n < x.with; ++n) {
                        const Place place = program_.places[x.to + n];
                        rows[n] = work.slot(Axis(place.bank), place.slot).at(panel, 0);
                    }
                    upcoming_.ask(kLinesAPanel);
                    compiled_runs<InstructionSet(ARRAYATTN_SET), T>()[x.from].run(rows, count);
                }
                return;
            case kSeries:
            case kSeriesSlope:
            case kSeriesMoments:
                return run_series(work, x, width);
            case kLoadOperand:
                return load_operand(work, call_.inputs[x.from], width, slot(x.to));
            case kLoadCotangent:
                return load_rows(work, {call_.cotangent, head.item, head.number, width},
                                 slot(x.to));
            case kRestore:
                return restore(work, kept(x.from), slot(x.to));
            case kKeep:
                return keep(work, slot(x.from), kept(x.to));
            case kStoreOutput:
                return store_rows(work, slot(x.from), call_.out, head.first_panel(),
                                  smaller(width, head.end_panel() * kLanes<T>));
            case kStoreGradient:
                return store_rows(work, slot(x.from), call_.inputs[x.to].gradient, 0, width);
            case kAddToHead:
                work.head_sums[x.to] += total_of(slot(x.from), count, width);
                return;
            case kSum:
                return across<Sum>(slot(x.from), count, width, 0, work.slot(kToken, x.to));
            case kLargest:
                return across<Maximum>(slot(x.from), count, width, -kInfinity,
                                       work.slot(kToken, x.to));
            default:
                return scan(work, x);
        }
    }

    void load_operand(const Workspace<T>& work, const RecurrentInput& x, Index width, Slot<T> to) {
        const Index item = work.head->item, head = work.head->number / x.group;
        if (x.kind != kToken && !x.is_bool)
            return load_rows(work, {x.values, item, head, width}, to);
        for (Index t = 0; t < work.chunk.count; ++t) {
            if (x.kind == kToken) store(to.at(0, t), V(number(x, item, head, work.tokens[t])));
            for (Index c = 0; x.kind != kToken && c < padded<T>(width); ++c) {
                to.at(c / kLanes<T>, t)[c % kLanes<T>] =
                    c < width ? number(x, item, head, work.tokens[t], c) : 0;
            }
        }
    }

    static ARRAYATTN_LOOP void load_rows(const Workspace<T>& work, Source<T> from, Slot<T> to) {
        const Chunk& chunk = work.chunk;
        if (from.is_matrix() && chunk.count == chunk.end - chunk.begin) {
            return copy<true>(from.as_matrix().from(chunk.begin), to, chunk.count, from.width);
        }
        for (Index t = 0; t < chunk.count; ++t)
            from.copy_row(work.tokens[t], to.at(0, t), to.stride);
    }

    // The features from a panel up to `end`. Masked tokens get zeros.
    static ARRAYATTN_LOOP void store_rows(const Workspace<T>& work, Slot<T> from, const Array& x,
                                          Index panel, Index end) {
        const Chunk& chunk = work.chunk;
        const Index width = end - panel * kLanes<T>, whole = width / kLanes<T>;
        const Matrix<T> rows{&element<T>(x, work.head->item, work.head->number) + panel * kLanes<T>,
                             x.stride[2]};
        from.data = from.at(panel, 0);
        if (chunk.count < chunk.end - chunk.begin) {
            for (Index t = chunk.begin; t < chunk.end; ++t)
                std::memset(rows[t], 0, width * sizeof(T));
        } else if (width % kLanes<T> == 0) {
            return copy<false>(rows.from(chunk.begin), from, chunk.count, width);
        }
        for (Index t = 0; t < chunk.count; ++t) {
            T* const row = rows[work.tokens[t]];
            for (Index p = 0; p < whole; ++p) store(row + p * kLanes<T>, load(from.at(p, t)));
            if (width % kLanes<T>)
                store_first(row + whole * kLanes<T>, width % kLanes<T>, load(from.at(whole, t)));
        }
    }

    template <bool kToSlot>
    static ARRAYATTN_LOOP void copy(Matrix<T> rows, Slot<T> slot, Index count, Index width) {
        // Four rows at a time, which keeps the caller's memory in order and the loops long.
        const auto move = [&](auto v, Index t) {
            using Rows = decltype(v);
            for (Index p = 0, c = 0; c < width; ++p, c += kLanes<T>) {
                const Matrix<T> own{slot.at(p, 0), kLanes<T>};
                kToSlot ? own.set(t, 0, rows.template get<Rows>(t, c))
                        : rows.set(t, c, own.template get<Rows>(t));
            }
        };
        sweep<Two<Two<V>>>(0, count, move);
    }

    static ARRAYATTN_LOOP double total_of(Slot<T> x, Index count, Index width) {
        V total(0);
        for (Index p = 0; p < panels_of<T>(width); ++p) {
            V sums[] = {V(0), V(0), V(0), V(0)};
            Index t = 0;
            for (; t + 4 <= count; t += 4) {
                ARRAYATTN_UNROLL
                for (int i = 0; i < 4; ++i) sums[i] = sums[i] + load(x.at(p, t + i));
            }
            for (; t < count; ++t) sums[0] = sums[0] + load(x.at(p, t));
            const V sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
            total = total + within(sum, width - p * kLanes<T>, 0);
        }
        return reduce<Sum>(total);
    }

    template <class Op>
    static ARRAYATTN_LOOP void across(Slot<T> x, Index count, Index width, double neutral,
                                      Slot<T> to) {
        const Index last = panels_of<T>(width) - 1;
        for (Index first = 0; first < count; first += kLanes<T>) {
            // Rows past the count hold anything, and stay in their own lanes.
            V rows[kLanes<T>];
            ARRAYATTN_UNROLL
            for (int l = 0; l < kLanes<T>; ++l) {
                rows[l] = within(load(x.at(last, first + l)), width - last * kLanes<T>, neutral);
            }
            for (Index p = 0; p < last; ++p) {
                ARRAYATTN_UNROLL
                for (int l = 0; l < kLanes<T>; ++l)
                    rows[l] = Op()(rows[l], load(x.at(p, first + l)));
            }
            T found[kLanes<T>];
            store(found, reduce_each<Op, kLanes<T>>(rows));
            asm("" : "+m"(found));  // a load spreads a number for less than a shuffle does
            ARRAYATTN_UNROLL
            for (int l = 0; l < kLanes<T>; ++l) store(to.at(0, first + l), V(found[l]));
        }
    }

    ARRAYATTN_LOOP void run_series(Workspace<T>& work, const Action& x, Index width) const {
        const Index order = program_.order, count = work.chunk.count;
        Term<T>* const terms = terms_;
        V* const moments = moments_;
        for (Index n = 0; n <= order; ++n) {
            terms[n].theta = frame_.banks[kHead].floats[(2 + x.with + n) * kLanes<T>];
        }
        for (Index p = 0; p < panels_of<T>(width); ++p) {
            const Matrix<T> from{work.slot(x.axis, x.from).at(p, 0), kLanes<T>};
            const Matrix<T> to{work.slot(x.axis, x.to).at(p, 0), kLanes<T>};
            upcoming_.ask(kLinesAPanel);
            if (x.kind == kSeries) {
                sweep<Wide<T>>(0, count, [&](auto v, Index t) {
                    to.set(t, 0, series(terms, order, from.template get<decltype(v)>(t)));
                });
            } else if (x.kind == kSeriesSlope) {
                sweep<Wide<T>>(0, count, [&](auto v, Index t) {
                    using W = decltype(v);
                    W sum(0);
                    each_polynomial(
                        terms, order, from.template get<W>(t),
                        [&](Index n, W, W slope) { sum = sum + W(terms[n].theta) * slope; });
                    to.set(t, 0, sum);
                });
            } else {
                for (Index n = 0; n <= order; ++n) moments[n] = V(0);
                sweep<Wide<T>>(0, count, [&](auto v, Index t) {
                    using W = decltype(v);
                    const W dy = to.template get<W>(t);
                    moments[0] = moments[0] + fold<Sum>(dy);
                    each_polynomial(terms, order, from.template get<W>(t),
                                    [&](Index n, W basis, W) {
                                        moments[n] = moments[n] + fold<Sum>(dy * basis);
                                    });
                });
                for (Index n = 0; n <= order; ++n) {
                    work.head_sums[x.with + n] +=
                        reduce<Sum>(within(moments[n], width - p * kLanes<T>, 0));
                }
            }
        }
    }

    void scan(Workspace<T>& work, const Action& x) const {
        const Head<T>& head = *work.head;
        const Chunk& chunk = work.chunk;
        const int which = x.kind - kEarlierPeak;
        const bool backward = call_.recording && &program_ == call_.program;
        const bool replays = backward && x.kind != kLaterTotal;
        if (work.may_carry && x.kind == kLaterTotal) wait_until_finished(*work.may_carry);

        T* const running = which == 0 ? head.peak : which == 1 ? head.total : head.d_total;
        const Array& initial = which == 0 ? call_.initial.peak : call_.initial.total;
        const bool is_fresh = x.kind == kLaterTotal ? chunk.closes : chunk.record == kNone;
        for (Index p = 0, c = 0; c < call_.width; ++p, c += kLanes<T>) {
            upcoming_.ask(kLinesAPanel / 2);
            V carry(which == 0 ? kLowest<T> : 0);
            T* const recorded = is_fresh || x.kind == kLaterTotal || !call_.recording
                                    ? nullptr
                                    : head.recorded_carries(chunk) + which * head.state.rows + c;
            if (!is_fresh) {
                carry = load(replays ? recorded : running + c);
                if (recorded && !replays && head.first_strip == 0) store(recorded, carry);
            } else if (x.kind != kLaterTotal && chunk.begin == 0 && initial.data) {
                const T* const from =
                    &element<T>(initial, head.item, head.number / call_.initial_group, c);
                carry = load_first(from, initial.stride[2], call_.width - c, carry.raw[0]);
            }
            const T *from = work.slot(kLikeK, x.from).at(p, 0),
                    *g = work.slot(kLikeK, x.with).at(p, 0);
            T* const to = work.slot(kLikeK, x.to).at(p, 0);
            carry = x.kind == kEarlierPeak    ? earlier_peak(from, chunk.count, carry, to)
                    : x.kind == kRunningTotal ? totals<false>(work, g, from, carry, to)
                                              : totals<true>(work, g, from, carry, to);
            if (!replays) store(running + c, carry);
        }
        if (work.has_carried && x.kind == kLaterTotal) mark_finished(*work.has_carried);
    }

    static ARRAYATTN_LOOP V earlier_peak(const T* from, Index count, V peak, T* to) {
        for (Index i = 0; i < count * kLanes<T>; i += kLanes<T>) {
            store(to + i, peak);
            peak = larger(load(from + i), peak);
        }
        return peak;
    }

    // The chunk's own sum stays apart from the carried one, which keeps rounding small.
    template <bool kReverse>
    static ARRAYATTN_LOOP V totals(const Workspace<T>& work, const T* g, const T* from, V carried,
                                   T* to) {
        const Index end = work.chunk.count * kLanes<T>;
        const bool decays = any_nonzero(g, work.starts_empty, work.chunk.count);
        V own(0);
        for (Index n = 0; n < end; n += kLanes<T>) {
            const Index i = kReverse ? end - kLanes<T> - n : n;
            const auto decay = [&] {
                const V factor = exp_of(load(g + i));
                own = own * factor, carried = carried * factor;
            };
            if (decays && !kReverse) decay();
            own = own + load(from + i);
            store(to + i, own + carried);
            if (decays && kReverse) decay();
        }
        return own + carried;
    }

    const RecurrentCall& call_;
    const StepProgram& program_;
    Upcoming& upcoming_;
    const Index widths_[kAxes];
    Term<T>* const terms_;
    V* const moments_;
    Frame<T> frame_{};
    Index head_ = -1;
};

}  // namespace
}  // namespace arrayattn
