// All that differs between operating systems.
#pragma once

#include <cstddef>

namespace arrayattn {

// Memory that is aligned to 64 bytes, or null if there is none.
void* allocate_aligned(std::size_t bytes);
void free_aligned(void* data);

// A hint, for a block of several megabytes.
void prefer_huge_pages(void* data, std::size_t bytes);

// Has `handler` called in the child of each fork, which has none of its parent's threads.
void call_after_fork(void (*handler)());

// Calls `work` on that many threads of an OpenMP runtime, the caller's among them. It is false,
// and does nothing, unless the process has a runtime that is safe to use. It never loads one.
bool run_on_openmp(void (*work)(void* context), void* context, int threads);

}  // namespace arrayattn
