// What an emulated kernel asks of the scheduler. The words are CUDA's: in Metal's, a warp is a SIMD
// group, a block is a threadgroup, and shared memory is threadgroup memory.
#pragma once

struct Index {
    unsigned x;
};

// The lanes of a warp meet to do one of these, and must all mean the same one.
enum class Meeting { shuffle, vote, load_matrices, mma };

// What one lane brings to a meeting.
union Offer {
    float numbers[12];
    unsigned bits;
    const unsigned short* row;
};

extern "C" {
extern Index threadIdx, blockIdx, blockDim;
extern void* emulated_shared_memory;
extern long emulated_round;  // the same for all lanes that come from one meeting

// Waits for the whole warp, and returns its 32 offers.
const Offer* emulated_meet(Meeting meeting, const Offer& offer);
// Waits for the whole block, and returns whether any thread's predicate was true.
bool emulated_barrier(int line, bool predicate);
// A null source stands for zeros.
void emulated_start_copy(void* target, const void* source);
void emulated_finish_copies();
void emulated_require_shared(const void* address);
[[noreturn]] void emulated_fail(const char* message);
}
