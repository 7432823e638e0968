// The forward pass for a few queries, as in decoding. Keys go in the lanes, and are read where they
// lie, once for all the heads that share them.
#pragma once

#include "pairwise_scores.h"
#include "turned_runs.h"

namespace arrayattn {
namespace {

struct FewQueriesPlan {
    const PairwiseCall* call;
    Index heads;    // of a task
    bool* spoiled;  // for each batch item and head: whether a result is not finite
};

template <class T>
class FewQueries {
public:
    static constexpr Index kMostQueries = 16;  // of all a task's heads

    FewQueries(const FewQueriesPlan& plan, Scratch& scratch)
        : call_(*plan.call),
          program_(*call_.program),
          heads_(plan.heads),
          spoiled_(plan.spoiled),
          view_(call_, scratch, 1),
          turned_(view_, heads_, scratch),
          rule_(call_, program_, scratch),
          q_(take_matrix<T>(scratch, kMostQueries, view_.width)),
          out_(take_matrix<T>(scratch, kMostQueries, view_.value_width)),
          scores_(take_matrix<T>(scratch, kMostQueries, kSlot<T>)),
          copies_(take<T>(scratch, kRun * larger(view_.width, view_.value_width))),
          key_times_(scratch, kSlot<T>) {}

    void run(Index task) {
        const Index first_head = task * heads_ % call_.shape.heads;
        const PairwiseTask all{task * heads_ / call_.shape.heads, first_head, 0,
                               call_.shape.queries, 0};
        bool* const spoiled = spoiled_ + task * heads_;
        for (Index head = 0; head < heads_; ++head) spoiled[head] = false;
        for_each_piece(call_, all, [&](const Piece& piece) {
            piece_ = piece, rows_ = heads_ * (piece.end - piece.begin);
            view_.look_at(piece);
            read_queries();
            const Span positions = view_.windows(piece.begin, piece.end);
            turned_.start_piece(positions.end - positions.begin);
            for (Index p = positions.begin; p < positions.end;) {
                allow_interruption();
                p = number_keys(p, positions.end);
                if (count_ > 0) attend();
            }
            for_each_head([&](Index row) {
                spoiled[view_.head - first_head] |=
                    !is_finite(out_.from(row), piece.end - piece.begin);
                view_.write_outputs(piece.begin, piece.end - piece.begin, out_.from(row),
                                    peak_ + row, total_ + row);
            });
        });
    }

private:
    // Calls use(first row), with the view on each of the task's heads.
    template <class Use>
    void for_each_head(Use use) {
        for (Index row = 0; row < rows_; row += piece_.end - piece_.begin, ++view_.head) {
            view_.phases.set_head(call_, view_.head);
            use(row);
        }
        view_.head = piece_.head;
    }

    void read_queries() {
        const Index count = piece_.end - piece_.begin;
        for_each_head([&](Index row) {
            read_rows(view_.queries(), count, InOrder{piece_.begin}, view_.query_turning(),
                      T(call_.scale), q_.from(row));
            for (Index i = row; i < row + count; ++i) view_.seed_softmax(peak_[i], total_[i]);
        });
        if (program_.reads_query_norm2) dot_rows(q_, q_, rows_, view_.width, query_norm2_);
        out_.clear(rows_);
    }

    // Takes the next allowed keys, and gives the position after them.
    Index number_keys(Index p, Index end) {
        Index count = 0;
        if (call_.key_mask.data) {
            for (; p < end && count < kSlot<T>; ++p)
                position_[count] = p, count += view_.is_allowed(p);
        } else {
            count = smaller(end - p, kSlot<T>);
            for (Index j = 0; j < count; j += kLanes<T>)
                store(position_ + j, counting_from<T>(p + j));
            p += count;
        }
        for (Index j = count; j < padded<T>(count); ++j) position_[j] = position_[count - 1];
        count_ = count;
        return p;
    }

    // Calls use(first key, number of keys, their rows, the memory of a later run).
    template <class Use>
    ARRAYATTN_INLINE void for_each_run(const Source<T>& x, Use use) {
        for (Index first = 0; first < count_; first += kRun) {
            const Index count = smaller(count_ - first, kRun), *const at = position_ + first;
            const bool in_place = x.is_matrix() && at[count - 1] - at[0] == count - 1;
            const Matrix<T> rows =
                in_place ? x.as_matrix().from(at[0]) : Matrix<T>{copies_, padded<T>(x.width)};
            if (!in_place) read_rows(x, count, Listed{at}, {}, T(1), rows);
            use(first, count, rows, x.ahead(at[count - 1] + 1 + kRun, kRun));
        }
    }

    // The part of the memory that one row asks for.
    Ahead part_of(Ahead next, Index row) const {
        const Index bytes = next.bytes / rows_;
        return {next.next + row * bytes, bytes};
    }

    void attend() {
        const Index queries = piece_.end - piece_.begin;
        if (call_.omega.data)
            for_each_head([&](Index row) { turned_.start_keys(row / queries, position_, count_); });
        for_each_run(view_.keys(), [&](Index first, Index count, Matrix<T> keys, Ahead next) {
            for (Index row = 0; row < rows_; ++row) {
                T* const to = scores_[row] + first;
                if (!call_.omega.data) {
                    dots(keys, count, q_[row], to, part_of(next, row));
                } else if (turned_.is_tabled(first)) {
                    turned_.dots(row / queries, first, keys, q_[row], to, part_of(next, row));
                } else {
                    dots(turned_.copy(row / queries, first, count, keys), count, q_[row], to, {});
                }
            }
            if (program_.reads_key_norm2)
                dot_rows(keys, keys, count, view_.width, key_norm2_ + first);
        });
        for (Index j = 0; program_.reads_time_lag && j < padded<T>(count_); ++j) {
            key_times_.set(j, view_.time_at(position_[j]));
        }
        for (Index row = 0; row < rows_; ++row) {
            view_.head = piece_.head + row / queries;
            weigh(row, piece_.begin + row % queries);
        }
        view_.head = piece_.head;
        for_each_run(view_.values(), [&](Index first, Index count, Matrix<T> values, Ahead next) {
            const auto add = [&](Index row, Index rows, Matrix<T> x) {
                multiply(out_.from(row), plain(scores_.from(row, first)), x, rows, count,
                         view_.value_width, Into::kAdd);
            };
            if (!call_.rotate_values) return add(0, rows_, values);
            for (Index row = 0; row < rows_; ++row) {
                if (turned_.is_tabled(first)) {
                    turned_.add_values(row / queries, first, values, scores_[row] + first,
                                       out_[row], part_of(next, row));
                } else {
                    add(row, 1, turned_.copy(row / queries, first, count, values));
                }
            }
        });
    }

    // Each vector of the query meets many keys while it is in a register.
    ARRAYATTN_LOOP void dots(Matrix<T> keys, Index count, const T* query, T* to, Ahead next) const {
        const Index width = view_.width;
        Index first = 0;
        for (; first + kLanes<T> <= count; first += kLanes<T>) {
            Vec<T> sums[kLanes<T>];
            ARRAYATTN_UNROLL
            for (Vec<T>& sum : sums) sum = Vec<T>(0);
            for (Index c = 0; c < width; c += kLanes<T>) {
                const Vec<T> part = load(query + c);
                const T* key = keys[first] + c;
                fetch_some(next, 4);
                asm("" : "+r"(key));  // or GCC keeps an address for every row
                ARRAYATTN_UNROLL
                for (Vec<T>& sum : sums)
                    sum = multiply_add(load(key), part, sum), key += keys.stride;
            }
            store(to + first, reduce_each<Sum, kLanes<T>>(sums));
        }
        if (first == count) return;
        dot_rows(keys.from(first), {const_cast<T*>(query), 0}, count - first, width, to + first);
    }

    // One step of the streaming softmax.
    void weigh(Index row, Index query) {
        const Index vectors = padded<T>(count_) / kLanes<T>;
        const Matrix<T> weights{scores_[row], kLanes<T>};
        const Matrix<T> logits = program_.logit_is_dot ? weights : rule_.rows(kProbabilities);
        give(row, query);
        rule_.use(kDots, weights);
        if (!program_.logit_is_dot) rule_.run(kLogit, vectors);
        hide(query, logits.data);

        const Vec<T> old_peak(peak_[row]);
        const Vec<T> peak(peak_[row] = reduce<Maximum>(highest(logits, vectors, old_peak)));
        const Matrix<T> probabilities = program_.has_gain ? rule_.rows(kProbabilities) : weights;
        const T rescale = exp_of(old_peak - peak).raw[0];
        total_[row] =
            total_[row] * rescale + reduce<Sum>(exponentiate(logits, vectors, peak, probabilities));
        scale_row(out_[row], view_.value_width, rescale);
        if (program_.has_gain) rule_.run(kWeight, vectors);
        if (call_.dropout_rate) drop(query, weights.data);
    }

    // All that the rule reads for one query.
    void give(Index row, Index query) {
        const Index* const position = position_;
        const Vec<T> norm2(program_.reads_query_norm2 ? query_norm2_[row] : 0);
        rule_.set_head(view_.item, view_.head);
        rule_.hoist_tokens(kQuery, rule_.own(kQuery), kLanes<T>, reinterpret_cast<const T*>(&norm2),
                           [=](Index) { return query; });
        rule_.hoist_tokens(kKey, rule_.own(kKey), count_, key_norm2_,
                           [=](Index j) { return position[j]; });
        rule_.hoist_lags(rule_.own(kLag), count_,
                         [=, here = Ints<T>(view_.start + query)](Index j) {
                             return here - Ints<T>::from(position + j);
                         });
        if (program_.reads_time_lag) {
            const double time = view_.query_time(query);
            const Vec<T> high(time), low(time - T(time));
            for (Index j = 0; j < count_; j += kLanes<T>) {
                store(rule_.slot(kGiven) + j,
                      (high - load(key_times_.high + j)) + (low - load(key_times_.low + j)));
            }
        }
        for (int place = 0; place < program_.operand_count; ++place) {
            if (program_.operands[place].kind != kPair) continue;
            const Index* const stride = call_.operands[place].values.stride;
            rule_.gather_operand(place, count_, [=](Index j) {
                return query * stride[2] + position[j] * stride[3];
            });
        }
    }

    void hide(Index query, T* logits) const {
        const Span seen = view_.windows(query, query + 1);
        Index low = 0, high = padded<T>(count_);
        while (low < count_ && position_[low] < seen.begin) logits[low++] = -kInfinity;
        while (high > count_ || (high > low && position_[high - 1] >= seen.end))
            logits[--high] = -kInfinity;
        if (!call_.mask.data) return;
        const auto* const mask = &element<unsigned char>(call_.mask, view_.item, view_.head, query);
        for (Index j = low; j < high; ++j) {
            if (!mask[position_[j] * call_.mask.stride[3]]) logits[j] = -kInfinity;
        }
    }

    void drop(Index query, T* weights) const {
        const Dropout<T> dropout(view_);
        const std::uint32_t of_query = dropout.of_query(view_.start + query);
        for (Index j = 0; j < count_; j += kLanes<T>) {
            std::uint32_t of_keys[kLanes<T>];
            for (Index l = 0; l < kLanes<T>; ++l) of_keys[l] = dropout.of_key(position_[j + l]);
            store(weights + j, load(weights + j) * dropout.factors(of_keys, of_query));
        }
    }

    const PairwiseCall& call_;
    const Program& program_;
    const Index heads_;
    bool* const spoiled_;
    View<T> view_;
    TurnedRuns<T> turned_;
    Evaluator<T> rule_;
    const Matrix<T> q_, out_, scores_;  // a row for each query of each head
    T* const copies_;
    const SplitTimes<T> key_times_;
    Piece piece_;
    Index rows_, count_;
    alignas(64) Index position_[kSlot<T>];
    alignas(64) T key_norm2_[kSlot<T>], query_norm2_[kMostQueries];
    T peak_[kMostQueries], total_[kMostQueries];
};

// Keys that are read where they lie cannot be cleared, so a hidden one may spoil a head's results.
// It gives which heads are to be done again, or null if none is.
template <class T>
const bool* attend_few_queries(const PairwiseCall& call, Scratch& scratch) {
    const Shape& shape = call.shape;
    const Index all = shape.batch * shape.heads,
                keys = smaller(shape.keys, call.left + call.right + 1);
    const Threads threads =
        choose_threads(call.threads, 4.0 * all * keys * (shape.width + shape.value_width));
    Index heads = FewQueries<T>::kMostQueries / shape.queries;
    while (heads > 1 && (shape.heads / shape.key_heads % heads ||
                         shape.heads / shape.value_heads % heads || all / heads < threads.useful)) {
        --heads;
    }
    bool* const spoiled = take<bool>(scratch, all);
    run_workers<FewQueries<T>>(threads, all / heads, FewQueriesPlan{&call, heads, spoiled});
    return __builtin_memchr(spoiled, true, all) ? spoiled : nullptr;
}

}  // namespace
}  // namespace arrayattn
