// What every processor of the architecture can run: SSE2 on x86-64, and NEON on 64-bit Arm.
#include "kernels.h"

#ifdef __aarch64__
const arrayattn::InstructionSet arrayattn::kBaseline{"neon", kKernels<float>, kKernels<double>};
#else
const arrayattn::InstructionSet arrayattn::kBaseline{"baseline", kKernels<float>, kKernels<double>};
#endif
