// The work between the matrix products: from dot products to weights, and back.
#pragma once

#include "pairwise_rules.h"

namespace arrayattn {
namespace {

// One step of the streaming softmax, for the vector of queries at `lane`. The tile's dot products
// become weights, and `rescale` says what the output so far is worth under the new peak.
template <class Rule, class T>
ARRAYATTN_LOOP void weigh_tile(const Head<T>& head, Block<T>& block, Tile tile, Index lane) {
    const QueryLanes<T> pairs(head, block, lane);
    const Matrix<T> scores{block.scores.data + lane, kBlock<T>};
    const bool ragged = block.is_ragged(tile, lane);
    const typename Rule::template On<Wide<T>> wide(head);
    const typename Rule::template On<Vec<T>> single(head);
    const auto rule = [&](auto v) -> const auto& {
        if constexpr (decltype(v)::kCount == 1)
            return single;
        else
            return wide;
    };

    const Vec<T> old_peak = load(block.peak + lane);
    Vec<T> peak = old_peak, total(0);
    sweep<Wide<T>>(0, tile.end - tile.begin, [&](auto v, Index i) {
        auto logit = rule(v).logit(pairs, tile.begin + i, scores.template get<decltype(v)>(i));
        if (ragged) logit = pairs.hide(logit, tile.begin + i);
        scores.set(i, 0, logit);
        peak = larger(fold<Maximum>(logit), peak);
    });
    sweep<Wide<T>>(0, tile.end - tile.begin, [&](auto v, Index i) {
        using V = decltype(v);
        const V softmax = exp_of(scores.template get<V>(i) - V(peak));
        total = total + fold<Sum>(softmax);
        scores.set(i, 0, rule(v).weight(pairs, tile.begin + i, softmax));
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
                               rule.logit(pairs, begin + i, load(scores + i)), V(-kInfinity));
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

// The weight of a logit, before division by the total. The logit is rounded as it was going
// forward: if it is large, the least difference would change its weight.
template <class V, class T>
ARRAYATTN_INLINE V weight_under(Vec<T> peak, V logit) {
    return exp_of(smaller(V(0), rounded(logit) - V(peak)));
}

template <class Rule, class V, class T>
ARRAYATTN_INLINE Index pull_keys(const Head<T>& head, const Block<T>& block,
                                 BlockGradients<T>& gradients, Tile tile, Index lane, Index i) {
    const Index count = tile.end - tile.begin;
    if (i + V::kCount > count) return i;
    const QueryLanes<T> pairs(head, block, lane);
    const Matrix<T> scores{block.scores.data + lane, kBlock<T>};
    const Matrix<T> d_scores{gradients.d_scores.data + lane, kBlock<T>};
    const Matrix<T> d_key_norm2{gradients.d_key_norm2.data, kLanes<T>};
    const bool ragged = block.is_ragged(tile, lane);
    const Vec<T> peak = load(block.peak + lane), mean = load(gradients.mean + lane);
    typename Rule::template On<V> rule(head);
    for (; i + V::kCount <= count; i += V::kCount) {
        const Index j = tile.begin + i;
        const auto softmax = [&](V logit) {
            return weight_under(peak, ragged ? pairs.hide(logit, j) : logit);
        };
        const Pulled<V> pulled =
            rule.backward(pairs, j, scores.template get<V>(i), d_scores.template get<V>(i), V(mean),
                          softmax, d_key_norm2);
        scores.set(i, 0, pulled.weight);
        d_scores.set(i, 0, pulled.d_dot);
    }
    rule.flush(gradients, lane);
    return i;
}

// Turns a tile's dot products into weights, and the gradients of its weights into those of the dot
// products, for the vector of queries at `lane`.
template <class Rule, class T>
ARRAYATTN_LOOP void pull_tile(const Head<T>& head, const Block<T>& block,
                              BlockGradients<T>& gradients, Tile tile, Index lane) {
    const Index done = pull_keys<Rule, Two<Vec<T>>>(head, block, gradients, tile, lane, 0);
    pull_keys<Rule, Vec<T>>(head, block, gradients, tile, lane, done);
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
        const V weight =
            load(block.far_count + lane) * weight_under(load(block.peak + lane), far.score.logit);
        const rfa::PairGradient<V> d =
            rfa::score_backward<Student>(far.rule, far.terms, far.slopes, far.score, V(0), V(0),
                                         -(weight * load(gradients.mean + lane)), V(0), d_noise);
        add_to(gradients.d_norm2 + lane, d.query_norm2);
    }
    add_noise_gradients(d_noise, gradients);
}

}  // namespace
}  // namespace arrayattn
