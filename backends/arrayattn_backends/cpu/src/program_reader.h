// Reads a program from Python, and refuses one that could reach outside its memory.
#pragma once

#include <vector>

#include "arguments.h"
#include "program.h"

namespace arrayattn {

constexpr Index kMostSlots = 4096;

// What a run of instructions may use: the slots of each bank, and a bit for each bank.
struct Banks {
    int floats[kBanks], ints[kBanks];
    unsigned readable, writable;
};

// What both engines' programs share.
class InstructionReader {
protected:
    InstructionReader(Arguments&, Arguments::Name);
    InstructionReader(const InstructionReader&) = delete;

    Index next();
    int next(Index least, Index most);
    double next_float();
    void require(bool condition, const char* complaint) const;
    void require_end() const;
    void read_sizes(Sizes&);                // and the constants
    int read_run(int stage, const Banks&);  // gives its start among the instructions

    std::vector<double> floats_;
    std::vector<Index> ints_;
    std::vector<Instruction> instructions_;

private:
    Instruction read_instruction(int stage, const Banks&);
    Place read_place(Type, const Banks&, unsigned allowed);

    Arguments& in_;
    const Arguments::Name name_;
    const Index length_;
    const Array words_;
    Index position_ = 0;
};

// A score rule's.
class ProgramReader : InstructionReader {
public:
    ProgramReader(Arguments&, Arguments::Name, bool backward);

    Program program;

private:
    void read_gradients();
    void read_stages();
    void match_compiled(bool backward) const;
};

}  // namespace arrayattn
