// The recurrent engine's passes over a row of tokens, and how threads share them.
//
// A chunk has three phases: its formulas, the step, and more formulas. With enough heads, a thread
// takes a head through them chunk by chunk. Otherwise each takes some of the state's columns
// through the whole row. It computes the first phase for itself, which costs less than fetching the
// results from another core. If the last phase needs all columns, the threads then share that by
// chunk.
#pragma once

#include <new>

#include "recurrent_step.h"

namespace arrayattn {
namespace {

template <class T>
struct Pass {
    const RecurrentCall& call;
    const Chunks& chunks;
    const StepProgram& program;

    bool backward() const { return call.recording && &program == call.program; }
    bool closes_by_column() const {
        bool found = !backward();
        for (int n = 0; n < program.action_count[1]; ++n) {
            const Action& x = program.actions[1][n];
            found &= x.axis != kLikeV || (x.kind != kSum && x.kind != kLargest);
        }
        return found;
    }
    // Calls visit(slot) for each value like v that the step gives the last phase.
    template <class Visit>
    void each_result(Visit visit) const {
        for (int moment = 0; moment < kMoments; ++moment) {
            for (int n = 0; (moment == kWrite) == backward() && n < program.tap_count[moment];
                 ++n) {
                visit(backward() ? program.taps[moment][n].d_y : program.taps[moment][n].y);
            }
        }
    }
    // The chunk that comes at this turn.
    Index chunk(Index item, Index turn) const {
        return backward() ? chunks.count(item) - 1 - turn : turn;
    }
};

template <class T>
class Phases {
public:
    Phases(const Pass<T>& pass, Scratch& scratch)
        : work(pass.call, pass.program, scratch),
          pass_(pass),
          actions_(pass.call, pass.program, upcoming_, scratch),
          step_(pass.call, pass.program, upcoming_, scratch) {}

    Workspace<T> work;

    // All of a head's chunks, on this thread's columns. Unless it `closes` them, it hands them on.
    void walk(const Head<T>& head, bool closes) {
        const RecurrentCall& call = pass_.call;
        for (Index turn = 0, turns = pass_.chunks.count(head.item); turn < turns; ++turn) {
            work.start(head, pass_.chunks, pass_.chunk(head.item, turn));
            // A document of one chunk may leave a backward's first pass nothing to record.
            const bool is_alone = work.chunk.record == kNone && work.chunk.closes;
            if (is_alone && &pass_.program == call.recording && !pass_.program.kept) continue;
            const Index next = head.number + 1;  // which this thread may get
            turn + 1 < turns ? expect(head.item, head.number, turn + 1, closes)
                             : expect(head.item + next / call.heads, next % call.heads, 0, closes);
            open();
            for (Index strip = head.first_strip; strip < head.end_strip; ++strip) {
                pass_.backward() ? step_.retreat(work, strip) : step_.advance(work, strip);
            }
            if (closes) close();
            if (!closes)
                exchange([&](Slot<T> slot, Matrix<T> rows) { actions_.keep(work, slot, rows); });
        }
    }

    // A chunk that others have handed on.
    void finish(const Head<T>& head, Index turn, Index expected_turn) {
        work.start(head, pass_.chunks, pass_.chunk(head.item, turn));
        expect(head.item, head.number, expected_turn, true);
        open();
        exchange([&](Slot<T> slot, Matrix<T> rows) { actions_.restore(work, rows, slot); });
        close();
    }

private:
    void open() {
        actions_.run(work, 0);
        step_.prepare(work);
    }
    void close() {
        if (pass_.backward()) step_.pull(work);
        actions_.run(work, 1);
    }

    template <class Move>
    void exchange(Move move) {
        Matrix<T> rows = work.head->records.handed.from(work.chunk.begin);
        pass_.each_result([&](int slot) {
            move(work.slot(kLikeV, slot), rows);
            rows = rows.from(pass_.call.tokens);
        });
    }

    // Names the caller's rows that this thread will want after the next step.
    void expect(Index item, Index head, Index turn, bool stores) {
        const RecurrentCall& call = pass_.call;
        upcoming_.clear();
        if (item == call.batch || turn >= pass_.chunks.count(item)) return;
        const Chunk& chunk = pass_.chunks(item, pass_.chunk(item, turn));
        const Index first = chunk.begin, count = smaller(chunk.end - first, kTokens);
        const Head<T>& own = *work.head;
        const bool has_all_columns = stores && own.end_strip - own.first_strip == own.state.count();
        if (has_all_columns && &pass_.program == call.recording && chunk.record != kNone) {
            upcoming_.add({reinterpret_cast<const char*>(own.recorded_state(chunk).data),
                           own.state.size() * Index(sizeof(T))});
        }
        for (int side = has_all_columns; side >= 0; --side) {
            for (int n = pass_.program.action_count[side] - 1; n >= 0; --n) {
                const Action& x = pass_.program.actions[side][n];
                const Index width = x.axis == kLikeK ? call.width : call.value_width;
                const auto add = [&](const Data& rows, Index number, Index token) {
                    upcoming_.add(Source<T>(rows, item, number, width).ahead(token, count));
                };
                if (x.axis == kToken) continue;
                if (x.kind == kLoadOperand && !call.inputs[x.from].is_bool) {
                    add(call.inputs[x.from].values, head / call.inputs[x.from].group, first);
                }
                if (x.kind == kLoadCotangent) add(call.cotangent, head, first);
                if (x.kind == kStoreOutput) add({call.out}, head, first);
                if (x.kind == kStoreGradient) add({call.inputs[x.to].gradient}, head, first);
            }
        }
    }

    const Pass<T> pass_;
    Upcoming upcoming_;
    Actions<T> actions_;
    Step<T> step_;
};

template <class T>
void write_carries(const RecurrentCall& call, const Head<T>& head) {
    const Index group = call.heads / call.state_heads;
    for (Index d = 0; head.number % group == 0 && head.first_strip == 0 && d < call.width; ++d) {
        const auto [state, peak, total] = call.last;
        if (peak.data) element<T>(peak, head.item, head.number / group, d) = head.peak[d];
        if (total.data) element<T>(total, head.item, head.number / group, d) = head.total[d];
    }
}

// The gradients of a head's own values. The sums start again from zero.
template <class T>
void write_sums(const RecurrentCall& call, const Head<T>& head, double* sums) {
    for (int n = 0; n < call.program->head_value_count; ++n) {
        const auto [place, entry] = call.program->head_values[n];
        const Array& gradient = call.inputs[place].gradient;
        if (gradient.data) element<T>(gradient, head.item, head.number, entry) = T(sums[n]);
        sums[n] = 0;
    }
}

template <class T>
class WholeHeads {
public:
    WholeHeads(const Pass<T>& pass, Scratch& scratch)
        : call_(pass.call), head_(call_, 2, scratch), last_(pass, scratch) {
        head_.records = Records<T>(call_, pass.chunks, 0, scratch);
        if (!call_.recording) return;
        const Pass<T> first{call_, pass.chunks, *call_.recording};
        first_ = new (take<Phases<T>>(scratch, 1)) Phases<T>(first, scratch);
    }

    void run(Index number) {
        head_.item = number / call_.heads, head_.number = number % call_.heads;
        if (first_) first_->walk(head_, true);
        last_.walk(head_, true);
        write_carries(call_, head_);
        write_sums(call_, head_, last_.work.head_sums);
    }

private:
    const RecurrentCall& call_;
    Head<T> head_;
    Phases<T> last_, *first_ = nullptr;
};

// A pass in which `parts` threads have each head.
template <class T>
struct Sharing {
    struct OfHead {
        Records<T> records;
        T* d_total;
        double* sums;
    };
    struct OfChunk {
        int has_carried, has_added;
    };

    Pass<T> pass;
    Index parts, wide;
    OfHead* heads;
    OfChunk* chunks;

    void enter(Head<T>& head, Index number) const {
        head.item = number / pass.call.heads, head.number = number % pass.call.heads;
        head.records = heads[number].records, head.d_total = heads[number].d_total;
    }
};

template <class T>
class SharedColumns {
public:
    SharedColumns(const Sharing<T>& shared, Scratch& scratch)
        : shared_(shared),
          head_(shared.pass.call, shared.wide, scratch),
          phases_(shared.pass, scratch) {}

    void run(Index task) {
        const Index parts = shared_.parts, part = task % parts, strips = head_.state.count();
        shared_.enter(head_, task / parts);
        head_.first_strip = part * strips / parts, head_.end_strip = (part + 1) * strips / parts;
        phases_.walk(head_, shared_.pass.closes_by_column());
        write_carries(shared_.pass.call, head_);
    }

private:
    const Sharing<T>& shared_;
    Head<T> head_;
    Phases<T> phases_;
};

// A head's chunks are claimed in order, and add up their sums in that order.
template <class T>
class SharedChunks {
public:
    SharedChunks(const Sharing<T>& shared, Scratch& scratch)
        : shared_(shared),
          head_(shared.pass.call, shared.wide, scratch),
          phases_(shared.pass, scratch) {}

    void run(Index task) {
        const RecurrentCall& call = shared_.pass.call;
        const Index heads = call.batch * call.heads, turn = task / heads;
        shared_.enter(head_, task % heads);
        const Index turns = shared_.pass.chunks.count(head_.item);
        if (turn >= turns) return;
        auto *const own = shared_.chunks + task, *const before = turn ? own - heads : nullptr;
        Workspace<T>& work = phases_.work;
        work.may_carry = before ? &before->has_carried : nullptr,
        work.has_carried = &own->has_carried;
        phases_.finish(head_, turn, turn + shared_.parts);

        if (before) wait_until_finished(before->has_added);
        double* const sums = shared_.heads[task % heads].sums;
        for (int n = 0; n < call.program->head_value_count; ++n) {
            sums[n] = (turn ? sums[n] : 0) + work.head_sums[n], work.head_sums[n] = 0;
        }
        if (turn + 1 == turns) write_sums(call, head_, sums);
        mark_finished(own->has_added);
    }

private:
    const Sharing<T>& shared_;
    Head<T> head_;
    Phases<T> phases_;
};

template <class T>
void share_heads(const Pass<T>& last, Threads threads, Scratch& scratch) {
    using OfHead = typename Sharing<T>::OfHead;
    using OfChunk = typename Sharing<T>::OfChunk;
    const RecurrentCall& call = last.call;
    const Index heads = call.batch * call.heads, panels = panels_of<T>(call.value_width);
    const Index parts = smaller((threads.useful + heads - 1) / heads, panels);
    const Index wide = panels >= 2 * parts ? 2 : 1, tasks = heads * last.chunks.most_chunks;
    Index handed = 0;
    if (!last.closes_by_column()) last.each_result([&](int) { ++handed; });
    OfHead* const of_heads = take<OfHead>(scratch, heads);
    for (Index n = 0; n < heads; ++n) {
        // A rule that never writes still hands on the state's gradients.
        of_heads[n] = {{call, last.chunks, larger(handed, Index(last.backward())), scratch},
                       take<T>(scratch, padded<T>(call.width)),
                       take<double>(scratch, call.program->head_value_count)};
    }
    const Sharing<T> shared{last, parts, wide, of_heads, take<OfChunk>(scratch, tasks)};
    if (call.recording) {
        const Sharing<T> first{{call, last.chunks, *call.recording}, parts, wide, of_heads};
        run_workers<SharedColumns<T>>(threads, heads * parts, first);
    }
    run_workers<SharedColumns<T>>(threads, heads * parts, shared);
    if (last.closes_by_column()) return;
    std::memset(shared.chunks, 0, tasks * sizeof(OfChunk));
    run_workers<SharedChunks<T>>(threads, tasks, shared);
}

template <class T>
void recurrent(const RecurrentCall& call) {
    Scratch scratch;
    const Chunks chunks(call, scratch);
    const Index heads = call.batch * call.heads;
    const double work =
        3.0 * heads * (call.tokens + 4) * (call.width + 16) * (call.value_width + 16);
    const Threads threads = choose_threads(call.threads, call.recording ? 4 * work : work);
    const Pass<T> pass{call, chunks, *call.program};
    // Sharing repeats some work, so it must at least put idle threads to use.
    const bool shares = 3 * heads <= 2 * threads.useful && chunks.most_chunks > 1;
    shares ? share_heads(pass, threads, scratch) : run_workers<WholeHeads<T>>(threads, heads, pass);
}

}  // namespace
}  // namespace arrayattn
