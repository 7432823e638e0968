// Divides a pairwise call among threads. Like calls.h, this file must define no function.
#pragma once

#include "pairwise_call.h"
#include "runtime.h"

namespace arrayattn {

// A run of one head's queries. A head's runs are consecutive tasks, the first queries first.
struct PairwiseTask {
    Index item, head, begin, end;
    int finished;
};

// Those of a task's queries that are in one document, which is then an attention of its own.
struct Piece {
    Index item, head, begin, end;
    Index start;        // the position of query 0
    Index first, stop;  // the positions of the document's keys
};

// The piece that ends before query `end`, and starts no sooner than `begin`. Whatever the segments
// hold, it has a query, and its keys exist.
Piece last_piece(const PairwiseCall&, Index item, Index head, Index begin, Index end);

// The runs of positions that a query's row of tiles visits, in order. Without a list there is one.
struct LiveRuns {
    const Span *first, *stop;
    Span hull;
    Index end_query;  // of the row
};
LiveRuns live_runs(const PairwiseCall&, Index item, Index head, Index query);

// One past the last position that any query before `end` may see; after the last query, all.
Index end_of_sight(const PairwiseCall&, Index item, Index end);

struct PairwisePlan {
    const PairwiseCall* call;
    PairwiseTask* tasks;
    Index count;
    Index together;  // short tasks are claimed in groups of this many
    Threads threads;
    Index runs;  // of every head, if they share a pair's gradient
};

// Runs start at multiples of `block`. `reach[h]` estimates how far head h looks, in positions.
// The plan depends on the call alone, never on timing, so sums keep their order from run to run.
PairwisePlan plan_pairwise(const PairwiseCall&, Index block, const double* reach, Scratch&);

}  // namespace arrayattn
