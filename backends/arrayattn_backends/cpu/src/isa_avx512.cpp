// setup.py gives this file its instruction set, on x86-64.
#include "calls.h"

#ifdef __AVX512F__
#include "kernels.h"
const arrayattn::InstructionSet arrayattn::kAvx512{"avx512", kKernels<float>, kKernels<double>};
#else
const arrayattn::InstructionSet arrayattn::kAvx512{};
#endif
