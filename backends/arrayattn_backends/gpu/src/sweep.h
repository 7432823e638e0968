// A warp does the generated `work` for each of a chunk's tokens, then `clear`s the rows that no
// token has, and does what is left to `finish`.

INLINE void restart_at_document(const LOCAL Call& call, LOCAL Token& at) {
#if CARRIES
    if (document_start(call, at.batch, at.position) != at.position) return;
    forget(at);
    at.has_restarted = true;
#endif
}

INLINE void run(const LOCAL Call& call) {
    const Long chunk = Long(block_of(call)) * (kGroup / 32) + warp_of(call);
    if (chunk >= call.all_chunks) return;
    Token at = start_of(call, int(chunk));
    const int start = at.chunk % call.chunks * call.span;
    const int count = smaller(call.span, call.tokens - start);
    ROLLED for (int step = 0; step < count; ++step) {
        const int token = kReversed ? count - 1 - step : step;
        move_to(call, at, start + token, chunk * kRows + token * kSlots);
        if (!kReversed) restart_at_document(call, at);
        work(call, at);
        if (kReversed) restart_at_document(call, at);
    }
    ROLLED for (int row = count * kSlots; row < kRows; ++row) {
        at.row = chunk * kRows + row;
        clear(call, at);
    }
    finish(call, at);
}
