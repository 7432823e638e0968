// One token's whole step. A block has a head. Its first warp does the generated `work`, which puts
// the terms in shared memory, and at the end `conclude`s from the reads. A thread has a column.

enum { kBatch = 16 };  // rows of the state whose loads are in flight together

INLINE void step_column(const LOCAL Call& call, int e) {
    SHARED float* terms = shared_of(call);
    const Initial initial = initial_of(call, block_of(call));
    const Last last = last_of(call, block_of(call));
    float written[kSlots], reads[kSlots] = {}, state[kBatch];
    UNROLL for (int s = 0; s < kSlots; ++s) written[s] = terms[kValues + s * kValueWidth + e];
    ROLLED for (int first = 0; (kHasFeedback || kBefore) && first < kWidth; first += kBatch) {
        UNROLL for (int i = 0; i < kBatch; ++i) {
            const float x = entry_of(initial, first + i, e);
            UNROLL for (int s = 0; s < kSlots; ++s) {
                const int place = s * kWidth + first + i;
                if (kHasFeedback) written[s] += terms[kFeedback + place] * x;
                if (has_bit(kBefore, s)) reads[s] += terms[kReaders + place] * x;
            }
        }
    }
    ROLLED for (int first = 0; first < kWidth; first += kBatch) {
        UNROLL for (int i = 0; i < kBatch; ++i) state[i] = entry_of(initial, first + i, e);
        UNROLL for (int i = 0; i < kBatch; ++i) {
            const int d = first + i;
            float x = terms[kFades + (kFadesByFeature ? d : 0)] * state[i];
            UNROLL for (int s = 0; s < kSlots; ++s) x += terms[kKeys + s * kWidth + d] * written[s];
            UNROLL for (int s = 0; s < kSlots; ++s) {
                if (!has_bit(kBefore, s)) reads[s] += terms[kReaders + s * kWidth + d] * x;
            }
            set_entry(last, d, e, x);
        }
    }
    UNROLL for (int s = 0; s < kSlots; ++s) terms[kReads + s * kValueWidth + e] = reads[s];
}

INLINE void run(const LOCAL Call& call) {
    Token at = start_of(call, block_of(call));
    move_to(call, at, 0, 0);
    if (warp_of(call) == 0) {
        work(call, at);
        finish(call, at);
    }
    BARRIER;
    ROLLED for (int e = place_of(call); e < kValueWidth; e += kGroup) step_column(call, e);
    BARRIER;
    if (warp_of(call) == 0) conclude(call, at);
}
