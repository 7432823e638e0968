// Reads a program from Python, and refuses one that could reach outside its memory.
#pragma once

#include <vector>

#include "arguments.h"
#include "program.h"

namespace arrayattn {

class ProgramReader {
public:
    ProgramReader(Arguments&, Arguments::Name, bool backward);
    ProgramReader(const ProgramReader&) = delete;

    Program program;

private:
    Index next();
    int next(Index least, Index most);
    void require(bool condition, const char* complaint) const;
    void read_gradients();
    void read_instructions();
    Instruction read_instruction(int stage);
    Place read_place(Type, unsigned allowed_banks);
    void match_compiled(bool backward) const;

    Arguments& in_;
    const Arguments::Name name_;
    const Index length_;
    const Array words_;
    Index position_ = 0;
    std::vector<double> floats_;
    std::vector<Index> ints_;
    std::vector<Instruction> instructions_;
};

}  // namespace arrayattn
