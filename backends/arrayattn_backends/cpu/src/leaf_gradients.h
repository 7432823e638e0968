// Sums the gradients that a rule gives for each pair: of its operands, norms and time lags.
//
// A key's or a lag's sum is kept as a whole vector until the piece ends, so that a tile adds
// nothing across lanes.
#pragma once

#include "pairwise_block.h"

namespace arrayattn {
namespace {

template <class T>
class LeafGradients {
public:
    bool any = false, any_dense = false;

    LeafGradients(const Head<T>& head, const Block<T>& block, Scratch& scratch)
        : head_(head), call_(head.call), block_(block), rule_(head.rule) {
        for (int n = 0; n < rule_.program.gradient_count; ++n) {
            const auto [scope, of] = rule_.program.gradients[n];
            if (of == kUnwanted) continue;
            Leaf& x = leaves_[count_++] = {n, scope, of, {}, nullptr, 0, {}};
            any = true, any_dense |= scope == kPair && of >= 0;
            if (of >= 0) x.result = call_.operands[of].gradient;
            if (of == kOfTimeLag) x.result = call_.d_key_times;
            if (x.is_by_key()) x.vectors = take_matrix<T>(scratch, call_.shape.keys, 1);
            if (scope == kLag) x.vectors = take_matrix<T>(scratch, Head<T>::most_offsets(call_), 1);
            if (scope == kLag || scope == kHead) x.task_sums = take<double>(scratch, entries(x));
        }
    }

    void start_task() {
        for (const Leaf& x : *this) {
            for (Index i = 0; x.task_sums && i < entries(x); ++i) x.task_sums[i] = 0;
        }
    }

    void start_piece() {
        for (Leaf& x : *this) {
            x.piece_sum = 0;
            if (x.is_by_key())
                x.vectors.from(head_.begin_key).clear(head_.end_key - head_.begin_key);
            if (x.scope == kLag) x.vectors.clear(head_.offsets.end - head_.offsets.begin);
        }
    }

    static void clear_sums(const Evaluator<T>& rule) {
        if (rule.program.gradient_count == 0) return;
        Matrix<T>{rule.slot(kSums), kBlock<T>}.clear(rule.program.gradient_count);
    }

    // Moves what the far field's rule found for the queries at `lane`.
    void add_far(const Evaluator<T>& far, Index lane) const {
        for (int n = 0; n < far.program.gradient_count; ++n) {
            const auto [scope, of] = far.program.gradients[n];
            for (const Leaf& x : *this) {
                if (x.scope != scope || x.of != of) continue;
                add_to(rule_.slot(kSums, x.number) + lane, load(far.slot(kSums, n) + lane));
            }
        }
    }

    // After the rule has pulled the vector of queries at `lane`.
    ARRAYATTN_LOOP void add_column(const Tile& tile, Index lane) const {
        const Index keys = tile.keys(), *const position = head_.position + tile.begin;
        for (const Leaf& x : *this) {
            const Matrix<T> found = rule_.rows(kGradients, x.number), vectors = x.vectors;
            if (x.is_by_key()) {
                for (Index i = 0; i < keys; ++i) add_to(vectors[tile.begin + i], load(found[i]));
            } else if (x.scope == kLag) {
                const Index row = head_.start + block_.begin + lane - head_.offsets.begin;
                for (Index i = 0; i < keys; ++i) add_to(vectors[row - position[i]], load(found[i]));
            } else if (x.scope == kPair) {
                add_dense(x.result, tile, lane, found);
            }
            if (x.of != kOfTimeLag) continue;
            Vec<T> sum(0);
            for (Index i = 0; i < keys; ++i) sum = sum + load(found[i]);
            add_to(rule_.slot(kSums, x.number) + lane, sum);
        }
    }

    // `d_q` is the gradient of the block's own rows.
    void finish_block(Matrix<T> d_q) {
        for (Leaf& x : *this) {
            const T* const sums = rule_.slot(kSums, x.number);
            if (x.scope == kHead) {
                Vec<T> sum(0);
                for (Index lane = 0; lane < block_.lanes; lane += kLanes<T>)
                    sum = sum + load(sums + lane);
                x.piece_sum += reduce<Sum>(sum);
            } else if (x.scope == kQuery && x.of == kOfNorm2) {
                add_through_norms(d_q, block_.q.rows, block_.count, sums, block_.late_scale);
            } else if (x.scope == kQuery || x.of == kOfTimeLag) {
                const Array& to = x.of == kOfTimeLag ? call_.d_query_times : x.result;
                for (Index i = 0; i < block_.count; ++i)
                    head_.of_token(to, block_.begin + i) = sums[i];
            }
        }
    }

    // For at most a block's number of keys. `d_k` is the gradient of the head's packed rows.
    void finish_keys(Index first, Index count, Matrix<T> d_k) const {
        for (const Leaf& x : *this) {
            if (!x.is_by_key()) continue;
            T sums[kBlock<T>];
            reduce_rows<Sum>(x.vectors.from(first), count, kLanes<T>, sums);
            if (x.of == kOfNorm2) {
                if (d_k.data)
                    add_through_norms(d_k.from(first), head_.k.rows.from(first), count, sums, 1);
                continue;
            }
            for (Index j = 0; j < count; ++j) {
                head_.of_token(x.result, head_.position[first + j]) +=
                    x.of >= 0 ? sums[j] : -sums[j];
            }
        }
    }

    void finish_piece() const {
        for (const Leaf& x : *this) {
            if (x.scope == kHead) x.task_sums[0] += x.piece_sum;
            if (x.scope != kLag) continue;
            const Index radius = entries(x) / 2;
            for (Index offset = head_.offsets.begin; offset < head_.offsets.end; ++offset) {
                const T* const lanes = x.vectors[offset - head_.offsets.begin];
                if (offset >= radius || offset + kLanes<T> <= -radius) {
                    x.task_sums[offset < 0 ? 0 : 2 * radius] += reduce<Sum>(load(lanes));
                    continue;
                }
                for (Index l = 0; l < kLanes<T>; ++l) {
                    x.task_sums[radius + clamp(offset + l, -radius, radius)] += lanes[l];
                }
            }
        }
    }

    void finish_task() const {
        for (const Leaf& x : *this) {
            for (Index i = 0; x.task_sums && i < entries(x); ++i)
                head_.of_token(x.result, i) += x.task_sums[i];
        }
    }

private:
    struct Leaf {
        int number;  // among the program's gradients
        Scope scope;
        int of;
        Matrix<T> vectors;
        double *task_sums, piece_sum;
        Array result;

        bool is_by_key() const { return scope == kKey || of == kOfTimeLag; }
    };

    Leaf* begin() { return leaves_; }
    Leaf* end() { return leaves_ + count_; }
    const Leaf* begin() const { return leaves_; }
    const Leaf* end() const { return leaves_ + count_; }
    Index entries(const Leaf& x) const { return 2 * call_.operands[x.of].radius + 1; }

    // The norms are those of `scale` times the rows x.
    void add_through_norms(Matrix<T> d_x, Matrix<T> x, Index rows, const T* d_norm2,
                           T scale) const {
        for (Index i = 0; i < rows; ++i) {
            const Vec<T> factor(2 * scale * scale * d_norm2[i]);
            for (Index c = 0; c < x.stride; c += kLanes<T>)
                add_to(d_x[i] + c, factor * load(x[i] + c));
        }
    }

    __attribute__((noinline)) void add_dense(const Array& to, const Tile& tile, Index lane,
                                             Matrix<T> found) const {
        const Index queries = smaller(block_.count - lane, kLanes<T>);
        const Index* const position = head_.position + tile.begin;
        const Matrix<T> rows{&head_.of_token(to, block_.begin + lane), to.stride[2]};
        Index i = 0;
        for (; !head_.has_gaps(tile) && i + kLanes<T> <= tile.keys(); i += kLanes<T>) {
            Vec<T> square[kLanes<T>];
            transpose(found.from(i), kLanes<T>, kLanes<T>, as_matrix(square));
            for (Index l = 0; l < queries; ++l) {
                __builtin_prefetch(rows[l] + position[i] + 2 * kTileKeys, 1, 2);
                add_to(rows[l] + position[i], square[l]);
            }
        }
        for (; i < tile.keys(); ++i) {
            for (Index l = 0; l < queries; ++l) rows[l][position[i]] += found[i][l];
        }
    }

    const Head<T>& head_;
    const PairwiseCall& call_;
    const Block<T>& block_;
    const Evaluator<T>& rule_;
    Leaf leaves_[kMostGradients];
    int count_ = 0;
};

}  // namespace
}  // namespace arrayattn
