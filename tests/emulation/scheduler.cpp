// Runs a GPU's grid on one CPU thread, with a fiber for each of its threads.
//
// A warp runs until all its lanes reach a barrier before the next warp starts, which is the most
// that hardware may let warps drift apart. Two opposite orders therefore expose a missing barrier.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include "scheduler.h"

#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

Index threadIdx, blockIdx, blockDim;
void* emulated_shared_memory;
long emulated_round;
long emulated_waits;  // calls of emulated_finish_copies, for tests that count work

namespace {

constexpr int MOST_THREADS = 1024, MOST_COPIES = 128;
constexpr int STACK_BYTES = 64 * 1024 + 320;  // or all lanes' frames would share a set of the cache

enum class State { at_meeting, at_barrier, finished };
enum Order { ascending, descending, shuffled };

#ifdef __x86_64__
using Context = void*;  // a stack pointer

// Several times as fast as _longjmp, after which the processor mispredicts every return.
#define SAVE "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi);"
__attribute__((naked, noinline)) void leave(Context* from, Context* to) {
    asm(SAVE "mov (%rsi), %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

__attribute__((naked, noinline)) void start(Context* from, ucontext_t* to) {
    asm(SAVE "push %rax; mov %rsi, %rdi; call setcontext@PLT");  // the push aligns the stack
}
#else
using Context = jmp_buf;

__attribute__((noinline)) void leave(Context* from, Context* to) {
    if (!_setjmp(*from)) _longjmp(*to, 1);
}

__attribute__((noinline)) void start(Context* from, ucontext_t* to) {
    if (!_setjmp(*from)) setcontext(to);
}
#endif

struct Fiber {
    Context context;
    Context* next;  // the lane that runs after it, or the scheduler
    bool created, predicate;
    State state;
    int place;  // the meeting, or the barrier's line
    int copies;
    struct {
        void* target;
        const void* source;
    } pending[MOST_COPIES];
};

Fiber fibers[MOST_THREADS];
Context scheduler;
sigjmp_buf abandon;
void (*kernel)(const void*);
const void* arguments;
const char* failure;
size_t shared_bytes;
bool barrier_result;
uint32_t random_state;

// One warp runs at a time. A lane may make its next offer while others still read the last.
Offer offers[2][32];

void suspend(State state, int place) {
    Fiber& fiber = fibers[threadIdx.x];
    fiber.state = state, fiber.place = place;
    const unsigned thread = threadIdx.x;
    leave(&fiber.context, fiber.next);
    threadIdx.x = thread;
}

void fiber_main() {
    for (;;) {
        suspend(State::finished, 0);
        kernel(arguments);
    }
}

// ucontext only makes the fibers, since its switch costs a system call.
void create(int thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = malloc(STACK_BYTES);
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber_main, 0);
    threadIdx.x = thread;
    fibers[thread].created = true;
    fibers[thread].next = &scheduler;
    start(&scheduler, &context);
}

void arrange(int* items, int count, Order order) {
    for (int i = 0; i < count; ++i) items[i] = order == descending ? count - 1 - i : i;
    for (int i = count - 1; order == shuffled && i > 0; --i) {
        random_state = random_state * 1664525u + 1013904223u;
        const int j = (random_state >> 8) % (i + 1), item = items[i];
        items[i] = items[j], items[j] = item;
    }
}

void require_together(const Fiber* first, int count, const char* message) {
    for (int i = 1; i < count; ++i) {
        if (first[i].state != first->state || first[i].place != first->place)
            emulated_fail(message);
    }
}

void run_warp(int warp, Order order) {
    int lanes[32];
    arrange(lanes, 32, order);
    Fiber* first = fibers + 32 * warp;
    for (int i = 0; i < 32; ++i)
        first[lanes[i]].next = i < 31 ? &first[lanes[i + 1]].context : &scheduler;
    do {
        ++emulated_round;
        leave(&scheduler, &first[lanes[0]].context);
        require_together(first, 32, "the lanes of a warp went different ways");
    } while (first->state == State::at_meeting);
}

void run_block(Order order) {
    const int threads = blockDim.x;
    memset(emulated_shared_memory, 0xff, shared_bytes);  // NaN in every float type
    do {
        int warps[MOST_THREADS / 32];
        arrange(warps, threads / 32, order);
        for (int i = 0; i < threads / 32; ++i) run_warp(warps[i], order);
        require_together(fibers, threads, "the warps of a block did not reach the same barrier");
        barrier_result = false;
        for (int i = 0; i < threads; ++i) barrier_result |= fibers[i].predicate;
    } while (fibers[0].state == State::at_barrier);
    for (int i = 0; i < threads; ++i) {
        if (fibers[i].copies) emulated_fail("a thread ended with a copy in flight");
    }
}

void on_fault(int) { emulated_fail("illegal or misaligned memory access"); }

}  // namespace

extern "C" {

void emulated_fail(const char* message) {
    failure = message;
    siglongjmp(abandon, 1);
}

const Offer* emulated_meet(Meeting meeting, const Offer& offer) {
    Offer* all = offers[emulated_round % 2];
    all[threadIdx.x % 32] = offer;
    suspend(State::at_meeting, static_cast<int>(meeting));
    return all;
}

bool emulated_barrier(int line, bool predicate) {
    fibers[threadIdx.x].predicate = predicate;
    suspend(State::at_barrier, line);
    return barrier_result;
}

void emulated_require_shared(const void* address) {
    const uintptr_t offset = uintptr_t(address) - uintptr_t(emulated_shared_memory);
    if (offset >= shared_bytes || offset % 16) emulated_fail("not an aligned shared address");
}

// Hardware may write at any time before the wait, so until then the target holds poison.
void emulated_start_copy(void* target, const void* source) {
    Fiber& fiber = fibers[threadIdx.x];
    emulated_require_shared(target);
    if (uintptr_t(source) % 16) emulated_fail("misaligned source of a copy");
    if (fiber.copies == MOST_COPIES) emulated_fail("too many copies in flight for the emulator");
    memset(target, 0xff, 16);
    fiber.pending[fiber.copies++] = {target, source};
}

void emulated_finish_copies() {
    static const char zeros[16] = {};
    ++emulated_waits;
    for (Fiber& fiber = fibers[threadIdx.x]; fiber.copies;) {
        const auto& copy = fiber.pending[--fiber.copies];
        memcpy(copy.target, copy.source ? copy.source : zeros, 16);
    }
}

// Runs the listed blocks in turn. Returns what went wrong, or null.
const char* emulated_launch(void (*function)(const void*), const void* argument,
                            const unsigned* blocks, long count, int threads, void* shared,
                            long bytes, int order) {
    kernel = function, arguments = argument, failure = nullptr, random_state = 1;
    blockDim.x = threads, emulated_shared_memory = shared, shared_bytes = bytes;
    // A failed alignment check is SIGILL or SIGTRAP, depending on the processor.
    const int faults[4] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP};
    struct sigaction handler = {}, previous[4];
    handler.sa_handler = on_fault;
    for (int i = 0; i < 4; ++i) sigaction(faults[i], &handler, &previous[i]);
    if (!sigsetjmp(abandon, 1)) {
        for (int i = 0; i < threads; ++i) {
            if (!fibers[i].created) create(i);
        }
        for (long i = 0; i < count; ++i) {
            blockIdx.x = blocks[i];
            run_block(static_cast<Order>(order));
        }
    } else {
        memset(fibers, 0, sizeof fibers);  // they stopped halfway, so start afresh
    }
    for (int i = 0; i < 4; ++i) sigaction(faults[i], &previous[i], nullptr);
    return failure;
}
}
