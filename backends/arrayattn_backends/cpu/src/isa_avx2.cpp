// setup.py gives this file its instruction set, on x86-64.
#include "calls.h"

#ifdef __AVX2__
#include "kernels.h"
const arrayattn::InstructionSet arrayattn::kAvx2{"avx2", kKernels<float>, kKernels<double>};
#else
const arrayattn::InstructionSet arrayattn::kAvx2{};
#endif
