// Every kernel, for the instruction set that this translation unit is built for.
#pragma once

#include "factorised_backward.h"
#include "pairwise_backward.h"
#include "pursuit.h"
#include "rpc.h"

namespace arrayattn {
namespace {

template <class T>
constexpr Kernels kKernels{pairwise<T>, factorised<T>, pursuit<T>, rpc<T>};

}  // namespace
}  // namespace arrayattn
