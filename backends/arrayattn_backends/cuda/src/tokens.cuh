// What the pairwise kernels know of each token beside its rows, and RFA's rotations.
#include "common.cuh"
#include "score_rules.h"

constexpr int TILE = 32;

struct alignas(16) Tokens {
    float norm2[TILE];                      // of the features, after rounding
    float time_high[TILE], time_low[TILE];  // their sum is the time
    float hidden[TILE];                     // 1 for a masked key and past the end
    float value_norm2[TILE];                // keys only
    float peak[TILE], share[TILE];          // queries, backward: weight = exp(logit - peak) share
    float delta[TILE];                      // queries, backward: cotangent.out
};

// Where a head's records begin in an array of shape (B, H, tiles).
DEVICE long long first_tile(const Pairwise& a, const Side& side, int batch, int head) {
    return (static_cast<long long>(batch) * a.heads + head) * side.tiles;
}

DEVICE double time_of(const Side& side, int batch, int row) {
    if (!side.times.data) return side.position + row;
    return Rows(side.times, batch, 0).at<double>(row);
}

DEVICE rfa::Head<float> head_parameters(const Pairwise& a, int head) {
    const Rows rows(a.noise, 0, head);
    const rfa::Noise<float> noise = {rows.at<float>(0), rows.at<float>(1), rows.at<float>(2),
                                     rows.at<float>(3), rows.at<float>(4), rows.at<float>(5)};
    const float channels = a.queries.features.width / 2;
    return a.student ? rfa::make_head<true>(noise, channels)
                     : rfa::make_head<false>(noise, channels);
}

// The frequencies of this thread's four complex channels, in turns per unit of time.
struct Frequencies {
    double turns[4];

    DEVICE Frequencies(const Pairwise& a, int head) {
        const Rows omega(a.omega, 0, head);
        UNROLLED for (int c = 0; c < 4; ++c) {
            const int channel = own_column() / 2 + c;
            double radians = 0.0;
            if (channel < a.omega.width) {
                radians = a.wide_omega ? omega.at<double>(0, channel) : omega.at<float>(0, channel);
            }
            turns[c] = radians * 0.15915494309189535;
        }
    }
};

// exp(i omega time). Whole turns are dropped in float64, so late tokens keep their phase.
struct Rotation {
    float cosine[4], sine[4];

    DEVICE Rotation(const Frequencies& frequencies, double time) {
        UNROLLED for (int c = 0; c < 4; ++c) {
            const double turns = frequencies.turns[c] * time;
            const float rest = static_cast<float>(turns - rint(turns));
            if constexpr (NARROW) {
                __sincosf(6.283185307179586f * rest, &sine[c], &cosine[c]);
            } else {
                sincospif(2.0f * rest, &sine[c], &cosine[c]);
            }
        }
    }

    DEVICE Eight operator()(const Eight& x) const {
        Eight turned;
        UNROLLED for (int c = 0; c < 4; ++c) {
            turned[2 * c] = x[2 * c] * cosine[c] - x[2 * c + 1] * sine[c];
            turned[2 * c + 1] = x[2 * c] * sine[c] + x[2 * c + 1] * cosine[c];
        }
        return turned;
    }
};
