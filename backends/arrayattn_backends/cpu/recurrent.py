"""Hands the recurrent engine's problems to src/recurrent_binding.cpp.

Tokens go in chunks of 48, and a backward keeps one state for each chunk.
"""

import numpy as np

from arrayattn_backends.cpu import extension
from arrayattn_backends.cpu.binding import BOOL, INT32, Arguments, Binding, Dtype, aligned
from arrayattn_backends.cpu.step_program import kinds_of, step_program
from arrayattn_backends.problems import Array, Gradients, Recurrent, StateCotangents

_INITIAL = ("initial", "initial_peak", "initial_total")
_LARGE_STATE = 2**14


def _name(place: int) -> str:
    return "qkv"[place] if place < 3 else str(place)


class RecurrentBinding(Binding):
    def recurrent_forward(self, problem: Recurrent) -> tuple[Array, tuple[Array, ...]]:
        arguments, dtype = self._recurrent_arguments(problem)
        arguments["program"] = step_program(problem.formula).words
        (batch, _, tokens, width), value_width = arguments["k"].shape, arguments["v"].shape[3]
        # Threads that write their own columns of each row must not share its cache lines.
        make = aligned if arguments["threads"] > batch * problem.heads else np.empty
        out = arguments["out"] = make((batch, problem.heads, tokens, value_width), dtype)
        last: tuple[Array, ...] = ()
        if problem.wants_last:
            rows = (batch, problem.state_heads, width)
            state = arguments["last"] = np.empty((*rows, value_width), dtype)
            last = (state,)
            if problem.formula.carries:
                peak = arguments["last_peak"] = np.empty(rows, dtype)
                total = arguments["last_total"] = np.empty(rows, dtype)
                last = (state, peak, total)
        extension.native.recurrent(arguments)
        return self._from_numpy(out), tuple(map(self._from_numpy, last))

    def recurrent_backward(self, problem: Recurrent, cotangents: StateCotangents) -> Gradients:
        arguments, dtype = self._recurrent_arguments(problem)
        program = step_program(problem.formula, cotangents.wanted)
        arguments["program"], arguments["recording"] = program.words, program.recording
        arguments["cotangent"] = self._data(cotangents.out, dtype)
        arguments["d_last"] = self._view(cotangents.state, dtype)
        lanes, found = (arguments["k"].shape[0], problem.heads), {}
        for place in program.gradients:
            (name, kind, _), shape = problem.formula.operands[place], arguments[_name(place)].shape
            if kind == "head":
                found[name] = np.zeros((*lanes, shape[1]), dtype)
            else:
                found[name] = np.empty((*lanes, *shape[2:]), dtype)
            arguments["d_" + _name(place)] = found[name]
        if "initial_state" in cotangents.wanted:
            shape = (*lanes, arguments["k"].shape[3], arguments["v"].shape[3])
            found["initial_state"] = arguments["d_initial"] = np.empty(shape, dtype)
        extension.native.recurrent(arguments)
        return {name: self._from_numpy(x) for name, x in found.items()}

    def _recurrent_refusal(self, problem: Recurrent) -> str | None:
        if problem.k.shape[2] >= 2**31:
            return "the CPU kernel takes fewer than 2³¹ tokens"
        if step_program(problem.formula).is_too_large:
            return "the rule is too long for the CPU kernel"
        return None

    def _recurrent_arguments(self, problem: Recurrent) -> tuple[Arguments, Dtype]:
        q, k, v, formula = problem[:4]
        arguments, dtype = self._start(q, k, v, problem.key_mask, self._data)
        arguments["heads"], arguments["state_heads"] = problem.heads, problem.state_heads
        arguments["kinds"] = kinds_of(formula)
        for place, x in enumerate(problem.operands, 3):
            _, kind, type = formula.operands[place]
            view = self._data if kind.startswith("like") else self._view
            arguments[str(place)] = self._view(x, BOOL) if type == "bool" else view(x, dtype)
        if problem.segments is not None:
            arguments["stops"] = self._view(problem.segments.stop, INT32)
        if problem.initial:
            for name, x in zip(_INITIAL, problem.initial, strict=False):
                arguments[name] = self._view(x, dtype)
            if arguments["initial"].size >= _LARGE_STATE:  # however few the tokens
                arguments["threads"] = self._threads()
        return arguments, dtype
