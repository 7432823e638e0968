// The step on the state for one chunk, and its adjoint.
//
// Decaying the state at every token would add a third to the work. So the state stays as it was,
// and the vectors that meet it take the decay since then, or its inverse. Once that passes
// kLargestExponent on any feature, and at the chunk's end, the state itself decays. Only earlier
// tokens decide this, and the decay's gradient is a product of the state and its gradient.
#pragma once

#include "recurrent_actions.h"
#include "recurrent_feedback.h"

namespace arrayattn {
namespace {

constexpr double kLargestExponent = 16;

// Further into a document than this many chunks, adding token by token would lose too many digits.
constexpr Index kChunksAddedInTurn = 64;

template <class T>
class Step {
public:
    Step(const RecurrentCall& call, const StepProgram& program, Upcoming& upcoming,
         Scratch& scratch)
        : call_(call),
          program_(program),
          backward_(call.recording && &program == call.program),
          panels_(panels_of<T>(call.width)),
          history_(take<T>(scratch, (program.d_decay != kNone) * kTokens * Tile<T, 2>::kSize)) {
        walk_.upcoming = other_walk_.upcoming = &upcoming;
    }

    // Gives the taps' vectors the decay, and zeros past their widths.
    void prepare(Workspace<T>& work) const {
        work.remembers = true;
        std::memset(work.applies, 0, sizeof work.applies);
        each_tap([&](int moment, const Tap& tap) {
            trim(work, kLikeK, tap.x);
            if (moment == kWrite && (backward_ || !is_fed(tap))) trim(work, kLikeV, tap.y);
            if (moment != kWrite && backward_ && tap.addend == kNone) trim(work, kLikeV, tap.d_y);
            if (!backward_) trim(work, kLikeV, tap.addend);
        });
        if (program_.decay_axis == kLikeK) trim(work, kLikeK, program_.decay);
        work.is_scaled = program_.decay != kNone && find_growth(work);
        each_tap([&](int moment, const Tap& tap) {
            if (work.is_scaled) scale(work, moment, tap.x, tap.scaled);
        });
        if (takes_pairs()) find_overlaps(work);
    }

    void advance(const Workspace<T>& work, Index strip) {
        const Head<T>& head = *work.head;
        if (work.chunk.record == kNone) {
            const bool is_given = work.chunk.begin == 0;
            fill(head, strip, is_given ? call_.initial.state : Array{}, call_.initial_group);
        } else if (call_.recording) {
            transpose_strip(head.state, strip, head.recorded_state(work.chunk));
        }
        if (call_.recording && work.chunk.closes && !program_.kept) return;
        start_walk(work, call_.width, strip);
        each_tap([&](int moment, const Tap& tap) {
            walk_.add(moment,
                      {key(work, tap), work.slot(kLikeV, tap.y), work.slot(kLikeV, tap.addend)});
        });
        walk_strip<true>(work, strip, work.chunk.earlier);
        settle(work, strip);
        const Index group = call_.heads / call_.state_heads;
        if (work.chunk.end == call_.tokens && call_.last.state.data && head.number % group == 0) {
            write(head, strip, call_.last.state, head.number / group);
        }
    }

    // The state's gradient, and that of each value that was written.
    void retreat(const Workspace<T>& work, Index strip) {
        const Head<T>& head = *work.head;
        if (work.chunk.closes) {
            const Index group = call_.heads / call_.state_heads;
            const bool is_given = work.chunk.end == call_.tokens && head.number % group == 0;
            fill(head, strip, is_given ? call_.d_last : Array{}, group);
        }
        settle(work, strip);
        if (work.chunk.next_record != kNone)
            transpose_strip(head.state, strip, work.last_gradient());
        start_walk(work, call_.width, strip);
        each_tap([&](int moment, const Tap& tap) {
            walk_.add(moment, {key(work, tap), work.slot(kLikeV, tap.d_y), {}});
        });
        walk_strip<false>(work, strip, work.chunk.later);
        if (work.chunk.begin == 0 && call_.d_initial.data)
            write(head, strip, call_.d_initial, head.number);
    }

    // The gradients of the vectors like k. They are sums over columns, so these go in the rows.
    void pull(const Workspace<T>& work) {
        const Head<T>& head = *work.head;
        start_walk(work, call_.value_width, head.end_strip - 1);
        Walk<T>&forward = walk_, &reverse = other_walk_;
        reverse.tokens = forward.tokens, reverse.applies = forward.applies;
        reverse.factor = forward.factor;
        reverse.lines_a_group = forward.lines_a_group = kGroup;
        for (int& count : reverse.count) count = 0;
        each_tap([&](int moment, const Tap& tap) {
            const Slot<T> y = work.slot(kLikeV, moment == kWrite ? tap.y : tap.d_y);
            (moment == kWrite ? forward : reverse).add(moment, {y, key(work, tap), {}});
            if (tap.d_x == kNone) return;
            (moment == kWrite ? reverse : forward).add(moment, {y, work.slot(kLikeK, tap.d_x), {}});
        });
        const Strips<T> gradient = work.last_gradient();
        if (work.chunk.next_record == kNone)
            std::memset(gradient.data, 0, gradient.size() * sizeof(T));
        if (work.chunk.record == kNone) transpose_initial(work);
        const Strips<T> state = work.chunk.record == kNone ? head.transposed(work.first_state)
                                                           : head.recorded_state(work.chunk);
        for (Index strip = 0; strip < state.count(); ++strip) {
            allow_interruption();
            state.panels_in(strip) == 2 ? pull_strip<2>(work, state, gradient, strip)
                                        : pull_strip<1>(work, state, gradient, strip);
        }
        each_tap([&](int moment, const Tap& tap) {
            if (work.is_scaled && tap.d_x != kNone) scale(work, moment, tap.d_x, tap.d_x);
        });
    }

private:
    using V = Vec<T>;

    template <class Visit>
    ARRAYATTN_INLINE void each_tap(Visit visit) const {
        for (int moment = 0; moment < kMoments; ++moment) {
            for (int n = 0; n < program_.tap_count[moment]; ++n)
                visit(moment, program_.taps[moment][n]);
        }
    }

    bool takes_pairs() const {
        const int* const taps = program_.tap_count;
        return program_.has_feedback && taps[kBefore] == 1 && taps[kWrite] == 1 &&
               taps[kAfter] <= 1;
    }

    ARRAYATTN_LOOP void find_overlaps(Workspace<T>& work) const {
        const Slot<T> feedback = key(work, program_.taps[kBefore][0]);
        const Slot<T> keys = key(work, program_.taps[kWrite][0]);
        reduce_rows<Sum>(larger(work.chunk.count - 1, 0), panels_ * kLanes<T>, work.overlaps + 1,
                         [&](Index t, Index c) {
                             return load(feedback.at(c / kLanes<T>, t + 1)) *
                                    load(keys.at(c / kLanes<T>, t));
                         });
    }

    // Whether a write's value is still to be read from the state.
    bool is_fed(const Tap& write) const {
        bool found = false;
        each_tap([&](int, const Tap& tap) { found |= tap.addend != kNone && tap.y == write.y; });
        return found;
    }

    Slot<T> key(const Workspace<T>& work, const Tap& tap) const {
        return work.slot(kLikeK, work.is_scaled ? tap.scaled : tap.x);
    }
    Slot<T> of_decay(const Workspace<T>& work, int slot) const {
        return work.slot(program_.decay_axis, slot);
    }

    void trim(const Workspace<T>& work, Axis axis, int slot) const {
        const Index width = axis == kLikeK ? call_.width : call_.value_width;
        if (slot == kNone || width % kLanes<T> == 0) return;
        for (Index t = 0; t < work.chunk.count; ++t) {
            T* const x = work.slot(axis, slot).at(width / kLanes<T>, t);
            store(x, within(load(x), width % kLanes<T>, 0));
        }
    }

    // Whether the first token's decay could make NaN of an empty state.
    static bool spoils(Slot<T> g, Index panels) {
        bool found = false;
        for (Index p = 0; p < panels; ++p) found |= any_lane(~(load(g.at(p, 0)).raw <= 0));
        return found;
    }

    // False if nothing decays.
    ARRAYATTN_LOOP bool find_growth(Workspace<T>& work) const {
        const Index panels = program_.decay_axis == kToken ? 1 : panels_, count = work.chunk.count;
        const Slot<T> g = of_decay(work, program_.decay), growth = of_decay(work, program_.growth);
        const Slot<T> factor = of_decay(work, program_.factor);
        const Slot<T> shrinkage = of_decay(work, program_.shrinkage);
        bool decays = count > 0 && work.starts_empty && spoils(g, panels);
        for (Index p = 0; p < panels && !decays; ++p)
            decays = any_nonzero(g.at(p, 0), work.starts_empty, count);
        if (!decays) return false;

        bool any_applies = false;
        for (Index t = 0; t < count; ++t) {
            V largest(0);  // NaN passes for small, and then reaches the vectors
            for (Index p = 0; p < panels; ++p) {
                const V sum = t ? load(growth.at(p, t - 1)) + load(g.at(p, t)) : load(g.at(p, t));
                store(growth.at(p, t), sum);
                largest = larger(magnitude(sum), largest);
            }
            any_applies |= work.applies[t] = any_lane(largest.raw > T(kLargestExponent));
            for (Index p = 0; work.applies[t] && p < panels; ++p) {
                store(factor.at(p, t), op::exp(load(growth.at(p, t))));
                store(growth.at(p, t), V(0));
            }
        }
        V weakest(0);
        for (Index p = 0; p < panels; ++p) {
            const Matrix<T> own{growth.at(p, 0), kLanes<T>}, inverse{shrinkage.at(p, 0), kLanes<T>};
            sweep<Wide<T>>(0, count, [&](auto v, Index t) {
                const auto x = exp_of(own.template get<decltype(v)>(t));
                own.set(t, 0, x), inverse.set(t, 0, reciprocal(x));
            });
            const Index left =
                program_.decay_axis == kToken ? kLanes<T> : call_.width - p * kLanes<T>;
            weakest = larger(within(load(own[count - 1]), left, 0), weakest);
        }
        work.remembers = !any_applies && any_lane(weakest.raw > T(0.98));
        return true;
    }

    ARRAYATTN_LOOP void scale(const Workspace<T>& work, int moment, int from, int to) const {
        const Slot<T> by = of_decay(work, moment == kWrite ? program_.shrinkage : program_.growth);
        const Index late = moment == kBefore ? kLanes<T> : 0, end = work.chunk.count * kLanes<T>;
        for (Index p = 0; p < panels_; ++p) {
            const T *const x = work.slot(kLikeK, from).at(p, 0), *const factor = by.at(p, 0);
            T* const y = work.slot(kLikeK, to).at(p, 0);
            if (late) store(y, load(x));
            for (Index i = late; i < end; i += kLanes<T>)
                store(y + i, load(x + i) * load(factor + i - late));
        }
    }

    // Applies the decay that the vectors still hold at the chunk's end.
    ARRAYATTN_LOOP void settle(const Workspace<T>& work, Index strip) const {
        if (!work.is_scaled) return;
        const Matrix<T> rows = work.head->state.strip(strip);
        const Slot<T> growth = of_decay(work, program_.growth);
        for (Index p = 0; p < panels_; ++p) {
            const T* const factors = growth.at(p, work.chunk.count - 1);
            for (int l = 0; l < kLanes<T>; ++l)
                scale_row(rows[p * kLanes<T> + l], rows.stride, factors[l]);
        }
    }

    void start_walk(const Workspace<T>& work, Index rows, Index strip) {
        for (int& count : walk_.count) count = 0;
        walk_.tokens = work.chunk.count, walk_.rows = rows;
        // The lines that are left are spread over the groups that are. Going back, most of those
        // belong to `pull`.
        const Index walks = (work.head->end_strip - strip) * (backward_ ? 3 : 1) *
                            (program_.has_feedback ? 1 : (rows + kTall<T> - 1) / kTall<T>);
        const Index groups = larger(walks * (work.chunk.count / kGroup), 1);
        walk_.lines_a_group = (walk_.upcoming->lines + groups - 1) / groups;
        walk_.applies = work.applies, walk_.overlaps = takes_pairs() ? work.overlaps : nullptr;
        walk_.factor = work.is_scaled ? of_decay(work, program_.factor) : work.slot(kLikeK, 0);
    }

    template <bool kForward>
    void walk_strip(const Workspace<T>& work, Index strip, Index chunks_so_far) {
        allow_interruption();
        work.head->state.panels_in(strip) == 2
            ? walk_panels<2, kForward>(work, strip, chunks_so_far)
            : walk_panels<1, kForward>(work, strip, chunks_so_far);
    }

    template <int kWide, bool kForward>
    void walk_panels(const Workspace<T>& work, Index strip, Index chunks_so_far) {
        const Strips<T>& state = work.head->state;
        const Matrix<T> rows = state.strip(strip);
        const Index panel = strip * state.wide;
        if (program_.has_feedback) {
            return StripWalk<T, kWide>(walk_, rows.data, panel).template run<kForward>();
        }
        const bool reads =
            kForward ? walk_.count[kBefore] + walk_.count[kAfter] : walk_.count[kWrite];
        const bool sums_apart = work.remembers && (!reads || chunks_so_far >= kChunksAddedInTurn);
        for (Index row = 0; row < call_.width; row += kTall<T>) {
            TileWork<T> tile{rows[row], row, panel, work.banks[kLikeV].stride};
            tile.keeps_state = !sums_apart;
            if (reads || !sums_apart) walk_any_tile<kWide, kForward, false>(walk_, tile);
            if (sums_apart) add_writes<kWide, kForward>(walk_, tile);
        }
    }

    template <int kWide>
    void pull_strip(const Workspace<T>& work, Strips<T> state, Strips<T> gradient, Index strip) {
        const bool wants_decay = program_.d_decay != kNone;
        for (Index row = 0; row < call_.value_width; row += kTall<T>) {
            TileWork<T> tile{state.strip(strip)[row], row, 2 * strip, work.banks[kLikeK].stride};
            // The first pass recorded this state long ago.
            for (Index at = 0; at < Tile<T, kWide>::kSize; at += 64 / sizeof(T))
                __builtin_prefetch(tile.state + Tile<T, kWide>::kSize + at);
            if (wants_decay) {
                tile.history = history_;
                tile.d_decay = work.slot(kLikeK, program_.d_decay).at(2 * strip, 0);
            }
            if (wants_decay || walk_.count[kBefore] + walk_.count[kAfter]) {
                walk_any_tile<kWide, true, true>(walk_, tile);
            }
            tile.state = gradient.strip(strip)[row];
            if (wants_decay || other_walk_.count[kWrite]) {
                walk_any_tile<kWide, false, true>(other_walk_, tile);
            }
        }
    }

    // From the caller's (B, heads, D, Dv), or zeros.
    void fill(const Head<T>& head, Index strip, const Array& x, Index group) const {
        const Matrix<T> to = head.state.strip(strip);
        const Index given = x.data ? call_.width : 0, first = strip * head.state.wide * kLanes<T>;
        to.from(given).clear(head.state.rows - given);
        if (!x.data) return;
        const Strided<T> rows(x, head.item, head.number / group, call_.value_width);
        for (Index d = 0; d < given; ++d) {
            for (Index c = 0; c < to.stride; c += kLanes<T>)
                store(to[d] + c, rows.get(d, first + c));
        }
    }

    void write(const Head<T>& head, Index strip, const Array& x, Index number) const {
        const Matrix<T> from = head.state.strip(strip);
        const Strided<T> rows(x, head.item, number, call_.value_width);
        const Index first = strip * head.state.wide * kLanes<T>;
        for (Index d = 0; d < call_.width; ++d) {
            for (Index c = 0; c < from.stride; c += kLanes<T>)
                rows.set(d, first + c, load(from[d] + c));
        }
    }

    void transpose_strip(Strips<T> from, Index strip, Strips<T> to) const {
        const Matrix<T> rows = from.strip(strip);
        for (Index p = 0; p < panels_; ++p) {
            transpose(rows.from(p * kLanes<T>), kLanes<T>, rows.stride,
                      to.panel(p).from(strip * from.wide * kLanes<T>));
        }
    }

    // The state before a chunk that opens a document, which has no record.
    void transpose_initial(const Workspace<T>& work) const {
        const Head<T>& head = *work.head;
        const Strips<T> to = head.transposed(work.first_state);
        const Array& x = call_.initial.state;
        const Index given = work.chunk.begin == 0 && x.data ? call_.value_width : 0;
        for (Index p = 0; p < panels_; ++p) {
            const Matrix<T> columns = to.panel(p);
            for (Index e = 0; e < to.rows; ++e) {
                V column(0);
                if (e < given) {
                    const Index d = p * kLanes<T>, number = head.number / call_.initial_group;
                    column = load_first(&element<T>(x, head.item, number, d) + e * x.stride[3],
                                        x.stride[2], call_.width - d, T(0));
                }
                store(columns[e], column);
            }
        }
    }

    const RecurrentCall& call_;
    const StepProgram& program_;
    const bool backward_;
    const Index panels_;
    T* const history_;
    Walk<T> walk_, other_walk_;
};

}  // namespace
}  // namespace arrayattn
