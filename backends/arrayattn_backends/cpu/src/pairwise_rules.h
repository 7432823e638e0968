// The score rules on vectors of pairs. V is one vector or several, for keys j, j + 1, ...
#pragma once

#include "pairwise_block.h"

namespace arrayattn {
namespace {

// Pairs with a vector of queries in the lanes.
template <class T>
class QueryLanes {
public:
    QueryLanes(const Head<T>& head, const Block<T>& block, Index lane)
        : key_times_(head.key_times), key_norm2_(head.key_norm2), position_(head.position) {
        std::memcpy(&first_key_, block.first_key + lane, kVectorBytes);
        std::memcpy(&key_count_, block.key_count + lane, kVectorBytes);
        norm2_ = load(block.norm2 + lane);
        high_ = load(block.times.high + lane), low_ = load(block.times.low + lane);
        if (head.has_table()) lags_ = head.lags.from(0, head.query_position(block.begin + lane));
    }

    template <class V>
    ARRAYATTN_INLINE V gap(Index j) const {
        return magnitude((V(high_) - broadcast<V>(key_times_.high, j)) +
                         (V(low_) - broadcast<V>(key_times_.low, j)));
    }
    template <class V>
    ARRAYATTN_INLINE V look_up(LagRow row, Index j) const {
        return gather<V>(j, [&](Index key) { return load(lags_[row] - position_[key]); });
    }
    template <class V>
    ARRAYATTN_INLINE V query_norm2() const {
        return V(norm2_);
    }
    template <class V>
    ARRAYATTN_INLINE V key_norm2(Index j) const {
        return broadcast<V>(key_norm2_, j);
    }

    // Minus infinity where the key is outside the query's range.
    template <class V>
    ARRAYATTN_INLINE V hide(V logit, Index j) const {
        if constexpr (V::kCount == 1) {
            return Word<T>(j) - first_key_ < key_count_ ? logit.raw : V(-kInfinity).raw;
        } else {
            return {hide(logit.a, j), hide(logit.b, j + V::Half::kCount)};
        }
    }

private:
    typename Vec<T>::Words first_key_, key_count_;
    Vec<T> norm2_, high_, low_;
    const SplitTimes<T> key_times_;
    const T* key_norm2_;
    const Index* position_;
    Matrix<T> lags_{};
};

// Pairs of one query, with the keys from j on in the lanes of one vector.
template <class T>
struct KeyLanes {
    const Head<T>& head;
    const Block<T>& block;
    Index query;

    template <class V>
    ARRAYATTN_INLINE V gap(Index j) const {
        return magnitude((V(block.times.high[query]) - load(head.key_times.high + j)) +
                         (V(block.times.low[query]) - load(head.key_times.low + j)));
    }
    template <class V>
    ARRAYATTN_INLINE V query_norm2() const {
        return V(block.norm2[query]);
    }
    template <class V>
    ARRAYATTN_INLINE V key_norm2(Index j) const {
        return load(head.key_norm2 + j);
    }
};

// A pair on its way back: what the forward pass found, and the gradients that reach it.
template <class V>
struct Pair {
    V dot, misfit, softmax;
    V d_weight, mean;  // cotangent.v, and its mean under the weights
};

// What a pair gives to the products of the backward pass.
template <class V>
struct Pulled {
    V weight, d_dot;
};

// A rule's `backward` keeps its sums over keys until `flush`.
template <bool Alibi>
struct DotProductRule {
    static constexpr bool kHasMisfit = false;

    template <class V, class T = typename V::Scalar>
    class On {
    public:
        explicit On(const Head<T>& head) : slope_(Alibi ? head.slope : 0), d_slope_(0) {}

        template <class Pairs>
        ARRAYATTN_INLINE rfa::Score<V> score(const Pairs& pairs, Index j, V dot) const {
            return {Alibi ? dot - slope_ * pairs.template gap<V>(j) : dot, V(0), V(0)};
        }
        template <class Pairs>
        ARRAYATTN_INLINE V weight(const Pairs&, Index, V softmax) const {
            return softmax;
        }
        ARRAYATTN_INLINE Pulled<V> backward(const QueryLanes<T>& pairs, Index j,
                                            const Pair<V>& pair, T*) {
            const V d_logit = pair.softmax * (pair.d_weight - pair.mean);
            if constexpr (Alibi) d_slope_ = d_slope_ - d_logit * pairs.template gap<V>(j);
            return {pair.softmax, d_logit};
        }
        ARRAYATTN_INLINE void flush(BlockGradients<T>& to, Index) const {
            if constexpr (Alibi) to.d_parameters[kSlope] = to.d_parameters[kSlope] + d_slope_;
        }

    private:
        V slope_, d_slope_;
    };
};

template <class V, class T>
ARRAYATTN_INLINE void add_noise_gradients(const rfa::Noise<V>& d, BlockGradients<T>& to) {
    const V rows[] = {d.mu, d.sigma2, d.eta2, d.gamma2, d.nu, d.tau};
    ARRAYATTN_UNROLL
    for (int r = 0; r < 6; ++r) to.d_parameters[r] = to.d_parameters[r] + rows[r];
}

template <bool Student, bool Table>
struct RobustRule {
    static constexpr bool kHasMisfit = true;

    template <class V, class T = typename V::Scalar>
    class On {
    public:
        explicit On(const Head<T>& head) : head_(head.template rule<Student, V>()) {}

        template <class Pairs>
        ARRAYATTN_INLINE rfa::Score<V> score(const Pairs& pairs, Index j, V dot) const {
            rfa::LagSlopes<V> unused;
            return score(pairs, j, lag(pairs, j, unused), dot);
        }
        template <class Pairs>
        ARRAYATTN_INLINE V weight(const Pairs& pairs, Index j, V softmax) const {
            rfa::LagSlopes<V> unused;
            return softmax * lag(pairs, j, unused).decay;
        }
        ARRAYATTN_INLINE Pulled<V> backward(const QueryLanes<T>& pairs, Index j,
                                            const Pair<V>& pair, T* d_key_norm2) {
            rfa::LagSlopes<V> slopes;
            const rfa::Lag<V> terms = lag(pairs, j, slopes);
            rfa::Score<V> s = score(pairs, j, terms, pair.dot);
            s.misfit = pair.misfit;  // so that the logarithm is not taken again
            const V d_decay = pair.softmax * pair.d_weight;
            const rfa::PairGradient<V> d = rfa::score_backward<Student>(
                head_, terms, slopes, s, pair.dot, pairs.template key_norm2<V>(j),
                pair.softmax * (terms.decay * pair.d_weight - pair.mean), d_decay, d_noise_);
            d_query_norm2_ = d_query_norm2_ + d.query_norm2;
            add_to(d_key_norm2, d.key_norm2);
            return {pair.softmax * terms.decay, d.dot};
        }
        ARRAYATTN_INLINE void flush(BlockGradients<T>& to, Index lane) const {
            add_to(to.d_norm2 + lane, d_query_norm2_);
            add_noise_gradients(d_noise_, to);
        }

    private:
        template <class Pairs>
        ARRAYATTN_INLINE rfa::Lag<V> lag(const Pairs& pairs, Index j,
                                         rfa::LagSlopes<V>& slopes) const {
            if constexpr (Table) {
                const auto row = [&](LagRow r) { return pairs.template look_up<V>(r, j); };
                slopes = {row(kDecayByMu), row(kByMu), row(kBySigma2)};
                return {row(kDecay), row(kPrecision), row(kLogVariance)};
            } else {
                return rfa::lag_terms<kIsDouble<T>>(head_, pairs.template gap<V>(j), slopes);
            }
        }
        template <class Pairs>
        ARRAYATTN_INLINE rfa::Score<V> score(const Pairs& pairs, Index j, const rfa::Lag<V>& terms,
                                             V dot) const {
            return rfa::score<Student>(head_, terms, dot, pairs.template query_norm2<V>(),
                                       pairs.template key_norm2<V>(j));
        }

        const rfa::Head<V> head_;
        rfa::Noise<V> d_noise_{V(0), V(0), V(0), V(0), V(0), V(0)};
        V d_query_norm2_{0.0};
    };
};

// Calls use(rule) with the head's rule, and returns what it returns.
template <bool Table, class T, class Use>
auto with_rule(const Head<T>& head, Use use) {
    if (head.call.rule == Rule::kStudent) return use(RobustRule<true, Table>());
    if (head.call.rule == Rule::kGaussian) return use(RobustRule<false, Table>());
    return head.call.alibi.data ? use(DotProductRule<true>()) : use(DotProductRule<false>());
}

// The same for tiles, whose lags come from the head's table if it has one.
template <class T, class Use>
auto with_tile_rule(const Head<T>& head, Use use) {
    return head.has_table() ? with_rule<true>(head, use) : with_rule<false>(head, use);
}

}  // namespace
}  // namespace arrayattn
