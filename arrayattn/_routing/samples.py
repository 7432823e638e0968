"""Small problems that run the same compiled code as a given one, for the first-use check.

They follow the given problem's form, and read none of its values.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from arrayattn._engines.arrays import working_dtype
from arrayattn._routing.far_keys import far_keys
from arrayattn._rules.differences import is_count
from arrayattn_backends.problems import (
    Array,
    Cotangents,
    Dropout,
    Factorised,
    GraphFilter,
    Pairwise,
    Segments,
)
from arrayattn_backends.protocols import Backend
from arrayattn_backends.skipping.device import fewest_keys, search_for

Problem = Pairwise | Factorised
Place = Callable[[Array, Any], Array]  # from NumPy to an array of that dtype; None keeps its own

HEADS = 2
_LENGTH = 150
_LONG = 300  # kernels split a head of this length between blocks
_LISTED = 70  # queries, enough for a list of live tiles
_DOCUMENTS = (1, 40, 3, 250, 6)
_REACH = 20
_WIDTHS = (32, 64, 128, 256)


class Form(NamedTuple):
    """The sizes and options of a sample."""

    width: int
    value_width: int
    queries: int
    keys: int
    key_heads: int = HEADS
    left: int | None = None
    right: int | None = None
    key_mask: bool = False
    segments: bool = False
    filter: bool = False
    mask: bool = False
    sinks: bool = False
    start_by_item: bool = False
    wide_out: bool = False
    lse: bool = False


class Sample(NamedTuple):
    problem: Problem
    cotangents: Cotangents  # which want nothing yet


def samples(
    backend: Backend, model: Problem, runs_alike: Callable[[Problem], bool]
) -> Iterator[tuple[Sample, Sample]]:
    """Each sample in float64 NumPy arrays, and beside `model`.

    The first has the model's options. The others take each further option that `runs_alike`
    allows, so that between them they reach every branch worth doubting.
    """

    def on_device(form: Form) -> Sample:
        with backend.scope(model.q):
            return _sample(backend, model, form, lambda x, t: backend.from_numpy(x, model.q, t))

    def changed(form: Form, changes: list[dict[str, Any]]) -> Form:
        for change in changes:
            if runs_alike(on_device(form._replace(**change)).problem):
                form = form._replace(**change)
        return form

    first = _form_of(model)
    if not runs_alike(on_device(first).problem):  # a band that hid nothing of the model's keys
        first = changed(first, [{"left": None}, {"left": None, "right": None}])
    first = changed(first, [{"width": x, "value_width": x} for x in _WIDTHS])
    narrower = {"width": max(first.width - 2, 2), "value_width": max(first.value_width - 2, 2)}
    busy: list[dict[str, Any]] = [narrower, {"key_heads": 1}, {"key_mask": True}]
    if isinstance(model, Factorised):
        other: list[dict[str, Any]] = [{"filter": not first.filter}]
        packed: list[dict[str, Any]] = [{"segments": not first.segments}]
        variations = [busy, other + busy, packed, other + packed]
    else:
        busy += [{"left": 90, "right": 40}, {"start_by_item": True}, {"wide_out": True}]
        busy += [{"segments": True}] + [{"lse": True}] * model.formula.softmax
        if model.far_field is None:
            busy += [{"mask": True}] + [{"sinks": True}] * model.formula.softmax
        variations = [busy, [{"queries": 2, "keys": _LONG, "left": None, "segments": False}]]
    for form in dict.fromkeys([first, *(changed(first, changes) for changes in variations)]):
        yield _sample(backend, model, form, _on_host), on_device(form)
    if isinstance(model, Pairwise) and (search := search_for(model)):
        keys = fewest_keys(search) + _LONG
        form = first._replace(queries=_LISTED, keys=keys, left=None, key_mask=False, segments=False)
        yield _with_far_keys(backend, _sample(backend, model, form, _on_host), on_device(form))


def _with_far_keys(backend: Backend, on_host: Sample, on_device: Sample) -> tuple[Sample, Sample]:
    key_mask, changed = far_keys(cast(Pairwise, on_host.problem))

    def given(sample: Sample, place: Place) -> Sample:
        problem = cast(Pairwise, sample.problem)
        old = enumerate(problem.operands)
        operands = tuple(place(changed[n], x.dtype) if n in changed else x for n, x in old)
        problem = problem._replace(key_mask=place(key_mask, None), operands=operands)
        return sample._replace(problem=problem)

    like = on_device.problem.q
    with backend.scope(like):
        return given(on_host, _on_host), given(
            on_device, lambda x, t: backend.from_numpy(x, like, t)
        )


def _on_host(x: Array, dtype: Any) -> Array:
    return x


def _form_of(model: Problem) -> Form:
    length = _LONG if isinstance(model, Factorised) else _LENGTH
    form = Form(model.q.shape[-1], model.v.shape[-1], length, length)
    form = form._replace(key_mask=model.key_mask is not None, segments=model.segments is not None)
    if isinstance(model, Factorised):
        return form._replace(filter=model.filter is not None)
    return form._replace(
        left=None if model.left is None else 90,
        right=model.right and 40,
        mask=model.mask is not None,
        sinks=model.sinks is not None,
        start_by_item=not isinstance(model.query_start, int),
        wide_out=model.wide_out,
        lse=model.needs_statistics and model.formula.softmax,
    )


def _sample(backend: Backend, model: Problem, form: Form, place: Place) -> Sample:
    rng, working = np.random.default_rng(0), working_dtype(backend.xp, model.q.dtype)

    def data(heads: int, length: int, width: int, size: float = 1.0) -> Array:
        # Every float type holds these exactly.
        x = np.round(16 * rng.standard_normal((1, heads, length, width))) / 16
        return place(size * x, model.q.dtype)

    size = 1.0 if isinstance(model, Factorised) else 0.5 if form.width < 32 else 0.25
    q = data(HEADS, form.queries, form.width, size)
    k = data(form.key_heads, form.keys, form.width, size)
    v = data(form.key_heads, form.keys, form.value_width)
    d_out = data(HEADS, form.queries, form.value_width)
    live = rng.random((1, form.keys)) < (0.8 if form.key_mask else 1)
    key_mask = place(live, None) if form.key_mask else None
    segments = None
    if form.segments:
        stops = np.cumsum(_DOCUMENTS, dtype=np.int32)
        ends = (np.repeat(x, _DOCUMENTS)[None, : form.keys] for x in (stops - _DOCUMENTS, stops))
        segments = Segments(*(place(np.minimum(x, form.keys).astype(np.int32), None) for x in ends))

    if isinstance(model, Factorised):
        s, theta = data(HEADS, form.queries, form.width), rng.uniform(0.2, 1, (HEADS, 3))
        recurrence = ((1.0, 0.0, 0.0), (1.5, 0.0, 0.5))
        graph_filter = GraphFilter(s, place(theta, working), recurrence) if form.filter else None
        whole = Factorised(q, k, v, graph_filter, key_mask, segments)
        return Sample(whole, Cotangents(d_out, None, frozenset()))

    start = form.keys - form.queries
    problem = model._replace(
        q=q,
        k=k,
        v=v,
        operands=tuple(_operands(model, form, rng, place)),
        scale=1.0 if model.scale == 1 else 0.75,
        query_start=place(np.array([start]), backend.index_dtype) if form.start_by_item else start,
        left=form.left,
        right=form.right,
        key_mask=key_mask,
        mask=place(rng.random((1, 1, form.queries, form.keys)) < 0.8, None) if form.mask else None,
        segments=segments,
        dropout=model.dropout and Dropout(0.25, place(np.array([7, -3], np.int32), None)),
        sinks=place(np.array([0.5, 2.0]), working) if form.sinks else None,
        wide_out=form.wide_out,
        needs_statistics=form.lse,
    )
    if model.omega is not None:
        omega = np.round(256 * rng.uniform(-1, 1, (HEADS, form.width // 2))) / 256
        problem = problem._replace(omega=place(omega, model.omega.dtype))
    if model.key_times is not None:
        parts = 1 if place is _on_host else model.key_times.shape[-1]
        times = np.zeros((1, form.keys, parts))
        times[..., 0] = live * rng.integers(0, 128, form.keys).cumsum() / 64
        problem = problem._replace(
            key_times=place(times, model.key_times.dtype),
            query_times=place(times[:, start:], model.key_times.dtype),
        )
    d_lse = place(rng.integers(-8, 8, (1, HEADS, form.queries)) / 8, working) if form.lse else None
    return Sample(problem, Cotangents(d_out, d_lse, frozenset()))


def _operands(
    model: Pairwise, form: Form, rng: np.random.Generator, place: Place
) -> Iterator[Array]:
    shapes = {
        "head": (HEADS,),
        "query": (1, HEADS, form.queries),
        "key": (1, HEADS, form.keys),
        "lag": (HEADS, 2 * _REACH + 1),
        "pair": (1, HEADS, form.queries, form.keys),
    }
    for operand, given in zip(model.formula.operands, model.operands, strict=True):
        shape = shapes[operand.kind]
        if operand.type == "float":
            # Between 0 and 1 most functions are defined, and RFA has a far field.
            x: Array = rng.integers(16, 60, shape) / 64
            if is_count(operand.name):  # wherever two differ, there is no number to compare
                x = np.zeros(shape)
        else:
            x = rng.integers(1, 5, shape) if operand.type == "int" else rng.random(shape) < 0.7
        yield place(x, given.dtype)
