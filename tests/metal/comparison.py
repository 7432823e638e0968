"""Any public call on the Metal kernels, against the portable path in NumPy's float64."""

import numpy as np
import torch

import arrayattn as aa
from tests.backends import TIMES
from tests.calls import rounded
from tests.compare import TOLERANCE, Reference, assert_close, assert_results_close
from tests.terms import followed_by_autograd, term_sizes


def normal(seed, *shape):
    """Numbers that every float type holds exactly."""
    return np.round(16 * np.random.default_rng(seed).standard_normal(shape)) / 16


def _results(function, args, options, wrt, convert, to_numpy):
    def place(x, name=""):
        if isinstance(x, aa.Dynamics):
            return aa.Dynamics(*map(place, x))
        keep = not isinstance(x, np.ndarray) or (name in TIMES and name not in wrt)
        return x if keep else convert(x, name)

    data = [place(x, "data" if n < 3 else "") for n, x in enumerate(args)]
    given = {name: place(x, name) for name, x in options.items()}
    result, pullback = aa.vjp(function, *data, wrt=wrt, **given)
    if options.get("return_lse"):
        out, lse = result
        gradients = pullback((convert(normal(1, *out.shape), "data"), place(normal(2, *lse.shape))))
    else:
        out, lse = result, None
        gradients = pullback(convert(normal(1, *out.shape), "data"))
    flat = [x for found in gradients for x in (found if isinstance(found, tuple) else [found])]
    named = {f"grad_{n}": to_numpy(x) for n, x in enumerate(flat) if x is not None}
    return {"out": to_numpy(out), **named}, None if lse is None else to_numpy(lse)


def _term_sizes(function, args, options, wrt):
    """By the names that `_results` gives the gradients."""
    leaves = []

    def leaf(x):
        if isinstance(x, aa.Dynamics):
            return aa.Dynamics(*map(leaf, x))
        leaves.append(torch.tensor(np.asarray(x)))
        return leaves[-1].requires_grad_(leaves[-1].is_floating_point())

    given = {n: torch.tensor(x) if isinstance(x, np.ndarray) else x for n, x in options.items()}
    with followed_by_autograd():
        found = function(*map(leaf, args), **given | {name: leaf(options[name]) for name in wrt})
    outputs = found if options.get("return_lse") else [found]
    cotangents = [torch.tensor(normal(1 + n, *x.shape)) for n, x in enumerate(outputs)]
    return term_sizes(outputs, {n: x for n, x in enumerate(leaves) if x.requires_grad}, cotangents)


def check(metal, function, *args, dtype="float32", wrt=(), **options):
    """The output, any log-sum-exp and all gradients. The first three arguments have `dtype`."""

    def on_metal(x, name):
        is_float = x.dtype.kind == "f"
        return metal.library.array(
            x, (dtype if name == "data" else "float32") if is_float else None
        )

    def on_host(x, name):
        return rounded(x, "float32") if x.dtype.kind == "f" else x

    fused, portable = options | {"impl": "fused"}, options | {"impl": "portable"}
    found, lse = _results(function, args, fused, wrt, on_metal, metal.library.numpy)
    expected, right = _results(function, args, portable, wrt, on_host, np.asarray)
    expected = Reference(expected, lambda: _term_sizes(function, args, portable, wrt))
    assert_results_close(found, expected, TOLERANCE[dtype])
    if lse is not None:
        empty = right == -np.inf
        assert ((lse == -np.inf) == empty).all()
        assert_close(lse[~empty], right[~empty], TOLERANCE["float32"], name="lse")
