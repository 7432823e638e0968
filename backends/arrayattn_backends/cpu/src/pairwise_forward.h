// The pairwise engine, forward: a streaming softmax over tiles.
#pragma once

#include "pairwise_scores.h"

namespace arrayattn {
namespace {

template <class T>
class PairwiseForward {
public:
    PairwiseForward(const PairwisePlan& plan, Scratch& scratch)
        : plan_(plan),
          head_(*plan.call, scratch),
          block_(head_, scratch),
          scores_(head_, block_, scratch),
          out_(take_matrix<T>(scratch, kBlock<T>, head_.value_width)),
          out_columns_(take_matrix<T>(scratch, head_.value_width, kBlock<T>)) {}

    void run(Index claim) {
        head_.for_each_task(plan_, claim, [&](Index number) {
            for_each_piece(head_.call, plan_.tasks[number], [&](const Piece& piece) {
                head_.take_piece(piece);
                for (Index first = piece.begin; first < piece.end; first += block_.count)
                    attend(first);
            });
        });
    }

private:
    void attend(Index first) {
        block_.start(first);
        out_columns_.clear(head_.value_width);
        scores_.stream_softmax([&](const Tile& tile) {
            block_.products.sum_over_keys(tile, block_.scores, head_.v, out_columns_,
                                          block_.rescale);
        });
        transpose(out_columns_, head_.value_width, block_.lanes, out_);
        head_.fetcher.step();
        head_.write_outputs(first, block_.count, out_, block_.peak, block_.total);
    }

    const PairwisePlan& plan_;
    Head<T> head_;
    Block<T> block_;
    Scores<T> scores_;
    const Matrix<T> out_, out_columns_;
};

}  // namespace
}  // namespace arrayattn
