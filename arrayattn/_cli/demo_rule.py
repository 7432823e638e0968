"""The demo's second part: rules as a user writes them, checked and timed with their gradients."""

import inspect
import textwrap
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import arrayattn as aa
from arrayattn.training._data import Array

SHAPE = (1, 4, 512, 32)
_TOLERANCE = 1e-4


def capped(xp, pair, cap):  # type: ignore[no-untyped-def]
    return cap * xp.tanh(pair.score / cap)


def gated_delta(xp, state, q, k, v, g, beta):  # type: ignore[no-untyped-def]
    state = xp.exp(g) * state
    state = state + xp.outer(k, beta * (v - k @ state))
    return state, q @ state


def show() -> bool:
    """Whether the path that each takes agrees with the portable one in float64."""
    print("2. A formula of your own becomes an attention, gradients included, with no compiler.")
    print(f"   These run on NumPy: causal, float32, shape {SHAPE}.\n")
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, *SHAPE), np.float32)
    caps, (g, beta) = np.full(SHAPE[1], 2, np.float32), rng.random((2, *SHAPE[:3]), np.float32)
    unit_keys = k / np.linalg.norm(k, axis=-1, keepdims=True)
    agreed = _show(aa.score_rule, {"cap": "head"}, capped, [q, k, v, caps], causal=True)
    kinds = {"g": "token", "beta": "token"}
    return _show(aa.state_rule, kinds, gated_delta, [q, unit_keys, v, -g, beta]) and agreed


def _show(
    decorator: Callable[..., Any],
    kinds: dict[str, str],
    body: Callable[..., Any],
    arrays: list[Array],
    **options: Any,
) -> bool:
    source = inspect.getsource(body).replace("  # type: ignore[no-untyped-def]", "")
    named = ", ".join(f'{name}="{kind}"' for name, kind in kinds.items())
    print(textwrap.indent(f"@aa.{decorator.__name__}({named})\n{source}", "   "))
    attention, wide = decorator(**kinds)(body), [x.astype(np.float64) for x in arrays]
    exact = _with_gradients(attention, wide, **options, impl="portable")
    pairs = zip(_with_gradients(attention, arrays, **options), exact, strict=True)
    error = np.max([np.linalg.norm(found - x) / np.linalg.norm(x) for found, x in pairs])
    path = aa.explain(attention, *arrays, **options).path
    kind = "no kernel applies; see `arrayattn info`" if path == "portable" else "fused"
    print(f"   It runs on the {path} path ({kind}).")
    if not error <= _TOLERANCE:
        print(f"   It DISAGREES with float64, by {error:.0e}.\n")
        return False
    own = _milliseconds(attention, arrays, **options)
    plain = _milliseconds(aa.softmax_attention, arrays[:3], causal=True)
    print(f"   Forward and backward take {own:.1f} ms, and plain softmax's take {plain:.1f} ms.")
    print(f"   The worst error against float64, of the output and each gradient, is {error:.0e}.\n")
    return True


def _with_gradients(
    attention: Callable[..., Any], arrays: list[Array], **options: Any
) -> list[Array]:
    out, pullback = aa.vjp(attention, *arrays, **options)
    return [out, *pullback(arrays[0])]


def _milliseconds(attention: Callable[..., Any], arrays: list[Array], **options: Any) -> float:
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        _with_gradients(attention, arrays, **options)
        seconds.append(time.perf_counter() - started)
    return 1000 * min(seconds)
