"""A call of a score rule written down in NumPy, to run on any backend or as its dense formula."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch

import arrayattn as aa
from tests.calls import as_tensor, rounded
from tests.compare import TOLERANCE, Reference, assert_results_close
from tests.rules import dense
from tests.terms import term_sizes


@dataclass(frozen=True, eq=False)
class RuleCall:
    """`arguments` holds q, k, v, the operands and the options. Every float array has a gradient.

    `function(**arguments)` is the attention under test: by default, the formula as a rule.
    """

    formula: Callable
    kinds: dict
    arguments: dict = field(repr=False)
    softmax: bool = True
    function: Callable | None = None
    text: str = ""  # for a failure's report

    def __post_init__(self):
        if self.function is None:
            rule = aa.score_rule(softmax=self.softmax, **self.kinds)(self.formula)
            object.__setattr__(self, "function", rule)

    @property
    def inputs(self):
        arrays = {n: x for n, x in self.arguments.items() if isinstance(x, np.ndarray)}
        return {name: x for name, x in arrays.items() if x.dtype.kind == "f"}

    def but(self, **changes):
        return replace(self, arguments=self.arguments | changes)

    def cotangents(self):
        """Of the output, and of the log-sum-exp."""
        rng, q, v = np.random.default_rng(1), self.arguments["q"], self.arguments["v"]
        shapes = (*q.shape[:3], v.shape[3]), q.shape[:3]
        return [rounded(rng.standard_normal(shape), "bfloat16") for shape in shapes]

    def _dense(self):
        """The outputs, the loss that the cotangents make of them, and its inputs."""
        given = {name: as_tensor(x) for name, x in self.arguments.items()}
        inputs = {name: given[name].double().requires_grad_() for name in self.inputs}
        given |= inputs
        data, operands = [given.pop(x) for x in "qkv"], {x: given.pop(x) for x in self.kinds}
        found = dense.attention(
            self.formula, self.kinds, *data, operands, softmax=self.softmax, **given
        )
        outputs = [x.nan_to_num(neginf=0.0) for x in _tuple(found)]
        loss = sum(
            (x * as_tensor(d)).sum() for x, d in zip(outputs, self.cotangents(), strict=False)
        )
        return outputs, loss, inputs

    def reference(self, wanted=None):
        """ "out", perhaps "lse" with zero for −inf, and "grad_<name>" for each of `inputs`."""
        (outputs, loss, inputs), names = self._dense(), wanted or self.inputs
        gradients = torch.autograd.grad(loss, [inputs[x] for x in names], materialize_grads=True)
        result = _named(
            [x.detach().numpy() for x in outputs], names, [x.numpy() for x in gradients]
        )
        return Reference(result, lambda: term_sizes(*self._dense()[1:], None))

    def on(self, library, dtype="float32"):
        """The arguments as the library's arrays. Only data is 16-bit."""
        working = "float64" if dtype == "float64" else "float32"

        def placed(name, x):
            if name in self.inputs:
                return library.array(x, dtype if name in ("q", "k", "v") else working)
            return library.array(x) if isinstance(x, np.ndarray) else x

        return {name: placed(name, x) for name, x in self.arguments.items()}

    def run(self, backend, dtype="float32", via="vjp", wanted=None):
        """A result like `reference()`, with gradients via "vjp" or "autodiff"."""
        library, names = backend.library, [*(wanted or self.inputs)]
        with library.using(dtype):
            given = self.on(library, dtype) | {"impl": backend.impl}
            count = 1 + bool(given.get("return_lse"))
            dtypes = dtype, "float64" if dtype == "float64" else "float32"
            cotangents = [library.array(*x) for x in zip(self.cotangents(), dtypes, strict=True)]
            if via == "vjp":
                found, pullback = aa.vjp(self.function, **given, wrt=names)
                gradients = pullback(tuple(cotangents) if count == 2 else cotangents[0])
            else:
                found = self.function(**given)
                gradients = self._autodiff(library, given, names, cotangents)
            outputs = [library.numpy(x) for x in _tuple(found)]
            outputs[1:] = [np.where(x == -np.inf, 0, x) for x in outputs[1:]]
            return _named(outputs, names, [library.numpy(x) for x in gradients])

    def _autodiff(self, library, given, names, cotangents):
        xp = library.xp

        def loss(inputs):
            out, *lse = _tuple(self.function(**given | inputs))
            terms = [(xp.where(x == -np.inf, 0.0, x) * cotangents[1]).sum() for x in lse]
            return sum(terms, (out * cotangents[0]).sum())

        found = library.autodiff(loss, {name: given[name] for name in names}, xp.ones_like)[1]
        return [found[name] for name in names]

    def check(self, backend, dtype="float32", via="vjp", wanted=None):
        """Assert that the outputs and gradients match the dense formula's, and return them."""
        result, expected = self.run(backend, dtype, via, wanted), self.reference(wanted)
        try:
            assert_results_close(result, expected, TOLERANCE[dtype])
        except AssertionError as error:
            error.add_note(f"{self.text}\n{self.kinds}\n{[*self.arguments]}")
            raise
        return result


def _tuple(found):
    return found if isinstance(found, tuple) else (found,)


def _named(outputs, names, gradients):
    named = {f"grad_{name}": x for name, x in zip(names, gradients, strict=True)}
    return dict(zip(("out", "lse"), outputs, strict=False)) | named
