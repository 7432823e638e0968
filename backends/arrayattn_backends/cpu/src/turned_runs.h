// Runs of keys and values that a few queries read unturned, although each head turns them.
//
// Without times, a key's phase is that of its run's middle times that of its distance from there.
// So the query turns once for each run, and one small table serves all the runs. Two keys at the
// same distance have the same cosine and opposite sines, and share the products with them.
#pragma once

#include "pairwise_view.h"

namespace arrayattn {
namespace {

// Keys that stay in the cache for all of a task's queries.
constexpr Index kRun = 32;

// `head` counts from the task's first, and `first` is the number of a run's first key.
template <class T>
class TurnedRuns {
public:
    TurnedRuns(View<T>& view, Index heads, Scratch& scratch)
        : view_(view),
          heads_(view.call.omega.data ? heads : 0),
          strides_(
              smaller(kRuns, smaller(view.call.shape.keys, view.call.left) / kSlot<T> * kRuns)),
          in_run_(take<T>(scratch, heads_ * kHalf * view.width)),
          of_stride_(take_matrix<T>(scratch, heads_ * strides_, view.width)),
          of_run_(take_matrix<T>(scratch, heads_ * kRuns, view.width)),
          copies_(take_matrix<T>(scratch, heads_ ? kRun : 0, view.width)) {}

    void start_piece(Index keys) {
        first_head_ = view_.head;
        has_table_ = heads_ > 0 && !view_.call.key_times.data && keys >= 2 * kRun;
        if (!has_table_ || tabled_head_ == first_head_) return;
        tabled_head_ = first_head_;
        for (Index head = 0; head < heads_; ++head) {
            view_.phases.set_head(view_.call, first_head_ + head);
            for (Index s = 0; s < kHalf; ++s) {
                compute(s + 0.5, copies_[0]);
                for (Index c = 0; c < view_.width; c += kLanes<T>) {
                    store(table_of(head, c) + s * kLanes<T>, load(copies_[0] + c));
                }
            }
            for (Index n = 1; n < strides_; ++n) compute(n * kRun, of_stride_[head * strides_ + n]);
        }
    }

    // With the view's phases on that head. A run whole strides after an exact one turns from it.
    void start_keys(Index head, const Index* position, Index count) {
        position_ = position, count_ = count;
        for (Index first = 0, exact = -1; first < count; first += kRun) {
            if (!is_tabled(first)) continue;
            T* const phase = run_phase(head, first);
            if (exact < 0 || !strides_ || position[first] - position[exact] != first - exact) {
                compute(position[first] - view_.first + (kHalf - 0.5), phase);
                exact = first;
                continue;
            }
            const T *const from = run_phase(head, exact),
                           *const stride = of_stride_[head * strides_ + (first - exact) / kRun];
            for (Index c = 0; c < view_.width; c += kLanes<T>) {
                store(phase + c, rotate<true>(load(from + c), stride + c));
            }
        }
    }

    bool is_tabled(Index first) const {
        return has_table_ && first + kRun <= count_ &&
               position_[first + kRun - 1] - position_[first] == kRun - 1;
    }

    // The slow way, for a run that is not tabled.
    Matrix<T> copy(Index head, Index first, Index count, Matrix<T> rows) const {
        view_.phases.set_head(view_.call, first_head_ + head);
        const Turning<T> turning = view_.key_turning();
        for (Index j = 0; j < count; ++j) {
            const T* const phase = turning.phase(position_[first + j]);
            for (Index c = 0; c < copies_.stride; c += kLanes<T>) {
                store(copies_[j] + c, rotate<false>(load(rows[j] + c), phase + c));
            }
        }
        return copies_;
    }

    ARRAYATTN_LOOP void dots(Index head, Index first, Matrix<T> keys, const T* query, T* to,
                             Ahead next) const {
        constexpr int kPairs = 4;
        const Index width = view_.width;
        const T* const phase = run_phase(head, first);
        T *const middle = copies_[0], *const across = copies_[1];  // the query, and i times it
        for (Index c = 0; c < width; c += kLanes<T>) {
            const Vec<T> turned = rotate<true>(load(query + c), phase + c);
            store(middle + c, turned), store(across + c, swapped(turned) * -alternating<T>());
        }
        Vec<T> sums[kRun];
        for (Index s = 0; s < kHalf; s += kPairs) {
            Vec<T> later[kPairs], earlier[kPairs];
            ARRAYATTN_UNROLL
            for (int n = 0; n < kPairs; ++n) later[n] = earlier[n] = Vec<T>(0);
            const T* steps = table_of(head, 0) + s * kLanes<T>;
            Index c = 0;
            do {
                fetch_some(next, kVectorBytes / 64 + 1);
                const Vec<T> x = load(middle + c), y = load(across + c);
                const T *up = keys[kHalf + s] + c, *down = keys[kHalf - 1 - s] + c;
                asm("" : "+r"(up), "+r"(down));  // or GCC keeps an address for every row
                ARRAYATTN_UNROLL
                for (int n = 0; n < kPairs; ++n, up += keys.stride, down -= keys.stride) {
                    const Angle<T> by(steps, n * kLanes<T>);
                    const Vec<T> both = rounded(x * by.cosine);
                    later[n] = multiply_add(load(up), multiply_add(y, by.sine, both), later[n]);
                    earlier[n] =
                        multiply_add(load(down), multiply_add(-y, by.sine, both), earlier[n]);
                }
                steps += kHalf * kLanes<T>;
            } while ((c += kLanes<T>) < width);
            ARRAYATTN_UNROLL
            for (int n = 0; n < kPairs; ++n) {
                sums[kHalf + s + n] = later[n], sums[kHalf - 1 - s - n] = earlier[n];
            }
        }
        for (Index j = 0; j < kRun; j += kLanes<T>)
            store(to + j, reduce_each<Sum, kLanes<T>>(sums + j));
    }

    ARRAYATTN_LOOP void add_values(Index head, Index first, Matrix<T> values, const T* weights,
                                   T* out, Ahead next) const {
        const T* const phase = run_phase(head, first);
        sweep<Two<Two<Vec<T>>>>(0, view_.width / kLanes<T>, [&](auto v, Index vector) {
            constexpr int kCount = decltype(v)::kCount;
            const Index c = vector * kLanes<T>;
            Vec<T> even[kCount], odd[kCount];  // the sums with the cosines, and with the sines
            ARRAYATTN_UNROLL
            for (int n = 0; n < kCount; ++n) even[n] = odd[n] = Vec<T>(0);
            const T *up = values[kHalf] + c, *down = values[kHalf - 1] + c,
                    *steps = table_of(head, c);
            for (Index s = 0; s < kHalf; ++s) {
                fetch_some(next, kCount * kVectorBytes / 256 + 1);
                const Vec<T> of_later(weights[kHalf + s]), of_earlier(weights[kHalf - 1 - s]);
                ARRAYATTN_UNROLL
                for (int n = 0; n < kCount; ++n) {
                    const Angle<T> by(steps, n * kHalf * kLanes<T>);
                    const Vec<T> later = rounded(load(up + n * kLanes<T>) * of_later);
                    const Vec<T> earlier = rounded(load(down + n * kLanes<T>));
                    even[n] =
                        multiply_add(by.cosine, multiply_add(earlier, of_earlier, later), even[n]);
                    odd[n] =
                        multiply_add(by.sine, multiply_add(-earlier, of_earlier, later), odd[n]);
                }
                up += values.stride, down -= values.stride, steps += kLanes<T>;
            }
            ARRAYATTN_UNROLL
            for (int n = 0; n < kCount; ++n) {
                const Vec<T> sum = multiply_add(swapped(odd[n]), alternating<T>(), even[n]);
                add_to(out + c + n * kLanes<T>, rotate<false>(sum, phase + c + n * kLanes<T>));
            }
        });
    }

private:
    static constexpr Index kHalf = kRun / 2, kRuns = kSlot<T> / kRun;

    T* run_phase(Index head, Index first) const { return of_run_[head * kRuns + first / kRun]; }
    // One vector of features from column c on, at each distance from the middle.
    T* table_of(Index head, Index c) const { return in_run_ + (head * view_.width + c) * kHalf; }
    void compute(double time, T* row) const {
        compute_phases(view_.phases.turns_per_time, time, view_.width, row);
    }

    View<T>& view_;
    const Index heads_, strides_;  // no strides if there are too few keys to repay their table
    T* const in_run_;
    const Matrix<T> of_stride_, of_run_, copies_;
    const Index* position_;
    Index count_, first_head_, tabled_head_ = -1;
    bool has_table_;
};

}  // namespace
}  // namespace arrayattn
