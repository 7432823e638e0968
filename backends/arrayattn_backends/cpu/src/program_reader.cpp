#include "program_reader.h"

#include <cstring>

namespace arrayattn {
namespace {

constexpr Index kMostInstructions = 1 << 16;

template <class... Names>
constexpr unsigned banks(Names... names) {
    return (0u | ... | (1u << names));
}

unsigned readable(int stage) {
    const unsigned always = banks(kHead, kConstants, kTemporaries, kGiven);
    if (stage < kLogit) return always | banks(stage);
    const unsigned of_pairs = always | banks(kQuery, kKey, kLag, kDots, kProbabilities);
    return stage == kPull ? of_pairs | banks(kDWeights, kMeans) : of_pairs;
}

unsigned writable(int stage) {
    if (stage < kLogit) return banks(kTemporaries, stage);
    if (stage == kLogit) return banks(kTemporaries, kProbabilities);
    if (stage == kWeight) return banks(kTemporaries, kDots);
    return banks(kTemporaries, kDots, kDWeights, kGradients, kSums);
}

Layout layout_of(int bank, int stage) {
    if (stage < kLogit && bank == stage) return kAny;  // the table that the stage fills
    if (bank == kPassing) return kOneBundle;
    if (bank == kLag) return kSliding;
    if (banks(kHead, kQuery, kConstants, kSums, kMeans) >> bank & 1) return kOneRow;
    return banks(kDots, kDWeights) >> bank & 1 ? kInTile : kPacked;
}

int arity(Op op) {
    if (op < kFloor) return op < kLoad ? 0 : op < kWhere ? 1 : 2;
    if (op == kIntWhere) return 3;
    return op < kRemainder || op == kToFloat || (op >= kIntCopy && op < kIntAdd) ? 1 : 2;
}

Type argument_type(Op op, int argument) {
    return op < kToFloat || (op == kIntWhere && argument == 0) ? kFloat : kInt;
}

}  // namespace

ProgramReader::ProgramReader(Arguments& in, Arguments::Name name, bool backward)
    : InstructionReader(in, name) {
    Program& p = program;
    p.fingerprint = next();
    for (bool* flag : {&p.softmax, &p.logit_is_dot, &p.has_gain, &p.reads_query_norm2,
                       &p.reads_key_norm2, &p.reads_time_lag}) {
        *flag = next(0, 1);
    }
    p.operand_count = next(0, kMostOperands);
    for (int i = 0; i < p.operand_count; ++i) {
        p.operands[i] = {Scope(next(kHead, kPair)), Type(next(kFloat, kBool))};
    }
    read_gradients();
    read_sizes(p.sizes);
    p.float_constants = floats_.data(), p.int_constants = ints_.data();
    read_stages();
    require_end();
    if (p.fingerprint) match_compiled(backward);
}

InstructionReader::InstructionReader(Arguments& in, Arguments::Name name)
    : in_(in),
      name_(name),
      length_(in.size(name, 0)),
      words_(in.input(name, {length_}, Dtype::kInt64)) {
    instructions_.reserve(length_ / 2 % kMostInstructions);
}

void InstructionReader::require_end() const {
    require(position_ == length_, "goes on after its last stage");
}

void InstructionReader::read_sizes(Sizes& sizes) {
    for (int bank = 0; bank <= kTemporaries; ++bank) {
        sizes.floats[bank] = next(0, kMostSlots), sizes.ints[bank] = next(0, kMostSlots);
    }
    floats_.resize(sizes.floats[kConstants]), ints_.resize(sizes.ints[kConstants]);
    for (double& x : floats_) x = next_float();
    for (Index& x : ints_) x = next();
}

void InstructionReader::require(bool condition, const char* complaint) const {
    if (!condition) in_.require(false, name_, complaint);
}

Index InstructionReader::next() {
    require(position_ < length_, "ends early");
    return static_cast<const Index*>(words_.data)[position_++ * words_.stride[0]];
}

int InstructionReader::next(Index least, Index most) {
    const Index word = next();
    require(least <= word && word <= most, "has a number out of range");
    return static_cast<int>(word);
}

double InstructionReader::next_float() {
    const Index bits = next();
    double x;
    std::memcpy(&x, &bits, sizeof x);
    return x;
}

void ProgramReader::read_gradients() {
    Program& p = program;
    p.gradient_count = next(0, kMostGradients);
    for (int n = 0; n < p.gradient_count; ++n) {
        const auto [scope, of] =
            p.gradients[n] = {Scope(next(kHead, kPair)), next(kUnwanted, p.operand_count - 1)};
        const bool exists = of >= 0 ? p.operands[of].kind == scope && p.operands[of].type == kFloat
                            : of == kOfNorm2   ? scope == kQuery || scope == kKey
                            : of == kOfTimeLag ? scope == kPair
                                               : true;
        require(exists, "has a gradient of nothing");
    }
}

void ProgramReader::read_stages() {
    Banks own{};
    for (int bank = 0; bank < kBanks; ++bank) {
        const bool is_sized = bank <= kTemporaries;
        own.floats[bank] = is_sized         ? program.sizes.floats[bank]
                           : bank == kGiven ? 1 + program.operand_count
                           : bank < kDots   ? program.gradient_count
                                            : 1;
        own.ints[bank] = is_sized         ? program.sizes.ints[bank]
                         : bank == kGiven ? own.floats[bank]
                                          : 0;
    }
    int starts[kStages];
    for (int stage = 0; stage < kStages; ++stage) {
        own.readable = readable(stage), own.writable = writable(stage);
        starts[stage] = read_run(stage, own);
    }
    for (int i = 0; i < kStages; ++i) program.stages[i] = instructions_.data() + starts[i];
}

int InstructionReader::read_run(int stage, const Banks& own) {
    const int start = instructions_.size();
    for (int left = next(0, kMostInstructions); left > 0; --left) {
        instructions_.push_back(read_instruction(stage, own));
    }
    instructions_.push_back({kEndOfStage, {}, {}, kEndOfRun});
    return start;
}

Instruction InstructionReader::read_instruction(int stage, const Banks& own) {
    Instruction x{Op(next(0, kEndOfStage - 1)), {}, {}, kEndOfRun};
    const bool is_cheap = x.op < kFloor, writes = x.op <= kAccumulate || !is_cheap;
    const unsigned passing = is_cheap ? banks(kPassing) : 0;
    if (writes) x.to = read_place(x.op < kIntCopy ? kFloat : kInt, own, own.writable | passing);
    for (int i = 0; i < arity(x.op); ++i) {
        x.from[i] = read_place(argument_type(x.op, i), own, own.readable | passing);
    }
    const Layout layout = layout_of((writes ? x.to : x.from[0]).bank, stage);
    if (is_cheap) x.label = int(x.op) * kLayouts + layout;
    require(x.op != kKeepLive || own.floats[kProbabilities], "uses a bank that its stage lacks");
    return x;
}

Place InstructionReader::read_place(Type type, const Banks& own, unsigned allowed) {
    const int bank = next(0, kBanks - 1);
    require(allowed >> bank & 1, "uses a bank that its stage lacks");
    return {bank, next(0, (type == kInt ? own.ints : own.floats)[bank] - 1)};
}

void ProgramReader::match_compiled(bool backward) const {
    const Program& p = program;
    const CompiledFormula<float>* const found = find_compiled<kBaseline, float>(p.fingerprint);
    require(
        found && found->operand_count == p.operand_count &&
            (!backward || found->gradient_count == p.gradient_count) &&
            !std::memcmp(backward ? &found->backward : &found->forward, &p.sizes, sizeof(Sizes)),
        "is not one that this extension was built with: reinstall arrayattn");
}

}  // namespace arrayattn
