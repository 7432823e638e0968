// Runs the elementwise work of our own recurrences from its generated source.
#include "recurrent_call.h"

#ifdef ARRAYATTN_SET_EXISTS
#include "operations.h"

namespace arrayattn {
namespace {

#define RULE_FUNCTION static ARRAYATTN_INLINE
#define RULE_CONTEXT const At&
#define RULE_INFINITY kInfinity

template <class V, class T = typename V::Scalar>
struct Rows {
    using Float = V;

    T* const* places;
    Index first;

    ARRAYATTN_INLINE V get(int n) const {
        return gather<V>(first, [&](Index row) { return load(places[n] + row * kLanes<T>); });
    }
    ARRAYATTN_INLINE void set(int n, V x) const {
        scatter(first, x, [&](Index row, Vec<T> one) { store(places[n] + row * kLanes<T>, one); });
    }
};

// A slot has room for the rows that round the count up.
template <class Run, class T>
ARRAYATTN_LOOP void run_rows(T* const* places, Index count) {
    using V = Two<Vec<T>>;
    for (Index row = 0; row < count; row += V::kCount) Run::run(Rows<V>{places, row});
}

#include "generated/runs.h"

}  // namespace

template <InstructionSet, class T>
const CompiledRun<T>* compiled_runs() {
    return kCompiledRuns<T>;
}

template const CompiledRun<float>* compiled_runs<InstructionSet(ARRAYATTN_SET), float>();
template const CompiledRun<double>* compiled_runs<InstructionSet(ARRAYATTN_SET), double>();

}  // namespace arrayattn
#endif
