// A call of the recurrent engine, after `Recurrent` in problems.py, with the programs that
// step_program.py writes. It must define no function.
#pragma once

#include "program.h"

namespace arrayattn {

constexpr int kMostTaps = 32, kMostInputs = 24, kNone = -1;

// A value is a number for each token, or a vector. An operand may also be a head's numbers.
enum Axis { kToken, kLikeK, kLikeV, kAxes, kPerHead = kAxes };

// Where the state meets a vector x like k: it gives y = addend + x.S, or takes S += x y. Each
// field is a slot, or kNone if that is not needed.
struct Tap {
    int x, scaled, d_x;  // like k
    int y, d_y, addend;  // like v
};

// A token reads the state, decays it, writes to it, and reads it again.
enum Moment { kBefore, kWrite, kAfter, kMoments };

// Beside kCompute, `from` and `to` are slots unless this says otherwise.
enum ActionKind {
    kCompute,        // instructions, from the `from`th on
    kCompiled,       // the `from`th compiled run, on the `with` places from the `to`th on
    kLoadOperand,    // from an operand's place
    kLoadCotangent,  //
    kRestore,        // from the number of a value that the first pass kept
    kKeep,           // to that number
    kStoreOutput,    //
    kStoreGradient,  // to an operand's place
    kAddToHead,      // to the number of a head's value, whose gradient is a sum over everything
    kSum,            // over the features
    kLargest,        //
    kSeries,         // the rest as in graph.py; `with` is the head value of the table's first entry
    kSeriesSlope,    //
    kSeriesMoments,  // `to` is the slot of dy
    kEarlierPeak,    //
    kRunningTotal,   // `with` is the decay's slot
    kLaterTotal,     //
    kActionKinds
};

struct Action {
    ActionKind kind;
    Axis axis;
    int to, from, with;
};

constexpr int kMostPlaces = 32;

// A run of elementwise work from src/generated/runs.h. It takes its inputs' rows, then its
// outputs'.
template <class T>
struct CompiledRun {
    Index fingerprint;
    int places;
    void (*run)(T* const* rows, Index count);
};

// There is one of these tables for each instruction set, which ends with a null run.
template <InstructionSet, class T>
const CompiledRun<T>* compiled_runs();

struct HeadValue {
    int place, entry;
};

// One pass over the tokens: actions before the step, the step, and actions after it.
struct StepProgram {
    int slots[kAxes], kept;
    Sizes sizes;
    const double* constants;
    const Instruction* instructions;
    int head_value_count;  // they follow the two widths in their bank
    const HeadValue* head_values;
    int order;
    const double* basis;  // three numbers for each order
    const Place* places;  // an axis, and a slot
    const Action* actions[2];
    int action_count[2];

    Axis decay_axis;
    int decay, growth, shrinkage, factor;  // of that axis; `decay` is kNone if there is none
    int d_decay;                           // like k
    Tap taps[kMoments][kMostTaps];
    int tap_count[kMoments];
    bool has_feedback;
};

struct RecurrentInput {
    Axis kind;
    bool is_bool;
    Data values;
    Index group;     // the heads of the call that share one of its own
    Index entries;   // of a head's
    Array gradient;  // with all the call's heads, or absent
};

// The state, and the two vectors that a formula may carry beside it.
struct RecurrentState {
    Array state, peak, total;
};

struct RecurrentCall {
    Index batch, heads, state_heads, tokens, width, value_width;
    int threads;
    // A backward call first runs `recording`, to find the state at the start of each chunk.
    const StepProgram *program, *recording;
    int input_count;
    RecurrentInput inputs[kMostInputs];
    Array key_mask, stops;
    RecurrentState initial, last;
    Index initial_group;
    Array out;
    Data cotangent;
    Array d_last, d_initial;
};

}  // namespace arrayattn
