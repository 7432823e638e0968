// Asks for memory that will be wanted soon, a few lines between the steps of other work. Asked for
// all at once, most of it would be dropped or waited for.
#pragma once

#include "matrices.h"

namespace arrayattn {
namespace {

class Fetcher {
public:
    // Forgets what is left. The new memory is spread over as many steps as the last round had.
    ARRAYATTN_INLINE void start_round() {
        expected_steps_ = larger(steps_ * 3 / 4, 1);
        count_ = at_ = 0, steps_ = bytes_ = 0;
    }
    ARRAYATTN_INLINE void add(const Ahead& x) {
        if (x.bytes == 0) return;
        streams_[count_].next = x.next, streams_[count_++].bytes = x.bytes;
        bytes_ += x.bytes;
        lines_ = smaller(bytes_ / 64 / expected_steps_ + 1, kMostLines);
    }

    ARRAYATTN_INLINE void step() {
        ++steps_;
        if (at_ < count_) fetch();
    }

private:
    static constexpr Index kMostStreams = 8, kMostLines = 32;

    __attribute__((noinline)) void fetch() {
        for (Index left = 64 * lines_; left > 0 && at_ < count_;) {
            Ahead& x = streams_[at_];
            const Index some = smaller(left, x.bytes);
            for (Index byte = 0; byte < some; byte += 64) __builtin_prefetch(x.next + byte, 0, 2);
            x.next += some, x.bytes -= some, left -= some;
            at_ += x.bytes == 0;
        }
    }

    Ahead streams_[kMostStreams];
    int count_ = 0, at_ = 0;
    Index steps_ = 0, expected_steps_ = 1, bytes_ = 0, lines_ = 0;
};

}  // namespace
}  // namespace arrayattn
