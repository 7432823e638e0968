#include "pairwise_plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace arrayattn {
namespace {

// More tasks balance better, but each run of a head packs its own keys.
constexpr double kTasksPerThread = 4;
// Reading, packing and writing a query and a key costs about as much as this many pairs.
constexpr double kPairsPerToken = 32;

// The cost, in pairs, of the block of queries that starts at `begin`.
double block_cost(const PairwiseCall& call, Index begin, Index block, double reach) {
    const Shape& shape = call.shape;
    const double rows = std::min(block, shape.queries - begin);
    const double middle = shape.keys - shape.queries + begin + rows / 2;
    const double first = std::max(0.0, middle - std::min<double>(call.left, reach));
    const double last = std::min<double>(shape.keys, middle + std::min<double>(call.right, reach));
    const double rows_at_full_speed = 8;  // with fewer, reading the keys sets the pace
    return std::max(rows, rows_at_full_speed) * std::max(0.0, last - first) + rows * kPairsPerToken;
}

}  // namespace

PairwisePlan plan_pairwise(const PairwiseCall& call, Index block, const double* reach,
                           Scratch& scratch) {
    const Shape& shape = call.shape;
    std::vector<double> cost(shape.heads);
    for (Index h = 0; h < shape.heads; ++h) {
        for (Index i = 0; i < shape.queries; i += block)
            cost[h] += block_cost(call, i, block, reach[h]);
    }
    const double total = shape.batch * std::accumulate(cost.begin(), cost.end(), 0.0);
    const double per_pair =
        (shape.width + shape.value_width + 32) * (call.cotangent.data ? 2.5 : 1);
    const Threads threads = choose_threads(call.threads, total * per_pair);
    const double share = threads.useful == 1 ? total : total / (threads.useful * kTasksPerThread);

    // The dearest heads go first. A head's batch items stay together, to share its rotations.
    std::vector<Index> order(shape.heads);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](Index a, Index b) { return cost[a] > cost[b]; });

    std::vector<PairwiseTask> tasks;
    std::vector<Index> cuts;
    for (Index h : order) {
        const double runs = std::max(1.0, std::ceil(cost[h] / share - 0.1));
        cuts.assign(1, 0);
        double done = 0;
        for (Index i = 0; runs > 1 && i < shape.queries; i += block) {
            const double next = block_cost(call, i, block, reach[h]);
            if (i > 0 && done + next / 2 >= cost[h] * cuts.size() / runs) cuts.push_back(i);
            done += next;
        }
        cuts.push_back(shape.queries);
        for (Index item = 0; item < shape.batch; ++item) {
            for (std::size_t run = 1; run < cuts.size(); ++run) {
                tasks.push_back({item, h, cuts[run - 1], cuts[run], 0});
            }
        }
    }
    auto* kept = static_cast<PairwiseTask*>(scratch.take(tasks.size() * sizeof(PairwiseTask)));
    std::copy(tasks.begin(), tasks.end(), kept);
    return {&call, kept, static_cast<Index>(tasks.size()), threads};
}

}  // namespace arrayattn
