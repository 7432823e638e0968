"""A rule's body run as it stands by NumPy in float64, and our results judged against that.

Gradients are judged by finite differences, since torch mixes types in other ways than NumPy does.
"""

import re
from types import SimpleNamespace

import numpy as np
import torch

from tests.calls import as_tensor
from tests.rules import dense

TOLERANCE = {"float64": 1e-9, "float32": 1e-4}
GRADIENT_TOLERANCE, STEP = 1e-6, 2.0**-22


def _in_float64(function):
    return lambda *args: function(*(x * np.float64(1) for x in args))


# NumPy would take these of a condition in float16.
_ON_FLOATS = ("cos", "exp", "expm1", "log", "log1p", "logaddexp", "sin", "sqrt", "tanh")
XP = SimpleNamespace(**vars(np) | {x: _in_float64(getattr(np, x)) for x in _ON_FLOATS})


def on_numbers(source):
    """A score rule's values are numbers, which `+=` does not change. Here arrays stand for them."""
    return re.sub(r"(\w+) ([-+*/%&|^]+)= (.*)", r"\1 = \1 \2 (\3)", source)


def over_pairs(body, call, inputs):
    """The results of a `RuleCall`, with other float `inputs`."""

    def formula(_, pair, **operands):
        pair = SimpleNamespace(**{name: x.numpy() for name, x in vars(pair).items()})
        found = body(XP, pair, **{name: x.numpy() for name, x in operands.items()})
        parts = found if isinstance(found, tuple) else (found,)
        parts = tuple(torch.from_numpy(np.array(x, np.float64)) for x in parts)
        return parts if len(parts) == 2 else parts[0]

    given = {name: as_tensor(x) for name, x in (call.arguments | inputs).items()}
    data, operands = [given.pop(x) for x in "qkv"], {x: given.pop(x) for x in call.kinds}
    found = dense.attention(formula, call.kinds, *data, operands, softmax=call.softmax, **given)
    if isinstance(found, tuple):
        return {"out": found[0].numpy(), "lse": np.where(found[1] == -np.inf, 0, found[1])}
    return {"out": found.numpy()}


def over_tokens(body, call, inputs):
    """The results of a `StateCall` whose q, k and v have all the heads, with other `inputs`."""
    given = call.args | call.options | inputs
    (*lanes, length, width), value_width = given["k"].shape, given["v"].shape[-1]
    tails = {"like_k": (width,), "like_v": (value_width,)}
    arrays = [  # copies, since the body may write to them
        np.broadcast_to(
            np.asarray(given[name])[..., None] if kind == "head" else given[name],
            (*lanes, length, *tails.get(kind, ())),
        ).copy()
        for name, kind in call.kinds.items()
    ]
    states = np.broadcast_to(given.get("initial_state", 0.0), (*lanes, width, value_width)).copy()
    live = np.broadcast_to(given.get("key_mask", True), (lanes[0], length))
    labels = np.broadcast_to(given.get("segments", 0), (lanes[0], length))
    out = np.zeros((*lanes, length, value_width))
    for item, head, t in np.ndindex(*lanes, length):
        if t and labels[item, t] != labels[item, t - 1]:
            states[item, head] = 0
        if live[item, t]:
            found = body(XP, states[item, head].copy(), *(x[item, head, t] for x in arrays))
            shapes = [np.shape(x) for x in found]
            assert shapes == [(width, value_width), (value_width,)], f"NumPy returns {shapes}"
            states[item, head], out[item, head, t] = found
    return {"out": out, "state": states}


class Judge:
    """`literal(inputs)` gives the results by name. Every array is judged on its own scale.

    A body that `may_be_singular` can have finite results and no gradient, as tanh(1 / 0) has.
    """

    def __init__(self, literal, inputs, may_be_singular=False):
        self.may_be_singular = may_be_singular
        self.literal, self.inputs, self.expected = literal, inputs, literal(inputs)
        self.is_finite = all(np.isfinite(x).all() for x in self.expected.values())
        self.rng, self.directions, self.slopes = np.random.default_rng(0), {}, {}
        self.doubts = []  # why some comparison decided nothing

    def results(self, label, found, dtype="float64"):
        for name in self.expected.keys() & found.keys():
            ours, right = found[name], self.expected[name]
            assert ours.shape == right.shape, f"{label}: {name} has shape {ours.shape}"
            counts = np.isfinite(right)
            if not self.is_finite:  # the order of a sum decides how far NaN spreads
                self.doubts.append("not finite")
                assert counts.all() or not np.isfinite(ours).all(), f"{label}: {name} lost a NaN"
                counts &= np.isfinite(ours)
            error, size = (np.linalg.norm(x[counts]) for x in (ours - right, right))
            if not error <= TOLERANCE[dtype] * size + 64 * np.finfo(dtype).eps:
                moved = max(np.linalg.norm(x[counts]) for x in self._rounding(name, dtype))
                assert error <= 8 * moved, f"{label}: {name} is off by {error:.3g} in {size:.3g}"
                self.doubts.append("ill-conditioned")

    def _rounding(self, name, dtype):
        """How far a result moves when the inputs do so by a few roundings."""
        share = 16 * float(np.finfo(dtype).eps)
        for _ in range(4):
            noise = {n: share * self.rng.standard_normal(x.shape) for n, x in self.inputs.items()}
            moved = {n: np.asarray(x * (1 + noise[n])) for n, x in self.inputs.items()}
            yield np.nan_to_num(self.literal(moved)[name] - self.expected[name], nan=np.inf)

    def gradients(self, label, found, cotangents):
        """Each along one random direction, against the slopes on either side."""
        noise = 2.0**-46 / STEP * (1 + sum(map(np.linalg.norm, self.expected.values())))
        for name, x in self.inputs.items() if self.is_finite else ():
            gradient = found[f"grad_{name}"]
            assert gradient.shape == x.shape, f"{label}: grad_{name} has shape {gradient.shape}"
            if self.may_be_singular and not np.isfinite(gradient).all():
                self.doubts.append("not finite")
                continue
            direction = self.directions.setdefault(name, self.rng.standard_normal(x.shape))
            ours, size = np.sum(gradient * direction), np.linalg.norm(gradient)
            slopes = [self._slope(name, step, cotangents) for step in (STEP, -STEP)]
            if abs(ours - np.mean(slopes)) <= GRADIENT_TOLERANCE * size + noise:
                continue
            slopes += [self._slope(name, step / 8, cotangents) for step in (STEP, -STEP)]
            spread, right = np.ptp(slopes), np.median(slopes)
            is_smooth = spread <= 1e-3 * abs(right) + 8 * noise
            is_near = abs(ours - right) <= 4 * spread + 8 * noise
            assert is_near or not is_smooth, f"{label}: grad_{name} gives {ours}, not {right}"
            self.doubts += [] if is_smooth else ["at a jump or a kink"]

    def _slope(self, name, step, cotangents):
        if (name, step) not in self.slopes:
            x = np.asarray(self.inputs[name] + step * self.directions[name])
            moved = self.literal(self.inputs | {name: x})
            rises = (np.sum((moved[n] - y) * cotangents[n]) for n, y in self.expected.items())
            self.slopes[name, step] = sum(rises) / step
        return self.slopes[name, step]
