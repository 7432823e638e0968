"""What the mechanisms with a state rule share: their arrays' checks, and their operation."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from arrayattn._calls.arguments import Arguments
from arrayattn._calls.cache import Cache
from arrayattn._calls.call import BY_TOKEN, Call, Operation, Results
from arrayattn._calls.options import flag, is_number
from arrayattn._engines.arrays import cast, sum_heads
from arrayattn._rules.recording import operands_of
from arrayattn_backends.formulas.recurrence import Recurrence
from arrayattn_backends.problems import Array, Cotangents, Gradients, Recurrent, StateCotangents
from arrayattn_backends.protocols import Arrays, Axes

KINDS = ("head", "token", "like_k", "like_v")


class StateArguments:
    """A state rule's arrays. Any may have fewer heads than the most, if its number divides that."""

    def __init__(self, q: Array, k: Array, v: Array) -> None:
        self.arguments = arguments = Arguments(q=q, k=k, v=v)
        arguments.require_same("width", "q", "k")
        arguments.require_same("length", "q", "k")
        arguments.require_same("length", "k", "v")
        if arguments.shapes["k"][2] == 0:
            raise ValueError("q and k have width 0; expected at least 1")
        self.heads = {name: shape[0] for name, shape in arguments.shapes.items()}
        arguments.heads = max(self.heads.values())
        for name, heads in self.heads.items():
            self._require_share(name, heads)
        self.described = ""

    def _require_share(self, name: str, heads: int) -> None:
        most = self.arguments.heads
        if heads != most and (not 0 < heads < most or most % heads):
            raise ValueError(
                f"{name} has {heads} heads, which must divide the {most} heads of the most "
                "numerous of q, k and v. Arrays are (..., heads, length, width)"
            )

    def operand(self, name: str, x: Any, kind: str) -> None:
        arguments, types = self.arguments, ("float", "bool")
        if isinstance(x, bool) or is_number(x) or kind == "head":
            heads = x.shape[0] if arguments.backend.owns(x) and x.ndim == 1 else 1
            self._require_share(name, heads)
            kind, found = "head", arguments.per_head(name, x, kinds=types, heads=heads)
            arguments.arrays[name] = arguments.arrays[name][:, None]
        else:
            found = arguments.check(name, x, *types)
            width = arguments.shapes["v" if kind == "like_v" else "k"][2]
            tail = (arguments.length("k"), width)[: 1 if kind == "token" else 2]
            heads = self._add(name, x, tail, found == "float")
            added = arguments.arrays[name]
            # Vectors stay as narrow as the data, since a kernel reads them where they lie.
            if found == "float" and (kind == "token" or added.dtype != arguments.lead.dtype):
                arguments.arrays[name] = cast(arguments.xp, added, arguments.working_dtype)
        self.heads[name] = heads
        self.described += f"{name}:{kind}:{found} "

    def _add(self, name: str, x: Array, tail: tuple[int, ...], has_gradient: bool) -> int:
        arguments = self.arguments
        heads: int = (1, 1, 1, *x.shape)[-1 - len(tail)]
        is_shared = 0 < heads < arguments.heads and arguments.heads % heads == 0
        arguments.require_broadcast(name, x, tail, heads if is_shared else None)
        arguments.add_batched(name, x, (heads, *tail), has_gradient, shareable=True)
        return heads

    def shared(
        self,
        shaping_state: Collection[str],
        initial_state: Array | None,
        return_state: object,
        key_mask: Array | None,
        segments: Array | None,
    ) -> tuple[str, int, bool]:
        """Check them, after the operands. The result is the fields of a `StateOperation`.

        The state has as many heads as the most numerous of the arrays that it depends on.
        """
        arguments = self.arguments
        counts = [
            self.heads[name] for name in self.heads if name in shaping_state or name in ("k", "v")
        ]
        if initial_state is not None:
            counts.append(self._initial(initial_state))
        state_heads = max(counts)
        if any(state_heads % max(x, 1) for x in counts):
            state_heads = arguments.heads
        arguments.key_mask(key_mask)
        arguments.segments(segments)
        return self.described, state_heads, flag("return_state", return_state)

    def _initial(self, x: Array) -> int:
        arguments, name = self.arguments, "initial_state"
        arguments.check(name, x, "float")
        widths = (arguments.shapes["k"][2], arguments.shapes["v"][2])
        if tuple(x.shape[-2:]) != widths:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; expected (..., heads, {widths[0]}, "
                f"{widths[1]}), with k's width and then v's"
            )
        heads = self._add(name, x, widths, True)
        state = cast(arguments.xp, arguments.arrays[name], arguments.working_dtype)
        arguments.arrays[name] = state
        return heads


@dataclass(frozen=True)
class StateOperation(Operation):
    """One call of the recurrent engine. Decoding keeps the state."""

    operands: str  # as `operands_of` reads them
    state_heads: int
    return_state: bool

    def formula(self) -> Recurrence:
        raise NotImplementedError

    @property
    def outputs(self) -> int:
        return 1 + self.return_state

    def axes(self) -> Axes:
        return Axes([x.name for x in operands_of(self.operands) if x.kind == "head"], BY_TOKEN)

    def with_heads(self, times: int) -> "StateOperation":
        return replace(self, state_heads=self.state_heads * times)

    def problem(self, call: Call, arrays: Arrays) -> Recurrent:
        operands = operands_of(self.operands)
        q, k, v, initial = arrays["q"], arrays["k"], arrays["v"], arrays.get("initial_state")
        if initial is not None and initial.shape[0] != q.shape[0]:
            initial = call.backend.xp.broadcast_to(initial, (q.shape[0], *initial.shape[1:]))
        return Recurrent(
            q,
            k,
            v,
            formula=self.formula(),
            operands=tuple(arrays[x.name] for x in operands),
            heads=max(q.shape[1], k.shape[1], v.shape[1]),
            state_heads=self.state_heads,
            initial=None if initial is None else (initial,),
            wants_last=self.return_state,
            key_mask=arrays.get("key_mask"),
            segments=call.segments(arrays),
        )

    def forward(self, call: Call, arrays: Arrays) -> Results:
        problem = self.problem(call, arrays)
        out, last = call.kernel(problem).recurrent_forward(problem)
        return [cast(call.backend.xp, out, problem.q.dtype), *last][: self.outputs]

    def backward(
        self, call: Call, arrays: Arrays, results: Results, cotangents: Cotangents
    ) -> Gradients:
        problem = self.problem(call, arrays)
        kernel = call.kernel(problem, cotangents.wanted)
        found = kernel.recurrent_backward(problem, StateCotangents(*cotangents))
        of_heads = {x.name for x in problem.formula.operands if x.kind == "head"}
        return {
            name: sum_heads(call.backend.xp, x, arrays[name].shape[name not in of_heads])
            for name, x in found.items()
            if name in cotangents.wanted
        }

    def decode(self, call: Call, arrays: Arrays, cache: Cache) -> Results:
        problem = self.problem(call, arrays)._replace(wants_last=True)
        if cache.fixed:
            if "initial_state" in arrays:
                raise ValueError("initial_state is for a sequence's first call alone")
            state = cache.fixed["state"]
            problem = problem._replace(initial=(state,), state_heads=state.shape[1])
        out, (last,) = call.kernel(problem).recurrent_forward(problem)
        cache.fixed, cache.summed = {"state": last}, True
        out = cast(call.backend.xp, out, problem.q.dtype)
        # A copy, so that the caller cannot change what the next step starts from.
        return [out, last + 0.0] if self.return_state else [out]
