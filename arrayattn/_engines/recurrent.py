"""The recurrent engine: a state rule's formulas and its step, a block of tokens at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from arrayattn._engines.arrays import cast, lowest, sum_to, widen, working_dtype
from arrayattn._engines.recurrent_block import Block, Documents
from arrayattn._engines.token_blocks import TokenBlocks, power_of_two
from arrayattn._engines.token_formulas import TokenArithmetic, TokenValues
from arrayattn_backends.formulas.graph import AXES
from arrayattn_backends.formulas.recurrence import (
    COTANGENT,
    DECAY,
    Role,
    StepPlan,
    read_leaf,
    step_plan,
)
from arrayattn_backends.problems import Array, Gradients, Recurrent, StateCotangents
from arrayattn_backends.protocols import Backend
from arrayattn_backends.tiles import repeat_heads

_CPU_BLOCK = 2**15  # elements of an array, so that a block's passes stay in cache
_NEVER = 2**30  # beyond any block's end

State = tuple[Array, ...]  # (B, H, D, Dv), then anything carried, each (B, H, 1, D)


def empty_state(backend: Backend, problem: Recurrent, heads: int) -> State:
    """The state at the start of a document, as a kernel takes and gives it."""
    xp, (batch, _, _, width) = backend.xp, problem.k.shape
    like = {"dtype": working_dtype(xp, problem.k.dtype), "device": backend.device(problem.k)}
    state = xp.zeros((batch, heads, width, problem.v.shape[3]), **like)
    if not problem.formula.carries:
        return (state,)
    total = xp.zeros((batch, heads, width), **like)
    return state, total + lowest(xp, total.dtype), total


def _longest_block(backend: Backend, problem: Recurrent, plan: StepPlan) -> int:
    batch, _, _, width = problem.k.shape
    if backend.compiles_loops:  # each halving adds to the time to compile
        longest = 16 if backend.on_accelerator(problem.q) else 8
    elif backend.on_accelerator(problem.q):  # which wants few, large launches
        longest = 128 if plan.numbers("feedback") else 1024
    elif plan.numbers("feedback"):  # whose solve costs the cube of a block's length
        longest = 64
    else:
        longest = min(power_of_two(max(_CPU_BLOCK // (batch * problem.heads * width), 128)), 512)
    if plan.numbers("feedback"):  # many more writes than features erase the state by cancelling it
        longest = min(longest, power_of_two(max(2 * width // len(plan.numbers("key")), 8)))
    return longest


class _Opened(NamedTuple):
    values: TokenValues
    terms: dict[Role, Array]
    block: Block
    written: Array
    fade: Array | None  # of each token, for what reads after it


class _Scan:
    def __init__(
        self, backend: Backend, problem: Recurrent, traced: bool, wanted: frozenset[str] | None
    ) -> None:
        self.xp = xp = backend.xp
        self.problem, self.traced, self.device = problem, traced, backend.device(problem.q)
        self.plan = plan = step_plan(problem.formula, wanted, traced)
        self.writes, self.reads = plan.numbers("key"), plan.numbers("before", "after")
        self.has_feedback = bool(plan.numbers("feedback"))
        self.dtype = working_dtype(xp, problem.q.dtype)
        widths = dict(zip(AXES, (problem.k.shape[3], problem.v.shape[3]), strict=True))
        self.arithmetic = TokenArithmetic(
            backend, problem.q, self.dtype, widths, problem.formula.basis, traced
        )

        (batch, _, length, _), kinds = problem.q.shape, problem.formula.operands
        self.blocks = blocks = TokenBlocks(backend, length, _longest_block(backend, problem, plan))
        arrays = list(zip(kinds, (*problem[:3], *problem.operands), strict=True))
        self.of_heads = {
            n: x[None, :, None, :] for n, (o, x) in enumerate(arrays) if o.kind == "head"
        }
        self.inputs = [
            None if o.kind == "head" else blocks.cut(x[..., None] if o.kind == "token" else x)
            for o, x in arrays
        ]
        live = problem.key_mask
        if live is None and blocks.is_padded:
            live = xp.ones((1, length), dtype=xp.bool, device=self.device)
        self.inputs.append(None if live is None else blocks.cut(live[:, None, :, None], False))
        self.inputs += self._documents(length)
        self.lanes = (batch, problem.heads)
        state, *carried = problem.initial or empty_state(backend, problem, problem.heads)
        start = (state, *(x[:, :, None, :] for x in carried))
        self.start = tuple(repeat_heads(xp, x, problem.heads) for x in start)

    def _documents(self, length: int) -> list[Any]:
        """The first document continues the initial state, and the last one never stops."""
        if self.problem.segments is None:
            return [None, None]
        xp, (first, stop), blocks = self.xp, self.problem.segments, self.blocks
        starts = xp.arange(length, dtype=first.dtype, device=self.device) & -blocks.size
        first = xp.where(first == 0, -1, first - starts)
        stop = xp.where(stop == length, _NEVER, stop - starts)
        # Padding reads nothing, and leaves the last document open.
        return [blocks.cut(x[:, None, :, None], _NEVER) for x in (first, stop)]

    def _open(
        self,
        state: State,
        inputs: Sequence[Array],
        reads: Sequence[Role],
        scans: Sequence[Array] = (),
    ) -> _Opened:
        xp, (*given, live, first, stop) = self.xp, inputs
        length, operands = given[0].shape[2], []
        for place, x in enumerate(given):
            x = self.of_heads[place] if x is None else x
            if x.dtype != xp.bool:
                x = cast(xp, x, self.dtype)
            x = x if x.shape[1] == 1 else repeat_heads(xp, x, self.lanes[1])
            is_table = place in self.of_heads and self.problem.formula.carries
            if self.traced and live is not None and x.dtype != xp.bool and not is_table:
                x = xp.where(live, x, 1.0)  # autodiff would multiply what they hold by zero
            operands.append(x)
        opens = closes = documents = None
        if first is not None:
            places = xp.arange(length, dtype=first.dtype, device=self.device)[:, None]
            opens, closes, documents = first == places, stop == places + 1, Documents(first, stop)
        shape = (*self.lanes, length)
        values = TokenValues(self.arithmetic, shape, operands, state[1:], live, opens, closes)
        if scans:
            values.given = tuple(self.plan.scans)
            values.known |= zip(values.given, scans, strict=True)

        roles = [x for x in self.plan.terms if x.name not in ("before", "after") or x in reads]
        nodes = [self.plan.terms[x] for x in roles]
        axes = [_axis(x, node.scope) for x, node in zip(roles, nodes, strict=True)]
        terms = dict(zip(roles, values.spread(nodes, axes), strict=True))
        decay = terms.get(DECAY)
        if self.plan.scans and self.arithmetic.is_known_zero(values.known[self.plan.terms[DECAY]]):
            decay = None
        fade = None if decay is None or not reads else xp.exp(decay)
        readers = [
            terms[x] * fade if x.name == "after" and fade is not None else terms[x] for x in reads
        ]
        if self.has_feedback:
            readers.insert(0, self._stacked(terms, "feedback", shape))
        keys = self._stacked(terms, "key", shape)
        block = Block(xp, self.device, length, decay, keys, readers, self.has_feedback, documents)
        written = block.written(self._stacked(terms, "value", shape), state[0])
        return _Opened(values, terms, block, written, fade)

    def _stacked(self, terms: dict[Role, Array], name: str, shape: tuple[int, ...]) -> Array:
        """A row for each write of each token."""
        xp, width = self.xp, self.arithmetic.widths[_axis(Role(name))]
        rows = [terms.get(Role(name, x.number)) for x in self.writes] or [None]
        for n, x in enumerate(rows):
            if x is None:
                rows[n] = xp.zeros((*shape, width), dtype=self.dtype, device=self.device)
        if len(rows) == 1:
            return rows[0]
        return xp.reshape(xp.stack(rows, axis=-2), (*shape[:2], shape[2] * len(rows), width))

    def _unstacked(self, x: Array) -> list[Array]:
        count = len(self.writes)
        return [x] * count if count < 2 else [x[:, :, n::count, :] for n in range(count)]

    def _own_scores(self, terms: dict[Role, Array], read: Role) -> list[Array]:
        """A read after the step meets its own token's keys, undecayed."""
        keys = self.writes if read.name == "after" else []
        return [self.xp.sum(terms[read] * terms[x], axis=-1, keepdims=True) for x in keys]

    def _read(self, opened: _Opened, state: State) -> None:
        values, terms, block, written, _ = opened
        for n, role in enumerate(self.reads):
            found = block.read(n + self.has_feedback, written, state[0])
            for score, own in zip(
                self._own_scores(terms, role), self._unstacked(written), strict=False
            ):
                found = found + score * own
            values.known[read_leaf(role.number)] = found

    def _next(self, opened: _Opened, state: State) -> State:
        opened.values.compute(self.plan.scans)
        return opened.block.next_state(opened.written, state[0]), *opened.values.carried

    def forward(self) -> tuple[Array, State]:
        def step(state: State, *inputs: Array) -> tuple[State, list[Array]]:
            opened = self._open(state, inputs, self.reads)
            self._read(opened, state)
            out = opened.values.spread([self.plan.output], ["like_v"])
            return self._next(opened, state), out

        (state, *carried), (outs,) = self.blocks.scan(step, self.start, self.inputs)
        group = self.problem.heads // self.problem.state_heads
        last = (state, *(x[:, :, 0, :] for x in carried))
        return self.blocks.join(outs), tuple(x if group == 1 else x[:, ::group, ...] for x in last)

    def backward(self, cotangents: StateCotangents) -> Gradients:
        xp, blocks, problem = self.xp, self.blocks, self.problem

        def advance(state: State, *inputs: Array) -> tuple[State, list[Array]]:
            opened = self._open(state, inputs, ())
            following = self._next(opened, state)
            return following, [*state, *(opened.values.known[x] for x in self.plan.scans)]

        _, states = blocks.scan(advance, self.start, self.inputs)
        d_last = tuple(xp.zeros_like(x) for x in self.start[::2])
        if cotangents.state is not None:  # the first head of each group gave it
            group = problem.heads // problem.state_heads
            leads = xp.arange(problem.heads, device=self.device)[:, None, None] % group == 0
            d_state = xp.where(leads, repeat_heads(xp, cotangents.state, problem.heads), 0.0)
            d_last = (d_state, *d_last[1:])
        inputs = [blocks.cut(cotangents.out), *states, *self.inputs]
        (d_first, *_), parts = blocks.scan(self._backward_step, d_last, inputs, reverse=True)

        found = {"initial_state": d_first}
        for leaf, own in zip(self.plan.gradients, parts, strict=True):
            name, kind, _ = problem.formula.operands[leaf.value]
            found[name] = blocks.sum(own) if kind == "head" else blocks.join(own)
            if kind == "token":
                found[name] = found[name][..., 0]
        return found

    def _backward_step(
        self, d_next: State, d_out: Array, *rest: Array
    ) -> tuple[State, list[Array]]:
        xp, plan, state = self.xp, self.plan, rest[: len(self.start)]
        kept = len(state) + len(plan.scans)
        opened = self._open(state, rest[kept:], self.reads, rest[len(state) : kept])
        values, terms, block, written, fade = opened
        if plan.needs_reads:
            self._read(opened, state)
        values.known[COTANGENT] = widen(xp, d_out)
        d_reads = values.spread(
            [plan.d_reads[x.number] for x in self.reads], ["like_v"] * len(self.reads)
        )

        d_terms: dict[Role, Array] = dict.fromkeys(plan.terms, 0.0)
        d_own: list[Array] = [0.0] * len(self.writes)
        for read, d_read in zip(self.reads, d_reads, strict=True):
            pairs = zip(self._own_scores(terms, read), self._unstacked(written), strict=False)
            for key, (score, own) in zip(self.writes, pairs, strict=False):
                d_score = xp.sum(d_read * own, axis=-1, keepdims=True)
                d_terms[read] = d_terms[read] + d_score * terms[key]
                d_terms[key] = d_terms[key] + d_score * terms[read]
                d_own[key.number] = d_own[key.number] + score * d_read
        d_written: Array = 0.0
        if self.writes and plan.numbers("after"):
            by_role = {Role("value", n): x for n, x in enumerate(d_own)}
            d_written = self._stacked(by_role, "value", values.shape)
        found = block.backward(
            written, state[0], d_reads, d_written, d_next[0], DECAY in plan.d_terms
        )

        d_decay = found.decay
        for read, d_reader in zip(self.reads, found.readers[self.has_feedback :], strict=True):
            if read.name == "after" and fade is not None:
                d_reader = d_reader * fade
                d_decay = None if d_decay is None else d_decay + d_reader * terms[read]
            d_terms[read] = d_terms[read] + d_reader
        if d_decay is not None:
            d_terms[DECAY] = sum_to(xp, d_decay, tuple(terms[DECAY].shape))
        stacks = {"key": found.keys, "value": found.values}
        if self.has_feedback:
            stacks["feedback"] = found.readers[0]
        for name, stack in stacks.items():
            for n, x in enumerate(self._unstacked(stack)):
                d_terms[Role(name, n)] = d_terms[Role(name, n)] + x if name == "key" else x
        values.known |= {leaf: d_terms[role] for role, leaf in plan.d_terms.items()}

        values.d_later_total = values.d_total = d_next[-1]
        gradients = [
            values.of_head(x)
            if leaf.value in self.of_heads
            else values.spread([x], [leaf.scope])[0]
            for leaf, x in plan.gradients.items()
        ]
        return (found.state, values.d_total)[: len(d_next)], gradients


def _axis(role: Role, scope: str = "like_k") -> str:
    return scope if role == DECAY else "like_v" if role.name == "value" else "like_k"


def forward(backend: Backend, problem: Recurrent, traced: bool) -> tuple[Array, State]:
    return _Scan(backend, problem, traced, None).forward()


def backward(
    backend: Backend, problem: Recurrent, cotangents: StateCotangents, traced: bool
) -> Gradients:
    return _Scan(backend, problem, traced, cotangents.wanted).backward(cotangents)
