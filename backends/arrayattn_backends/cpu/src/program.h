// A formula as program.py encodes it, and the memory that its stages work on. Like calls.h, this
// file must define no function.
#pragma once

#include "calls.h"

namespace arrayattn {

// What a value depends on. It is also an operand's kind.
enum Scope { kHead, kQuery, kKey, kLag, kPair };
enum Type { kFloat, kInt, kBool };  // a boolean is stored as the float 0 or 1

// The first four stages find the terms of a Scope. The others are about pairs.
enum Stage { kHeadStage, kQueryStage, kKeyStage, kLagStage, kLogit, kWeight, kPull, kStages };

// A stage runs on at most this many rows, each one vector.
constexpr Index kMostRows = 48;
constexpr int kMostOperands = 64, kMostGradients = kMostOperands + 3;

// Where values are kept. The first four hold the terms of a Scope.
enum BankName {
    kConstants = kLag + 1,
    kPassing,  // temporaries within a run of cheap operations, which need only a bundle of rows
    kTemporaries,
    kGiven,          // slot 0 is the width, a squared norm, the offset or time lag; then operands
    kGradients,      // one for each pair
    kSums,           // gradients summed over the rows
    kDots,           // which become the weights
    kProbabilities,  // which were the logits
    kDWeights,       // which become the dots' gradients
    kMeans,
    kBanks
};

// In the order of program.py's list. Those before kFloor are cheap: they work on a value held in
// registers, and only the first two write. The others work on whole slots: floats, then integers.
// clang-format off
enum Op {
    kStore, kAccumulate, kKeepLive, kNegative, kAbs, kSqrt, kNonnegative, kLogicalNot,
    kLoad, kAdd, kSubtract, kSubtractFrom, kMultiply, kDivide, kDivideInto, kMaximum, kMinimum,
    kLess, kLessEqual, kEqual, kNotEqual, kLogicalAnd, kLogicalOr, kKeepWhere, kKeepUnless,
    kWhere, kUnless, kMultiplyAdd,
    kFloor, kExp, kExpm1, kLog, kLog1p, kSin, kCos, kTanh,
    kRemainder, kPow, kLogaddexp,
    kToFloat, kIntLess, kIntLessEqual, kIntEqual, kIntNotEqual,
    kIntCopy, kIntNegative, kIntAbs, kIntInvert,
    kIntAdd, kIntSubtract, kIntMultiply, kIntFloorDivide, kIntRemainder, kIntMaximum, kIntMinimum,
    kIntAnd, kIntOr,
    kIntWhere,
    kEndOfStage
};
// clang-format on

struct Place {
    int bank, slot;
};

// How `Evaluator` usually lays out a bank's rows.
enum Layout { kOneBundle, kPacked, kOneRow, kSliding, kInTile, kAny, kLayouts };
constexpr int kEndOfRun = int(kFloor) * kLayouts;

struct Instruction {
    Op op;
    Place to, from[3];
    int label;  // op * kLayouts + layout if it is cheap, or else kEndOfRun
};

struct Operand {
    Scope kind;
    Type type;
};

// Whose gradient this is: an operand's place, or one of these.
enum { kOfNorm2 = -1, kOfTimeLag = -2, kUnwanted = -3 };
struct Gradient {
    Scope scope;
    int of;
};

// The slots of each bank up to the temporaries.
struct Sizes {
    int floats[kTemporaries + 1], ints[kTemporaries + 1];
};

struct Program {
    Index fingerprint;  // of the compiled formula that stands for the instructions, or zero
    bool softmax, logit_is_dot, has_gain, reads_query_norm2, reads_key_norm2, reads_time_lag;
    int operand_count, gradient_count;
    Operand operands[kMostOperands];
    Gradient gradients[kMostGradients];
    Sizes sizes;
    const double* float_constants;
    const Index* int_constants;
    const Instruction* stages[kStages];  // each ends with kEndOfStage
};

// Row r of a slot starts at slot * stride + r * step.
template <class T>
struct Bank {
    T* floats;
    Index* ints;
    Index stride, step;
};

template <class T>
struct Frame {
    const Program* program;
    bool backward;
    Bank<T> banks[kBanks];
};

// A compiled stage may round `rows` up to a multiple of this.
constexpr Index kRowsTogether = 4;

template <class T>
using RunStage = void (*)(const Frame<T>&, Stage, Index rows);

template <InstructionSet, class T>
void interpret(const Frame<T>&, Stage, Index rows);
template <InstructionSet, class T>
void run_instructions(const Frame<T>&, const Instruction*, Index rows);  // up to kEndOfStage

template <class T>
struct CompiledFormula {
    Index fingerprint;
    int operand_count, gradient_count;
    Sizes forward, backward;
    RunStage<T> run;
};

// Null if there is none with this fingerprint.
template <InstructionSet, class T>
const CompiledFormula<T>* find_compiled(Index fingerprint);

}  // namespace arrayattn
