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
// In numbers of its keys and values.
constexpr Index kShortHead = 4096, kMostTogether = 16;
constexpr Index kFarthestStart = Index(1) << 41;

template <class T>
Index entry(const Array& x, Index item, Index place = 0) {
    return static_cast<const T*>(x.data)[item * x.stride[0] + place * x.stride[1]];
}

// The cost, in pairs, of the block of queries that starts at `begin`.
double block_cost(const PairwiseCall& call, Index item, Index head, Index begin, Index block,
                  double reach) {
    const Index rows = std::min(block, call.shape.queries - begin);
    const Piece piece = last_piece(call, item, 0, begin, begin + rows / 2 + 1);
    const double middle = piece.start + begin + rows / 2.0;
    const double first = std::max<double>(piece.first, middle - std::min<double>(call.left, reach));
    const double last = std::min<double>(piece.stop, middle + std::min<double>(call.right, reach));
    const LiveRuns runs = live_runs(call, item, head, begin);
    double keys = 0;
    for (const Span* run = runs.first; run < runs.stop; ++run) {
        const double from = std::max<double>(first, run->begin);
        keys += std::max(0.0, std::min<double>(last, run->end) - from);
    }
    const Index rows_at_full_speed = 8;  // with fewer, reading the keys sets the pace
    return std::max(rows, rows_at_full_speed) * keys + rows * kPairsPerToken;
}

// Where a head's runs start, and then where the last one ends.
void cut(const PairwiseCall& call, Index item, Index head, Index block, double reach, double cost,
         double runs, std::vector<Index>& cuts) {
    cuts.assign(1, 0);
    double done = 0;
    for (Index i = 0; runs > 1 && i < call.shape.queries; i += block) {
        const double next = block_cost(call, item, head, i, block, reach);
        if (i > 0 && done + next / 2 >= cost * cuts.size() / runs) cuts.push_back(i);
        done += next;
    }
    cuts.push_back(call.shape.queries);
}

}  // namespace

Piece last_piece(const PairwiseCall& call, Index item, Index head, Index begin, Index end) {
    const Index keys = call.shape.keys;
    const Index given =
        call.query_starts.data ? entry<Index>(call.query_starts, item) : call.query_start;
    const Index start = std::clamp(given, -kFarthestStart, kFarthestStart), last = start + end - 1;
    if (!call.first.data) return {item, head, begin, end, start, 0, keys};
    if (last < 0) return {item, head, begin, end, start, 0, 0};
    Index first = keys, stop = keys;
    if (last < keys) {
        first = std::clamp<Index>(entry<std::int32_t>(call.first, item, last), 0, last);
        stop = std::clamp<Index>(entry<std::int32_t>(call.stop, item, last), last + 1, keys);
    }
    return {item, head, std::max(begin, first - start), end, start, first, stop};
}

LiveRuns live_runs(const PairwiseCall& call, Index item, Index head, Index query) {
    static constexpr Span kAll{0, kFarthestStart};
    const LiveTiles& live = call.live;
    if (!live.starts) return {&kAll, &kAll + 1, kAll, call.shape.queries};
    const Index row = query / live.height;
    const Index* const starts = live.starts + (item * call.shape.heads + head) * live.rows + row;
    const Span *const first = live.runs + starts[0], *const stop = live.runs + starts[1];
    const Span hull = first < stop ? Span{first->begin, stop[-1].end} : Span{0, 0};
    return {first, stop, hull, std::min((row + 1) * live.height, call.shape.queries)};
}

Index end_of_sight(const PairwiseCall& call, Index item, Index end) {
    if (end == 0) return 0;
    if (end == call.shape.queries) return call.shape.keys;
    const Piece piece = last_piece(call, item, 0, end - 1, end);
    return std::clamp(piece.start + end + call.right, piece.first, piece.stop);
}

PairwisePlan plan_pairwise(const PairwiseCall& call, Index block, const double* reach,
                           Scratch& scratch) {
    const Shape& shape = call.shape;
    const bool items_differ = call.first.data || call.query_starts.data || call.live.starts;
    const Index kinds = items_differ ? shape.batch : 1;
    std::vector<double> cost(shape.heads * kinds), head_cost(shape.heads);
    for (Index h = 0; h < shape.heads; ++h) {
        for (Index item = 0; item < kinds; ++item) {
            double& sum = cost[h * kinds + item];
            for (Index i = 0; i < shape.queries; i += block) {
                sum += block_cost(call, item, h, i, block, reach[h]);
            }
            head_cost[h] += sum * (shape.batch / kinds);
        }
    }
    const double total = std::accumulate(head_cost.begin(), head_cost.end(), 0.0);
    const double per_pair =
        (shape.width + shape.value_width + 32) * (call.cotangent.data ? 2.5 : 1);
    const Threads threads = choose_threads(call.threads, total * per_pair);
    const double pieces = threads.useful == 1 ? 1 : threads.useful * kTasksPerThread;

    // The dearest heads go first. A head's batch items stay together, to share its rotations.
    std::vector<Index> order(shape.heads);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](Index a, Index b) { return head_cost[a] > head_cost[b]; });

    std::vector<PairwiseTask> tasks;
    std::vector<Index> cuts;
    // Heads that add to one gradient take turns at each run, so they are cut alike, and finely.
    if (call.shares_pair_gradient) cut(call, 0, 0, block, reach[0], cost[0], pieces, cuts);
    for (Index h : order) {
        for (Index item = 0; item < shape.batch; ++item) {
            if (item < kinds && !call.shares_pair_gradient) {
                const double own = cost[h * kinds + item];
                const double runs = std::ceil(own / total * pieces - 0.1);
                cut(call, item, h, block, reach[h], own, runs, cuts);
            }
            for (std::size_t run = 1; run < cuts.size(); ++run) {
                tasks.push_back({item, h, cuts[run - 1], cuts[run], 0});
            }
        }
    }
    auto* kept = static_cast<PairwiseTask*>(scratch.take(tasks.size() * sizeof(PairwiseTask)));
    std::copy(tasks.begin(), tasks.end(), kept);
    const Index count = tasks.size();
    const bool are_short =
        std::max(shape.queries, shape.keys) * (shape.width + shape.value_width) <= kShortHead;
    const Index together = are_short ? std::clamp<Index>(count / pieces, 1, kMostTogether) : 1;
    return {&call, kept, count, together, threads, Index(cuts.size()) - 1};
}

}  // namespace arrayattn
