"""What `arrayattn info --check` runs: the first-use checks of our own mechanisms on every GPU."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from arrayattn._engines.causal_factors import as_recurrent
from arrayattn._mechanisms.gated import gated_formula
from arrayattn._mechanisms.rfa import far_formula, rfa_formula
from arrayattn._mechanisms.softmax import plain_softmax, softmax_formula
from arrayattn._routing.dispatch import backend_of, first_use_subjects
from arrayattn._routing.first_use import CompiledOnUse, Problem, failure
from arrayattn_backends.problems import (
    Array,
    Dropout,
    Factorised,
    FarField,
    Pairwise,
    Recurrent,
    Segments,
)
from arrayattn_backends.protocols import Backend
from arrayattn_backends.skipping.device import Search, fewest_keys, search_for


def all_checks() -> Iterator[tuple[str, Callable[[], str | None]]]:
    """Each variant's label, and a check that gives its failure."""
    for kernel, like, widths in first_use_subjects():
        backend = backend_of(like=like)
        for width in widths:
            with backend.scope(like):
                models = _models(backend, like, width)
                if width == max(x for x in widths if x <= 128):  # each takes long to compile
                    models += _recurrent_models(backend, like, width)
            for model in models:
                if kernel.refusal(model) is None:
                    label = f"{backend.name}: {kernel.variant(model)}"
                    if isinstance(model, Pairwise) and search_for(model):
                        label += ", skipping tiles"
                    yield label, partial(_both_passes, kernel, backend, model)


def _both_passes(kernel: CompiledOnUse, backend: Backend, model: Problem) -> str | None:
    wanted = set("qkv")
    if not isinstance(model, Factorised):
        wanted |= {operand.name for operand in model.formula.operands}
    if isinstance(model, Pairwise) and model.omega is not None:
        wanted.add("omega")
    return failure(kernel, backend, model, frozenset(wanted))


def _models(backend: Backend, like: Array, width: int) -> list[Problem]:
    """Only their form matters, and no value."""
    xp, widest = backend.xp, backend.widest_float(like)

    def zeros(dtype: object, *shape: int) -> Array:
        return backend.from_numpy(np.zeros(shape), like, dtype)

    x = zeros(like.dtype, 1, 1, 1, width)
    softmax = plain_softmax(x, x, x, None, True, None)
    row = zeros(like.dtype, 1, 1, fewest_keys(Search(fades=True)), width)
    alibi = plain_softmax(row, row, row, None, True, None)._replace(
        formula=softmax_formula(alibi=True), operands=(zeros(xp.float32, 1),)
    )
    rfa = softmax._replace(
        formula=rfa_formula(student=True, timed=False),
        operands=(zeros(xp.float32, 1),) * 6,
        scale=1.0,
        omega=zeros(xp.float32, 1, width // 2),
        rotate_values=True,
        far_field=FarField(far_formula(student=True), student=True),
    )
    times = zeros(widest, 1, 1, 2 if widest == xp.float32 else 1)
    timed = rfa._replace(
        formula=rfa_formula(student=True, timed=True),
        key_times=times,
        query_times=times,
        dropout=Dropout(0.5, zeros(xp.int32, 2)),
    )
    ends = zeros(xp.int32, 1, 1)
    packed = Factorised(x, x, x, None, segments=Segments(ends, ends))
    return [softmax, alibi, rfa, timed, packed]


def _recurrent_models(backend: Backend, like: Array, width: int) -> list[Problem]:
    """Gated DeltaNet, and causal linear attention."""
    x = backend.from_numpy(np.zeros((1, 1, 1, width)), like, like.dtype)
    gate = backend.from_numpy(np.zeros((1, 1, 1)), like, backend.xp.float32)
    formula = gated_formula("scale:head:float log_decay:token:float beta:token:float ")
    gated_delta = Recurrent(x, x, x, formula, (gate[0], gate, gate), 1, 1)
    return [gated_delta, as_recurrent(Factorised(x, x, x, None))]
