// The recurrent engine's memory: chunks of tokens, their values, and a head's states.
#pragma once

#include "matrices.h"
#include "recurrent_call.h"

namespace arrayattn {
namespace {

// The unmasked tokens of a chunk. Each is one row of the interpreter's.
constexpr Index kTokens = kMostRows;

// A *panel* is one vector's worth of features.
template <class T>
ARRAYATTN_INLINE Index panels_of(Index width) {
    return padded<T>(width) / kLanes<T>;
}

// A value for each token of a chunk, panel by panel. A number fills its vector, and serves every
// panel.
template <class T>
struct Slot {
    T* data;
    Index stride;

    ARRAYATTN_INLINE T* at(Index panel, Index token) const {
        return data + panel * stride + token * kLanes<T>;
    }
    // The `feature`th of the first token. The next token's is a vector further on.
    ARRAYATTN_INLINE const T* feature(Index number) const {
        return at(number / kLanes<T>, 0) + number % kLanes<T>;
    }
};

// A matrix in strips of one or two panels, each of which lies together.
template <class T>
struct Strips {
    T* data;
    Index rows, panels, wide;

    Index size() const { return rows * panels * kLanes<T>; }
    Index count() const { return (panels + wide - 1) / wide; }
    ARRAYATTN_INLINE Index panels_in(Index strip) const {
        return smaller(wide, panels - strip * wide);
    }
    ARRAYATTN_INLINE Matrix<T> strip(Index number) const {
        return {data + number * wide * rows * kLanes<T>, panels_in(number) * kLanes<T>};
    }
    ARRAYATTN_INLINE Matrix<T> panel(Index number) const {
        return strip(number / wide).from(0, number % wide * kLanes<T>);
    }
};

// The next chunk's rows in the caller's arrays. Work on this chunk asks for them a few lines at a
// time, so that they arrive while it has no memory to wait for.
class Upcoming {
public:
    Index lines = 0;  // still to ask for

    void clear() { count_ = lines = 0, next_ = end_ = nullptr; }
    // Rows with gaps between them are left to the processor's own guesses.
    void add(Ahead rows) {
        if (!rows.bytes || count_ == kRoom) return;
        streams_[count_++] = rows, lines += (rows.bytes + kLine - 1) / kLine;
    }
    ARRAYATTN_INLINE void ask(Index some) {
        if (next_ >= end_) {
            if (count_ == 0) return;
            next_ = streams_[--count_].next, end_ = next_ + streams_[count_].bytes;
        }
        const char* const first = next_;
        some = smaller(some, Index(end_ - first + kLine - 1) / kLine);
        next_ += some * kLine, lines -= some;
        for (Index n = 0; n < some; ++n) __builtin_prefetch(first + n * kLine);
    }

private:
    static constexpr int kRoom = 12, kLine = 64;

    Ahead streams_[kRoom];
    int count_ = 0;
    const char *next_ = nullptr, *end_ = nullptr;
};

// Tokens `begin` to `end` of a row, all in one document. At most kTokens of them are unmasked.
struct Chunk {
    Index begin, end, count;
    Index record;  // which of the head's holds the state before it, or kNone if it opens a document
    bool closes;
    Index next_record;     // that of the state after it, or kNone if nothing depends on that
    Index earlier, later;  // the chunks of its document before it and after it
};

// Every batch item's chunks.
class Chunks {
public:
    Index most_records = 0, most_chunks = 0;

    Chunks(const RecurrentCall& call, Scratch& scratch)
        : call_(call), starts_(take<Index>(scratch, call.batch + 1)) {
        const bool all_alike = !call.key_mask.data && !call.stops.data;
        items_ = all_alike ? 1 : call.batch;
        starts_[0] = 0;
        for (Index item = 0; item < items_; ++item) {
            starts_[item + 1] = starts_[item] + cut(item, nullptr);
        }
        chunks_ = take<Chunk>(scratch, starts_[items_]);
        for (Index item = 0; item < items_; ++item) cut(item, chunks_ + starts_[item]);
    }

    Index count(Index item) const { return starts_[item % items_ + 1] - starts_[item % items_]; }
    const Chunk& operator()(Index item, Index number) const {
        return chunks_[starts_[item % items_] + number];
    }
    bool has_initial_state() const { return call_.initial.state.data; }
    bool is_live(Index item, Index token) const {
        return !call_.key_mask.data || element<unsigned char>(call_.key_mask, item, token);
    }

private:
    // A document with no unmasked token still has a chunk, since its state may be the last.
    Index cut(Index item, Chunk* to) {
        Index count = 0, records = 0;
        for (Index token = 0; token < call_.tokens;) {
            const Index stop = call_.stops.data
                                   ? clamp(element<std::int32_t>(call_.stops, item, token),
                                           token + 1, call_.tokens)
                                   : call_.tokens;
            const Index first = count;
            do {
                allow_interruption_at(count);
                Chunk chunk{};
                chunk.begin = token, chunk.earlier = count - first;
                chunk.record = count == first ? kNone : records++;
                if (!call_.key_mask.data) token += chunk.count = smaller(stop - token, kTokens);
                for (; token < stop && (chunk.count < kTokens || !is_live(item, token)); ++token) {
                    chunk.count += is_live(item, token);
                }
                chunk.end = token, chunk.closes = token == stop;
                chunk.next_record = chunk.closes && token < call_.tokens ? kNone : records;
                if (to) to[count] = chunk;
                ++count;
            } while (token < stop);
            for (Index i = first; to && i < count; ++i) to[i].later = count - 1 - i;
        }
        most_records = larger(most_records, records), most_chunks = larger(most_chunks, count);
        return count;
    }

    const RecurrentCall& call_;
    Index* const starts_;
    Chunk* chunks_;
    Index items_;
};

// What one pass over a head leaves for a later one.
template <class T>
struct Records {
    // For a backward: the transposed state, the peak and the total before each chunk that continues
    // a document, and the rows that the first pass keeps.
    T* states;
    Matrix<T> kept;
    // Where threads share the head: what the step gives each tap, and the state's gradients.
    Matrix<T> handed;
    T* gradients;

    static Index state_size(const RecurrentCall& call) {
        return padded<T>(call.width) * (padded<T>(call.value_width) + 2);
    }
    Records() = default;
    Records(const RecurrentCall& call, const Chunks& chunks, Index handed_taps, Scratch& scratch)
        : states(take<T>(scratch, call.recording ? chunks.most_records * state_size(call) : 0)),
          kept(take_matrix<T>(scratch, call.program->kept * call.tokens, call.value_width)),
          handed(take_matrix<T>(scratch, handed_taps * call.tokens, call.value_width)),
          gradients(call.recording && handed_taps
                        ? take<T>(scratch, (chunks.most_records + 1) * state_size(call))
                        : nullptr) {}
};

// A thread's part of one head, from chunk to chunk.
template <class T>
struct Head {
    Index item, number;
    Strips<T> state;               // going backward, its gradient
    Index first_strip, end_strip;  // those that are this thread's
    T *peak, *total, *d_total;     // as carried so far
    Records<T> records;

    Head(const RecurrentCall& call, Index wide, Scratch& scratch) {
        const Index width = padded<T>(call.width);
        state = {nullptr, width, panels_of<T>(call.value_width), wide};
        first_strip = 0, end_strip = state.count();
        peak = take<T>(scratch, 3 * width + state.size());
        total = peak + width, d_total = total + width, state.data = d_total + width;
    }

    Index first_panel() const { return first_strip * state.wide; }
    Index end_panel() const { return smaller(end_strip * state.wide, state.panels); }

    Index record_size() const { return state.size() + 2 * state.rows; }
    Strips<T> transposed(T* memory) const {
        return {memory, state.panels * kLanes<T>, state.rows / kLanes<T>, 2};
    }
    Strips<T> recorded_state(const Chunk& chunk) const {
        return transposed(records.states + chunk.record * record_size());
    }
    T* recorded_carries(const Chunk& chunk) const {
        return records.states + chunk.record * record_size() + state.size();
    }
};

// A chunk at work.
template <class T>
struct Workspace {
    static constexpr Index kSlot = kTokens * kLanes<T>;

    const Head<T>* head;
    Chunk chunk;
    Index tokens[kTokens];
    Slot<T> banks[kAxes];
    bool starts_empty;        // and so its first token's decay changes nothing
    bool is_scaled;           // whether the taps' vectors have taken in the decay
    bool applies[kTokens];    // the tokens at which the state itself decays
    T overlaps[kTokens + 1];  // of each token's feedback with the key before it
    bool remembers;           // whether some of the state outlasts many such chunks
    T *first_state, *d_last;  // transposed, for a backward
    double* head_sums;        // by head value
    // Where threads share a backward's chunks, the total's gradient passes from one to the next.
    const int* may_carry = nullptr;
    int* has_carried = nullptr;

    Workspace(const RecurrentCall& call, const StepProgram& program, Scratch& scratch) {
        const Index panels[] = {1, panels_of<T>(call.width), panels_of<T>(call.value_width)};
        const Index state = padded<T>(call.width) * padded<T>(call.value_width);
        const bool backward = call.recording && &program == call.program;
        // One more vector keeps a token's panels out of the same cache set.
        Index size = 2 * backward * state;
        for (int axis = 0; axis < kAxes; ++axis) {
            banks[axis].stride = program.slots[axis] * kSlot + kLanes<T>;
            size += panels[axis] * banks[axis].stride;
        }
        T* memory = take<T>(scratch, size);
        for (int axis = 0; axis < kAxes; ++axis) {
            banks[axis].data = memory, memory += panels[axis] * banks[axis].stride;
        }
        banks[kToken].stride = 0;
        first_state = memory, d_last = memory + backward * state;
        head_sums = take<double>(scratch, program.head_value_count);
        for (int n = 0; n < program.head_value_count; ++n) head_sums[n] = 0;
    }

    void start(const Head<T>& own, const Chunks& chunks, Index number) {
        head = &own, chunk = chunks(own.item, number);
        starts_empty = chunk.record == kNone && (chunk.begin > 0 || !chunks.has_initial_state());
        for (Index token = chunk.begin, n = 0; n < chunk.count; ++token) {
            if (chunks.is_live(own.item, token)) tokens[n++] = token;
        }
    }

    // The state's gradient after the chunk.
    Strips<T> last_gradient() const {
        T* const shared = chunk.next_record == kNone ? nullptr : head->records.gradients;
        return head->transposed(shared ? shared + chunk.next_record * head->record_size() : d_last);
    }

    ARRAYATTN_INLINE Slot<T> slot(Axis axis, int number) const {
        return {number == kNone ? nullptr : banks[axis].data + number * kSlot, banks[axis].stride};
    }
};

}  // namespace
}  // namespace arrayattn
