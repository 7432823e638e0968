#include "runtime.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "system.h"

namespace arrayattn {

struct TaskQueue {
    Index count;
    Work work;
    const void* context;
    Watch* watch;
    std::atomic<int> seats;  // for workers
    std::atomic<int> working{0};
    std::atomic<Index> next{0};
    std::atomic<bool> out_of_memory{false};
};

namespace {

constexpr std::size_t kKeptBytes = 8 << 20;
constexpr double kOperationsPerThread = 1e6;  // some 30 µs, about the time that a wake-up takes

struct Blocks {
    struct Block {
        void* data = nullptr;
        std::size_t bytes = 0;
    };
    std::vector<Block> all;
    std::size_t used = 0, bytes = 0;

    // Throwing needs the C++ library's thread-local data, which it would be too late to make then.
    Blocks() { static_cast<void>(std::current_exception()); }

    void clear() {
        for (Block& block : all) free_aligned(block.data);
        all.clear();
        bytes = 0;
    }
    ~Blocks() { clear(); }
};

thread_local Blocks blocks;

// That of the call which this thread works on, and that of the call which it made.
thread_local Watch *watch = nullptr, *own_watch = nullptr;
constexpr int kChancesPerClockReading = 16;
constexpr std::chrono::milliseconds kTimeBetweenQuestions(100);

// One step of a wait for another thread. A long wait leaves the core to others.
void pause(int& steps) {
    if (steps < 20000) return ++steps, std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
}

// glibc makes a thread's thread-local data at its first use, and ends the process if it cannot.
bool make_thread_local_data() {
    void* const volatile room = std::malloc(64 << 10);
    if (!room) return false;
    std::free(room);
    blocks.clear();
    return true;
}

// Decay makes denormals, on which arithmetic is many times slower.
#if defined(__x86_64__)
constexpr std::uint64_t kMaskTraps = 0x1f80, kFlushInputs = 0x40, kFlushResults = 0x8000;
constexpr std::uint64_t kKeepDenormals = kMaskTraps;
constexpr std::uint64_t kFlushDenormals = kMaskTraps | kFlushInputs | kFlushResults;

std::uint64_t exchange_float_mode(std::uint64_t mode) {
    const unsigned before = _mm_getcsr();
    _mm_setcsr(static_cast<unsigned>(mode));
    return before;
}
#elif defined(__aarch64__)
constexpr std::uint64_t kKeepDenormals = 0, kFlushDenormals = 1 << 24;

std::uint64_t exchange_float_mode(std::uint64_t mode) {
    std::uint64_t before;
    asm volatile("mrs %0, fpcr" : "=r"(before));
    asm volatile("msr fpcr, %0" : : "r"(mode) : "memory");
    return before;
}
#else
constexpr std::uint64_t kKeepDenormals = 0, kFlushDenormals = 0;

std::uint64_t exchange_float_mode(std::uint64_t mode) { return mode; }
#endif

// This thread's mode, while the object lasts.
class FloatMode {
public:
    explicit FloatMode(std::uint64_t mode) : saved_(exchange_float_mode(mode)) {}
    ~FloatMode() { exchange_float_mode(saved_); }

private:
    const std::uint64_t saved_;
};

void work_on(void* pointer) {
    TaskQueue& queue = *static_cast<TaskQueue*>(pointer);
    Watch* const outer = std::exchange(watch, queue.watch);
    ++queue.working;
    try {
        const FloatMode mode(kFlushDenormals);
        if (queue.seats-- > 0) queue.work(queue.context, queue);
    } catch (const std::bad_alloc&) {
        queue.out_of_memory = true;
        queue.next = queue.count;
    } catch (const Interrupted&) {
    }
    --queue.working;
    // Only the caller's thread can hear a signal, so it listens until the others have finished.
    for (int steps = 0; watch == own_watch && queue.working > 0; pause(steps)) watch->ask_if_due();
    watch = outer;
}

// Sleeping threads that help one call at a time. They never end, so a pool is never destroyed.
class Pool {
public:
    void run(int threads, TaskQueue& queue) {
        std::unique_lock<std::mutex> lock(mutex_);
        if (queue_) {  // another call has the helpers, and so the cores
            lock.unlock();
            return work_on(&queue);
        }
        grow(threads - 1);
        queue_ = &queue;
        wanted_ = threads - 1;
        lock.unlock();
        for (int i = 1; i < threads; ++i) called_.notify_one();
        work_on(&queue);

        lock.lock();
        wanted_ = 0;
        lock.unlock();
        for (int spin = 0; spin < 1000 && working_ > 0; ++spin) std::this_thread::yield();
        lock.lock();
        idle_.wait(lock, [this] { return working_ == 0; });
        queue_ = nullptr;
    }

private:
    // It may fall short. Fewer threads give the same result.
    void grow(int size) {
        while (size_ < size && start_helper()) ++size_;
    }

    // Waits for the new thread, so that this call's scratch cannot take the memory that it needs.
    bool start_helper() {
        enum State { kStarting, kReady, kFailed };
        std::atomic<State> state{kStarting};
        try {
            std::thread([this, &state] {
                const bool ready = make_thread_local_data();
                state = ready ? kReady : kFailed;
                if (ready) help();
            }).detach();
        } catch (const std::system_error&) {
            return false;
        }
        while (state == kStarting) std::this_thread::yield();
        return state == kReady;
    }

    void help() {
        std::unique_lock<std::mutex> lock(mutex_);
        for (;;) {
            called_.wait(lock, [this] { return wanted_ > 0; });
            --wanted_;
            ++working_;
            TaskQueue* queue = queue_;
            lock.unlock();
            work_on(queue);
            lock.lock();
            if (--working_ == 0) idle_.notify_one();
        }
    }

    std::mutex mutex_;
    std::condition_variable called_, idle_;
    TaskQueue* queue_ = nullptr;
    int size_ = 0, wanted_ = 0;
    std::atomic<int> working_{0};
};

// A fork has none of its parent's threads, and so starts a pool afresh.
Pool* pool = (call_after_fork([] { pool = new Pool; }), new Pool);

}  // namespace

Scratch::Scratch() : first_block_(blocks.used) {}

Scratch::~Scratch() {
    blocks.used = first_block_;
    if (blocks.used == 0 && blocks.bytes > kKeptBytes) blocks.clear();
}

void* Scratch::take(std::size_t bytes) {
    if (blocks.used == blocks.all.size()) blocks.all.emplace_back();
    Blocks::Block& block = blocks.all[blocks.used++];
#ifdef ARRAYATTN_CHECK_SCRATCH  // for sanitizers: exact sizes, and NaN where nothing was written
    const bool reuse = false;
#else
    const bool reuse = block.data && block.bytes >= bytes;
#endif
    if (reuse) return block.data;

    void* const data = allocate_aligned(std::max<std::size_t>(bytes, 1));
    if (!data) throw std::bad_alloc();
    // A large block is fresh in every call, and small pages are slow to get.
    if (bytes >= kKeptBytes) prefer_huge_pages(data, bytes);
#ifdef ARRAYATTN_CHECK_SCRATCH
    std::memset(data, 0xff, bytes);
#endif
    free_aligned(block.data);
    blocks.bytes += bytes - block.bytes;
    block = {data, bytes};
    return data;
}

Watch::Watch(bool (*should_end)(void*), void* context)
    : should_end_(should_end),
      context_(context),
      outer_(watch),
      outer_own_(own_watch),
      countdown_(kChancesPerClockReading) {
    watch = own_watch = this;
}

Watch::~Watch() { watch = outer_, own_watch = outer_own_; }

bool Watch::has_ended() const { return __atomic_load_n(&ended_, __ATOMIC_RELAXED); }

void Watch::ask_if_due() {
    if (--countdown_ > 0) return;
    countdown_ = kChancesPerClockReading;
    if (!should_end_ || has_ended()) return;
    const auto now = std::chrono::steady_clock::now().time_since_epoch();
    if (now.count() < due_) return;
    const bool is_first_reading = due_ == 0;
    due_ = (now + kTimeBetweenQuestions).count();
    if (is_first_reading) return;

    // The answer may take any Python code, which should not see denormals flushed.
    const FloatMode mode(kKeepDenormals);
    if (should_end_(context_)) __atomic_store_n(&ended_, 1, __ATOMIC_RELAXED);
}

void allow_interruption() {
    if (watch == own_watch) watch->ask_if_due();
    if (watch->has_ended()) throw Interrupted();
}

bool claim(TaskQueue& queue, Index& task) {
    allow_interruption();
    task = queue.next.fetch_add(1, std::memory_order_relaxed);
    return task < queue.count;
}

void mark_finished(int& flag) { __atomic_store_n(&flag, 1, __ATOMIC_RELEASE); }

void wait_until_finished(const int& flag) {
    for (int steps = 0; !__atomic_load_n(&flag, __ATOMIC_ACQUIRE); pause(steps)) {
        allow_interruption();
    }
}

Threads choose_threads(int offered, double operations) {
    const double useful = std::min<double>(offered, operations / kOperationsPerThread);
    return {offered, std::max(1, static_cast<int>(useful))};
}

void run_tasks(Threads threads, Index tasks, Work work, const void* context) {
    const int workers = static_cast<int>(std::min<Index>(threads.useful, tasks));
    TaskQueue queue{tasks, work, context, watch, {workers}};
    // PyTorch's OpenMP threads spin between operations and would take the cores from ours, so the
    // work runs on them if it can. It asks for all, because GCC's runtime would end the threads
    // that a smaller team leaves out, and start them again.
    if (workers <= 1) {
        work_on(&queue);
    } else if (!run_on_openmp(work_on, &queue, threads.offered)) {
        pool->run(workers, queue);
    }
    if (watch->has_ended()) throw Interrupted();
    if (queue.out_of_memory) throw std::bad_alloc();
}

}  // namespace arrayattn
