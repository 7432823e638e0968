#include "system.h"

#include <cstdint>

#ifdef _WIN32

#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <windows.h>

namespace arrayattn {

void* allocate_aligned(std::size_t bytes) { return _aligned_malloc(bytes, 64); }
void free_aligned(void* data) { _aligned_free(data); }
void prefer_huge_pages(void*, std::size_t) {}  // they need a privilege
void call_after_fork(void (*)()) {}

// PyTorch brings Intel's runtime, which has none of GCC's entry points here.
bool run_on_openmp(void (*work)(void*), void* context, int threads) {
    const HMODULE runtime = GetModuleHandleW(L"libiomp5md.dll");
    if (!runtime) return false;

    using Id = std::int32_t;
    static struct Location {
        std::int32_t unused = 0, flags = 2, reserved[2] = {};  // 2 marks a compiler's call
        const char* source = ";arrayattn;run_tasks;0;0;;";
    } here;
    using Body = void (*)(Id* global, Id* in_team, void (*work)(void*), void* context);
    const auto find = [runtime](const char* name) {
        return reinterpret_cast<void*>(GetProcAddress(runtime, name));
    };
    const auto own_id = reinterpret_cast<Id (*)(Location*)>(find("__kmpc_global_thread_num"));
    const auto set_size =
        reinterpret_cast<void (*)(Location*, Id, int)>(find("__kmpc_push_num_threads"));
    const auto start_team =
        reinterpret_cast<void (*)(Location*, int count, Body, ...)>(find("__kmpc_fork_call"));
    if (!own_id || !set_size || !start_team) return false;

    const Body body = [](Id*, Id*, void (*work)(void*), void* context) { work(context); };
    set_size(&here, own_id(&here), threads);
    start_team(&here, 2, body, work, context);
    return true;
}

}  // namespace arrayattn

#else

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace arrayattn {
namespace {

// True only if Linux says that this process is not a fork. It may have forked before this library
// was loaded, which a fork handler cannot see.
bool started_by_exec() {
    constexpr unsigned kForkedWithoutExec = 0x40;
    char line[512] = "";
    std::FILE* file = std::fopen("/proc/self/stat", "r");
    if (!file) return false;
    const char* after_name =
        std::fgets(line, sizeof line, file) ? std::strrchr(line, ')') : nullptr;
    std::fclose(file);
    unsigned flags = 0;
    if (after_name) std::sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags);
    return flags != 0 && !(flags & kForkedWithoutExec);
}

// In a fork, an OpenMP runtime would wait for its parent's threads for ever.
bool may_use_openmp = (call_after_fork([] { may_use_openmp = false; }), started_by_exec());

#ifdef __GLIBC__
// glibc gives freed memory back once there is twice as much as the largest block freed so far. A
// backward's results pass that, and getting their pages again takes up to half as long as the
// call. This block is never touched, and a threshold that the user has set stays as it is.
[[maybe_unused]] const bool keeps_freed_results = [] {
    void* const volatile block = std::malloc(30 << 20);
    return std::free(block), true;
}();
#endif

}  // namespace

void* allocate_aligned(std::size_t bytes) {
    void* data = nullptr;
    return posix_memalign(&data, 64, bytes) == 0 ? data : nullptr;
}

void free_aligned(void* data) { std::free(data); }

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
    char* const first = static_cast<char*>(data) + -reinterpret_cast<std::uintptr_t>(data) % 4096;
    madvise(first, bytes - 4096, MADV_HUGEPAGE);
#endif
}

void call_after_fork(void (*handler)()) { pthread_atfork(nullptr, nullptr, handler); }

bool run_on_openmp(void (*work)(void*), void* context, int threads) {
    if (!may_use_openmp) return false;
    using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
    const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
    if (parallel) parallel(work, context, threads, 0);
    return parallel;
}

}  // namespace arrayattn

#endif
