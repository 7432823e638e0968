// The work between the matrix products: from dot products to weights, and back.
#pragma once

#include "pairwise_rules.h"

namespace arrayattn {
namespace {

// The logits of a tile for one vector of queries: calls use(row, score), a few rows at a time.
// Both passes get theirs here, bit for bit. If a logit is large, the least difference would change
// its weight.
template <class Rule, class T, class Use>
ARRAYATTN_INLINE void score_tile(const Head<T>& head, const Block<T>& block, Tile tile, Index lane,
                                 Use use) {
    const QueryLanes<T> pairs(head, block, lane);
    const Matrix<T> dots{block.scores.data + lane, kBlock<T>};
    const bool ragged = block.is_ragged(tile, lane);
    sweep<Wide<T>>(0, tile.end - tile.begin, [&](auto v, Index i) {
        using V = decltype(v);
        const typename Rule::template On<V> rule(head);
        rfa::Score<V> score = rule.score(pairs, tile.begin + i, dots.template get<V>(i));
        if (ragged) score.logit = pairs.hide(score.logit, tile.begin + i);
        use(i, score);
    });
}

// One step of the streaming softmax, for the vector of queries at `lane`. The tile's dot products
// become weights, and `rescale` says what the output so far is worth under the new peak.
template <class Rule, class T>
ARRAYATTN_LOOP void weigh_tile(const Head<T>& head, Block<T>& block, Tile tile, Index lane) {
    const QueryLanes<T> pairs(head, block, lane);
    const Matrix<T> scores{block.scores.data + lane, kBlock<T>};
    Vec<T> logit_rows[kTileKeys];
    const Matrix<T> logits = as_matrix(logit_rows);
    const Vec<T> old_peak = load(block.peak + lane);
    Vec<T> peak = old_peak, total(0);
    score_tile<Rule>(head, block, tile, lane, [&](Index i, auto score) {
        logits.set(i, 0, score.logit);
        peak = larger(fold<Maximum>(score.logit), peak);
    });
    sweep<Wide<T>>(0, tile.end - tile.begin, [&](auto v, Index i) {
        using V = decltype(v);
        const V softmax = exp_of(logits.template get<V>(i) - V(peak));
        total = total + fold<Sum>(softmax);
        scores.set(i, 0,
                   typename Rule::template On<V>(head).weight(pairs, tile.begin + i, softmax));
    });
    const Vec<T> rescale = exp_of(old_peak - peak);
    store(block.peak + lane, peak);
    store(block.rescale + lane, rescale);
    store(block.total + lane, load(block.total + lane) * rescale + total);
}

// The same step for one query, whose `count` dot products lie side by side in `scores`.
template <class Rule, class T>
ARRAYATTN_LOOP void weigh_row(const Head<T>& head, Block<T>& block, Index query, Index begin,
                              Index count) {
    using V = Vec<T>;
    const KeyLanes<T> pairs{head, block, query};
    const typename Rule::template On<V> rule(head);
    T* const scores = block.scores.data;

    const V old_peak(block.peak[query]);
    V peak = old_peak, total(0);
    for (Index i = 0; i < count; i += kLanes<T>) {
        const V logit = select(lane_numbers<T>() < V(count - i),
                               rule.score(pairs, begin + i, load(scores + i)).logit, V(-kInfinity));
        store(scores + i, logit);
        peak = larger(logit, peak);
    }
    block.peak[query] = reduce<Maximum>(peak);
    peak = V(block.peak[query]);
    for (Index i = 0; i < count; i += kLanes<T>) {
        const V softmax = exp_of(load(scores + i) - peak);
        total = total + softmax;
        store(scores + i, rule.weight(pairs, begin + i, softmax));
    }
    block.rescale[query] = exp_of(old_peak - peak).raw[0];
    block.total[query] = block.total[query] * block.rescale[query] + reduce<Sum>(total);
}

// The weight of a logit, before division by the total.
template <class V, class T>
ARRAYATTN_INLINE V weight_under(Vec<T> peak, V logit) {
    return exp_of(smaller(V(0), logit - V(peak)));
}

// Turns a tile's dot products into weights, and the gradients of its weights into those of the dot
// products, for the vector of queries at `lane`. Three short loops run faster than one long one.
template <class Rule, class T>
ARRAYATTN_LOOP void pull_tile(const Head<T>& head, const Block<T>& block,
                              BlockGradients<T>& gradients, Tile tile, Index lane) {
    const Index count = tile.end - tile.begin;
    Vec<T> softmax_rows[kTileKeys], misfit_rows[kTileKeys];
    const Matrix<T> softmax = as_matrix(softmax_rows), misfits = as_matrix(misfit_rows);
    score_tile<Rule>(head, block, tile, lane, [&](Index i, auto score) {
        softmax.set(i, 0, score.logit);
        if (Rule::kHasMisfit) misfits.set(i, 0, score.misfit);
    });
    const Vec<T> peak = load(block.peak + lane), mean = load(gradients.mean + lane);
    sweep<Wide<T>>(0, count, [&](auto v, Index i) {
        softmax.set(i, 0, weight_under(peak, softmax.template get<decltype(v)>(i)));
    });

    const QueryLanes<T> pairs(head, block, lane);
    const Matrix<T> scores{block.scores.data + lane, kBlock<T>};
    const Matrix<T> d_scores{gradients.d_scores.data + lane, kBlock<T>};
    const Matrix<T> d_key_norm2{gradients.d_key_norm2.data, kLanes<T>};
    typename Rule::template On<Vec<T>> rule(head);
    for (Index i = 0, j = tile.begin; i < count; ++i, ++j) {
        const Vec<T> misfit = Rule::kHasMisfit ? misfit_rows[i] : Vec<T>(0);
        const Pair<Vec<T>> pair{load(scores[i]), misfit, softmax_rows[i], load(d_scores[i]), mean};
        const Pulled<Vec<T>> pulled = rule.backward(pairs, j, pair, d_key_norm2[j]);
        store(scores[i], pulled.weight);
        store(d_scores[i], pulled.d_dot);
    }
    rule.flush(gradients, lane);
}

// The one logit that all the far keys of each query share.
template <bool Student, class T>
struct FarScore {
    using V = Vec<T>;
    const rfa::Head<V> rule;
    rfa::LagSlopes<V> slopes;
    const rfa::Lag<V> terms;
    const rfa::Score<V> score;

    FarScore(const Head<T>& head, V query_norm2)
        : rule(head.template rule<Student, V>()),
          terms(rfa::far_terms(rule, slopes)),
          score(rfa::score<Student>(rule, terms, V(0), query_norm2, V(0))) {}
};

// Starts the softmax of each query from its far keys.
template <bool Student, class T>
ARRAYATTN_LOOP void weigh_far_keys(const Head<T>& head, Block<T>& block) {
    using V = Vec<T>;
    for (Index lane = 0; lane < block.lanes; lane += kLanes<T>) {
        const FarScore<Student, T> far(head, load(block.norm2 + lane));
        const V count = load(block.far_count + lane);
        store(block.peak + lane, select(V(0) < count, far.score.logit, V(kLowest<T>)));
        store(block.total + lane, count);
    }
}

template <bool Student, class T>
ARRAYATTN_LOOP void pull_far_keys(const Head<T>& head, const Block<T>& block,
                                  BlockGradients<T>& gradients) {
    using V = Vec<T>;
    rfa::Noise<V> d_noise{V(0), V(0), V(0), V(0), V(0), V(0)};
    for (Index lane = 0; lane < block.lanes; lane += kLanes<T>) {
        const FarScore<Student, T> far(head, load(block.norm2 + lane));
        const V weight = load(block.far_count + lane) *
                         weight_under(load(block.peak + lane), rounded(far.score.logit));
        const rfa::PairGradient<V> d =
            rfa::score_backward<Student>(far.rule, far.terms, far.slopes, far.score, V(0), V(0),
                                         -(weight * load(gradients.mean + lane)), V(0), d_noise);
        add_to(gradients.d_norm2 + lane, d.query_norm2);
    }
    add_noise_gradients(d_noise, gradients);
}

}  // namespace
}  // namespace arrayattn
