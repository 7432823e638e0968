"""A state rule's call written down in NumPy, to run on any backend or as a float64 token loop."""

import inspect
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import SimpleNamespace

import numpy as np
import torch

import arrayattn as aa
from tests.calls import rounded
from tests.compare import TOLERANCE, assert_close

TAILS = {"head": 0, "token": 1, "like_k": 2, "like_v": 2}  # the axes after the heads


def _on_tensors(function):
    def call(*args):
        return function(
            *(x if torch.is_tensor(x) else torch.tensor(x, dtype=_dtype(x)) for x in args)
        )

    return call


def _dtype(x):
    return torch.bool if isinstance(x, bool) else torch.float64


_NAMES = "abs cos exp expm1 floor log log1p logaddexp maximum minimum sin sqrt square tanh where"
XP = SimpleNamespace(
    **{name: _on_tensors(getattr(torch, name)) for name in [*_NAMES.split(), "outer", "diag"]},
    **{"inf": math.inf, "pi": math.pi, "clip": torch.clip},
    sum=lambda x, axis=None: x.sum() if axis is None else x.sum(axis),
    eye=lambda size: torch.eye(size, dtype=torch.float64),
)


@dataclass(frozen=True, eq=False)
class StateCall:
    """`args` are q, k, v and the operands, by name. `loss` names the results with a cotangent."""

    rule: object
    args: dict
    options: dict = field(default_factory=dict)
    loss: tuple = ("out", "state")

    @classmethod
    def of(cls, rule, arguments, **options):
        names = ["q", "k", "v", *rule.operands]
        return cls(rule, dict(zip(names, arguments, strict=True)), options).rounded("float32")

    @property
    def kinds(self):
        return {"q": "like_k", "k": "like_k", "v": "like_v", **self.rule.operands}

    @property
    def variables(self):
        arrays = self.args | {x: self.options[x] for x in ["initial_state"] if x in self.options}
        return {n: x for n, x in arrays.items() if isinstance(x, np.ndarray) and x.dtype != bool}

    def but(self, **changes):
        args = {name: changes.pop(name, x) for name, x in self.args.items()}
        return replace(self, args=args, options=self.options | changes)

    def rounded(self, dtype):
        return self.but(**{name: rounded(x, dtype) for name, x in self.variables.items()})

    def with_initial_state(self):
        (batch, heads, _, width), value_width = self.args["k"].shape, self.args["v"].shape[-1]
        state = np.random.default_rng(2).standard_normal((batch, heads, width, value_width))
        return self.but(initial_state=rounded(state, "bfloat16"))

    def tokens(self, part):
        """The same call on a slice of its tokens."""
        by_token = {n: x for n, x in self.args.items() if self.kinds[n] != "head" and np.ndim(x)}
        return self.but(**{name: x[:, :, part] for name, x in by_token.items()})

    def cotangent(self, name, shape):
        x = np.random.default_rng(len(name)).standard_normal(tuple(shape))
        return rounded(x, "bfloat16") * (name in self.loss)

    @cached_property
    def expected(self):
        """The body, run a token at a time. The state has a head for each of the output's."""
        leaves = {n: torch.tensor(x, requires_grad=True) for n, x in self.variables.items()}
        arrays = {n: leaves.get(n, torch.as_tensor(np.array(x))) for n, x in self.args.items()}
        (batch, _, length, width), value_width = arrays["k"].shape, arrays["v"].shape[-1]
        heads = max(arrays[name].shape[1] for name in "qkv")
        sizes = {"like_k": (length, width), "like_v": (length, value_width)}

        def spread(x, tail):
            x = x.reshape((1,) * (2 + len(tail) - x.ndim) + x.shape)
            x = x.repeat_interleave(heads // x.shape[1], 1)
            return x.expand(batch, heads, *tail).flatten(0, 1)

        for name, kind in self.kinds.items():
            x = arrays[name][..., None] if kind == "head" else arrays[name]
            arrays[name] = spread(x, sizes.get(kind, (length,)))
        state = torch.zeros(batch * heads, width, value_width, dtype=torch.float64)
        if "initial_state" in leaves:
            state = spread(leaves["initial_state"], (width, value_width))

        def by_lane(name, default):
            x = torch.as_tensor(np.array(self.options.get(name, default)))
            return x.expand(batch, length).repeat_interleave(heads, 0)

        live, labels = by_lane("key_mask", True), by_lane("segments", 0)
        body, outs = inspect.unwrap(self.rule), []
        names = list(self.rule.operands)
        step = torch.vmap(lambda *x: body(XP, *x[:4], **dict(zip(names, x[4:], strict=True))))
        for t, token in enumerate(zip(*(x.unbind(1) for x in arrays.values()), strict=True)):
            if t:
                state = torch.where((labels[:, t] != labels[:, t - 1])[:, None, None], 0.0, state)
            new, out = step(state, *token)
            state = torch.where(live[:, t, None, None], new, state)
            outs.append(torch.where(live[:, t, None], out, 0.0))
        out = torch.stack(outs, 1) if outs else state.new_zeros(batch * heads, 0, value_width)
        results = {"out": out.unflatten(0, (batch, heads))}
        shaping = [self.args["k"], self.args["v"], self.options.get("initial_state", 0)]
        state_heads = max(x.shape[1] for x in shaping if np.ndim(x) == 4)
        results["state"] = state.unflatten(0, (batch, heads))[:, :: heads // state_heads]
        loss = sum((x * torch.tensor(self.cotangent(n, x.shape))).sum() for n, x in results.items())
        loss = loss + 0 * sum(x.flatten()[:0].sum() for x in leaves.values())
        gradients = torch.autograd.grad(loss, [*leaves.values()])
        results |= {f"grad_{name}": x for name, x in zip(leaves, gradients, strict=True)}
        return {name: x.detach().numpy() for name, x in results.items()}

    def arrays(self, library, dtype):
        """The arguments and the options. Only vectors have 16 bits."""
        wide = "float64" if dtype == "float64" else "float32"

        def placed(name, x):
            if not isinstance(x, np.ndarray):
                return x
            is_vector = TAILS.get(self.kinds.get(name)) == 2
            return library.array(x, (dtype if is_vector else wide) if x.dtype.kind == "f" else None)

        return [{n: placed(n, x) for n, x in own.items()} for own in (self.args, self.options)]

    def run(self, backend, dtype="float32", via="vjp"):
        """Results like `expected`, with gradients via "vjp", "autodiff" or None."""
        library, impl = backend.library, backend.impl
        with library.using(dtype):
            args, options = self.arrays(library, dtype)
            options |= {"impl": impl, "return_state": True}

            def apply(changed):
                given = {n: changed.get(n, x) for n, x in options.items()}
                return self.rule(*(changed.get(n, x) for n, x in args.items()), **given)

            def cotangent(name, like):
                kind = dtype if name == "out" or dtype == "float64" else "float32"
                return library.array(self.cotangent(name, like.shape), kind)

            gradients = {}
            if via == "vjp":
                wrt = [name for name in self.variables if name not in args]
                results, pullback = aa.vjp(self.rule, *args.values(), wrt=wrt, **options)
                pair = zip(["out", "state"], results, strict=True)
                found = pullback([cotangent(n, x) if n in self.loss else None for n, x in pair])
                gradients = dict(zip([*args, *wrt], found, strict=True))
            else:
                results = apply({})
            if via == "autodiff":

                def loss(changed):
                    pair = zip(["out", "state"], apply(changed), strict=True)
                    return sum((x * cotangent(n, x)).sum() for n, x in pair if n in self.loss)

                variables = {name: (args | options)[name] for name in self.variables}
                _, gradients = library.autodiff(loss, variables, library.xp.ones_like)

            assert results[0].dtype == args["q"].dtype
            found = dict(zip(["out", "state"], results, strict=True))
            for name in self.variables if via else ():
                assert gradients[name].dtype == (args | options)[name].dtype, name
                found[f"grad_{name}"] = gradients[name]
            return {name: library.numpy(x) for name, x in found.items()}

    def check(self, backend, dtype="float32", via="vjp", expected=None):
        """Each result and gradient, on its own scale."""
        found, expected = self.run(backend, dtype, via), expected or self.expected
        for name, x in found.items():
            assert_close(x, expected[name], TOLERANCE[dtype], name=name)
        return found
