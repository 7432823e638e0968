// The recurrent engine's passes over a row of tokens, and how threads share them.
//
// A chunk has three phases: its formulas, the step, and more formulas. With enough heads, a thread
// takes a head through them chunk by chunk. Otherwise all threads take each phase of many chunks
// together: they share the formulas by chunk, and the step by the state's columns.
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
    // The chunk that comes at this turn.
    Index chunk(Index item, Index turn) const {
        return backward() ? chunks.count(item) - 1 - turn : turn;
    }
};

template <class T>
class Phases {
public:
    Phases(const Pass<T>& pass, Scratch& scratch)
        : pass_(pass),
          actions_(pass.call, pass.program, scratch),
          step_(pass.call, pass.program, upcoming_, scratch) {}

    void open(Workspace<T>& work) {
        actions_.run(work, 0);
        step_.prepare(work);
    }
    void step(const Workspace<T>& work, Index strip) {
        pass_.backward() ? step_.retreat(work, strip) : step_.advance(work, strip);
    }
    void close(Workspace<T>& work) {
        if (pass_.backward()) step_.pull(work);
        actions_.run(work, 1);
    }

    // Names the rows that the pass reads after this chunk.
    void look_past(const Workspace<T>& work) {
        const RecurrentCall& call = pass_.call;
        Index first = pass_.backward() ? work.chunk.begin - kTokens : work.chunk.end;
        Index item = work.head->item, head = work.head->number;
        upcoming_.clear();
        if (call.tokens <= kTokens) {  // then it is the next head's, if this thread gets that
            if (++head == call.heads) head = 0, ++item;
            first = 0;
        }
        const Index count = smaller(call.tokens - first, kTokens);
        if (first < 0 || count <= 0 || item == call.batch) return;
        for (int side = 1; side >= 0; --side) {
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

private:
    const Pass<T> pass_;
    Upcoming upcoming_;
    Actions<T> actions_;
    Step<T> step_;
};

// What is left of a head once its last pass is over. Its workspaces are added up in order.
template <class T>
void finish_head(const RecurrentCall& call, const Head<T>& head, Workspace<T>* works, Index count) {
    const StepProgram& program = *call.program;
    for (int n = 0; n < program.head_value_count; ++n) {
        const auto [place, entry] = program.head_values[n];
        double sum = 0;
        for (Index i = 0; i < count; ++i) sum += works[i].head_sums[n], works[i].head_sums[n] = 0;
        const Array& gradient = call.inputs[place].gradient;
        if (gradient.data) element<T>(gradient, head.item, head.number, entry) = T(sum);
    }
    const Index group = call.heads / call.state_heads;
    for (Index d = 0; head.number % group == 0 && d < call.width; ++d) {
        const auto [state, peak, total] = call.last;
        if (peak.data) element<T>(peak, head.item, head.number / group, d) = head.peak[d];
        if (total.data) element<T>(total, head.item, head.number / group, d) = head.total[d];
    }
}

template <class T>
class WholeHeads {
public:
    WholeHeads(const Pass<T>& last, Scratch& scratch)
        : passes_{{last.call, last.chunks,
                   *(last.call.recording ? last.call.recording : &last.program)},
                  last},
          head_(last.call, last.chunks, 2, scratch),
          first_(passes_[0], scratch),
          first_work_(last.call, passes_[0].program, scratch) {
        if (!last.call.recording) return;
        second_ = new (take<Phases<T>>(scratch, 1)) Phases<T>(last, scratch);
        second_work_ =
            new (take<Workspace<T>>(scratch, 1)) Workspace<T>(last.call, last.program, scratch);
    }

    void run(Index number) {
        const RecurrentCall& call = passes_[0].call;
        head_.item = number / call.heads, head_.number = number % call.heads;
        run(passes_[0], first_, first_work_);
        if (second_) run(passes_[1], *second_, *second_work_);
        finish_head(call, head_, second_ ? second_work_ : &first_work_, 1);
    }

private:
    void run(const Pass<T>& pass, Phases<T>& phases, Workspace<T>& work) {
        for (Index turn = 0; turn < pass.chunks.count(head_.item); ++turn) {
            work.start(head_, pass.chunks, pass.chunk(head_.item, turn), nullptr);
            // A document of one chunk may leave a backward's first pass nothing to record.
            const bool is_alone = work.chunk.record == kNone && work.chunk.closes;
            if (is_alone && &pass.program == pass.call.recording && !pass.program.kept) continue;
            phases.look_past(work);
            phases.open(work);
            for (Index strip = 0; strip < head_.state.count(); ++strip) phases.step(work, strip);
            phases.close(work);
        }
    }

    const Pass<T> passes_[2];
    Head<T> head_;
    Phases<T> first_, *second_ = nullptr;
    Workspace<T> first_work_, *second_work_ = nullptr;
};

// Some chunks of every head, at one phase.
template <class T>
struct Round {
    enum Phase { kOpen, kStep, kClose };

    Pass<T> pass;
    const Head<T>* heads;
    Workspace<T>* works;  // `room` for each head
    Index room, first_turn;
    Phase phase;

    Index chunks_of(Index head) const {
        return clamp(pass.chunks.count(heads[head].item) - first_turn, 0, room);
    }
};

template <class T>
class SharedHeads {
public:
    SharedHeads(const Round<T>& round, Scratch& scratch)
        : round_(round), phases_(round.pass, scratch) {}

    void run(Index task) {
        const Index each = round_.phase == round_.kStep ? round_.heads->state.count() : round_.room;
        const Index head = task / each, part = task % each, count = round_.chunks_of(head);
        Workspace<T>* const works = round_.works + head * round_.room;
        if (round_.phase == round_.kStep) {
            for (Index n = 0; n < count; ++n) phases_.step(works[n], part);
        } else if (part < count) {
            round_.phase == round_.kOpen ? phases_.open(works[part]) : phases_.close(works[part]);
        }
    }

private:
    const Round<T>& round_;
    Phases<T> phases_;
};

template <class T>
void share_heads(const RecurrentCall& call, const Chunks& chunks, Threads threads,
                 Scratch& scratch) {
    const Index count = call.batch * call.heads, each = (threads.useful + count - 1) / count;
    const Index wide = panels_of<T>(call.value_width) >= 2 * each ? 2 : 1;
    const Index room = smaller(chunks.most_chunks, 4 * each);
    Head<T>* const heads = take<Head<T>>(scratch, count);
    for (Index n = 0; n < count; ++n) {
        new (heads + n) Head<T>(call, chunks, wide, scratch);
        heads[n].item = n / call.heads, heads[n].number = n % call.heads;
    }
    const StepProgram* const programs[] = {call.recording, call.program};
    for (const StepProgram* program : programs) {
        if (!program) continue;
        Scratch own;
        Round<T> round{
            {call, chunks, *program}, heads, take<Workspace<T>>(own, count * room), room};
        for (Index n = 0; n < count * room; ++n)
            new (round.works + n) Workspace<T>(call, *program, own);
        for (; round.first_turn < chunks.most_chunks; round.first_turn += room) {
            for (Index head = 0; head < count; ++head) {
                for (Index n = 0; n < round.chunks_of(head); ++n) {
                    Workspace<T>* const work = round.works + head * room + n;
                    const Index number = round.pass.chunk(heads[head].item, round.first_turn + n);
                    work->start(heads[head], chunks, number, n ? work - 1 : nullptr);
                }
            }
            for (const auto phase : {round.kOpen, round.kStep, round.kClose}) {
                round.phase = phase;
                const Index parts = phase == round.kStep ? heads->state.count() : room;
                run_workers<SharedHeads<T>>(threads, count * parts, round);
            }
        }
        for (Index n = 0; program == call.program && n < count; ++n) {
            finish_head(call, heads[n], round.works + n * room, room);
        }
    }
}

template <class T>
void recurrent(const RecurrentCall& call) {
    Scratch scratch;
    const Chunks chunks(call, scratch);
    const Index heads = call.batch * call.heads;
    const double work =
        3.0 * heads * (call.tokens + 4) * (call.width + 16) * (call.value_width + 16);
    const Threads threads = choose_threads(call.threads, call.recording ? 4 * work : work);
    // Sharing costs trips between the cores' caches, so it must at least put idle ones to work.
    if (3 * heads > 2 * threads.useful || chunks.most_chunks < 2) {
        return run_workers<WholeHeads<T>>(threads, heads, Pass<T>{call, chunks, *call.program});
    }
    share_heads<T>(call, chunks, threads, scratch);
}

}  // namespace
}  // namespace arrayattn
