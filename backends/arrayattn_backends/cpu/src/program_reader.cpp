#include "program_reader.h"

#include <cstring>

namespace arrayattn {
namespace {

constexpr Index kMostSlots = 4096, kMostInstructions = 1 << 16;

template <class... Names>
constexpr unsigned banks(Names... names) {
    return (0u | ... | (1u << names));
}

unsigned readable(int stage) {
    const unsigned always = banks(kHead, kConstants, kTemporaries, kGiven);
    if (stage < kLogit) return always | banks(stage);
    const unsigned of_pairs = always | banks(kQuery, kKey, kLag, kDots, kShares);
    return stage == kPull ? of_pairs | banks(kFlows, kMeans) : of_pairs;
}

unsigned writable(int stage) {
    if (stage < kLogit) return banks(kTemporaries, stage);
    if (stage == kLogit) return banks(kTemporaries, kShares);
    if (stage == kWeight) return banks(kTemporaries, kDots);
    return banks(kTemporaries, kDots, kFlows, kGradients, kSums);
}

Layout layout_of(int bank, int stage) {
    if (stage < kLogit && bank == stage) return kAny;  // the table that the stage fills
    if (bank == kPassing) return kOneBundle;
    if (bank == kLag) return kSliding;
    if (banks(kHead, kQuery, kConstants, kSums, kMeans) >> bank & 1) return kOneRow;
    return banks(kDots, kFlows) >> bank & 1 ? kInTile : kPacked;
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
    : in_(in),
      name_(name),
      length_(in.size(name, 0)),
      words_(in.input(name, {length_}, Dtype::kInt64)) {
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
    for (int bank = 0; bank <= kTemporaries; ++bank) {
        p.sizes.floats[bank] = next(0, kMostSlots), p.sizes.ints[bank] = next(0, kMostSlots);
    }
    floats_.resize(p.sizes.floats[kConstants]), ints_.resize(p.sizes.ints[kConstants]);
    for (double& x : floats_) {
        const Index bits = next();
        std::memcpy(&x, &bits, sizeof x);
    }
    for (Index& x : ints_) x = next();
    p.float_constants = floats_.data(), p.int_constants = ints_.data();
    read_instructions();
    require(position_ == length_, "goes on after its last stage");
    if (p.fingerprint) match_compiled(backward);
}

void ProgramReader::require(bool condition, const char* complaint) const {
    if (!condition) in_.require(false, name_, complaint);
}

Index ProgramReader::next() {
    require(position_ < length_, "ends early");
    return static_cast<const Index*>(words_.data)[position_++ * words_.stride[0]];
}

int ProgramReader::next(Index least, Index most) {
    const Index word = next();
    require(least <= word && word <= most, "has a number out of range");
    return static_cast<int>(word);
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

void ProgramReader::read_instructions() {
    Index starts[kStages];
    instructions_.reserve((length_ - position_) / 2 % kMostInstructions);
    for (int stage = 0; stage < kStages; ++stage) {
        starts[stage] = instructions_.size();
        for (int left = next(0, kMostInstructions); left > 0; --left) {
            instructions_.push_back(read_instruction(stage));
        }
        instructions_.push_back({kEndOfStage, {}, {}, kEndOfRun});
    }
    for (int i = 0; i < kStages; ++i) program.stages[i] = instructions_.data() + starts[i];
}

Instruction ProgramReader::read_instruction(int stage) {
    Instruction x{Op(next(0, kEndOfStage - 1)), {}, {}, kEndOfRun};
    const bool is_cheap = x.op < kFloor, writes = x.op <= kAccumulate || !is_cheap;
    const unsigned passing = is_cheap ? banks(kPassing) : 0;
    if (writes) x.to = read_place(x.op < kIntCopy ? kFloat : kInt, writable(stage) | passing);
    for (int i = 0; i < arity(x.op); ++i) {
        x.from[i] = read_place(argument_type(x.op, i), readable(stage) | passing);
    }
    const Layout layout = layout_of((writes ? x.to : x.from[0]).bank, stage);
    if (is_cheap) x.label = int(x.op) * kLayouts + layout;
    return x;
}

Place ProgramReader::read_place(Type type, unsigned allowed_banks) {
    const Program& p = program;
    const int bank = next(0, kBanks - 1);
    require(allowed_banks >> bank & 1, "uses a bank that its stage lacks");
    const int slots = bank <= kTemporaries ? (type == kInt ? p.sizes.ints : p.sizes.floats)[bank]
                      : bank == kGiven     ? 1 + p.operand_count
                      : type == kInt       ? 0
                      : bank < kDots       ? p.gradient_count
                                           : 1;
    return {bank, next(0, slots - 1)};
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
