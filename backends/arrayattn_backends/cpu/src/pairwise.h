// The pairwise engine: chooses the workers for a call.
#pragma once

#include "few_queries.h"
#include "pairwise_backward.h"
#include "pairwise_forward.h"

namespace arrayattn {
namespace {

// How far each head is likely to look, in positions, for balancing the threads.
template <class T>
const double* estimate_reach(const PairwiseCall& call, Scratch& scratch) {
    double* reach = take<double>(scratch, call.shape.heads);
    double step = 1;
    if (call.key_times.data) {
        Index last = call.shape.keys - 1;
        while (last > 0 && call.key_mask.data && !element<unsigned char>(call.key_mask, 0, last)) {
            --last;
        }
        const double span =
            element<double>(call.key_times, 0, last) - element<double>(call.key_times, 0, 0);
        step = span > 0 ? span / call.shape.keys : 0;
    }
    for (Index h = 0; h < call.shape.heads; ++h) {
        reach[h] = step > 0 && step < kInfinity ? shortest_cutoff<T>(call, h) / step : kInfinity;
    }
    return reach;
}

template <class T>
void pairwise(const PairwiseCall& call) {
    const bool backward = call.cotangent.data;
    Scratch scratch;
    const bool* again = nullptr;
    if (!backward && has_few_queries<T>(call)) {
        again = attend_few_queries<T>(call, scratch);
        if (!again) return;
    }
    PairwisePlan plan = plan_pairwise(call, kBlock<T>, estimate_reach<T>(call, scratch), scratch);
    if (again) {
        Index kept = 0;
        for (Index n = 0; n < plan.count; ++n) {
            const PairwiseTask task = plan.tasks[n];
            if (again[task.item * call.shape.heads + task.head]) plan.tasks[kept++] = task;
        }
        plan.count = kept;
    }
    const Index claims = (plan.count + plan.together - 1) / plan.together;
    if (backward) return run_workers<PairwiseBackward<T>>(plan.threads, claims, plan);
    run_workers<PairwiseForward<T>>(plan.threads, claims, plan);
}

}  // namespace
}  // namespace arrayattn
