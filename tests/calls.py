"""A public call written down in NumPy, to run on any backend or through its reference."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from tests import references
from tests.compare import RPC_FLOAT32_TOLERANCE, TOLERANCE, Reference
from tests.terms import term_sizes

MECHANISMS = ("softmax", "linear", "rpc", "scaled", "agf", "rfa")
DATA = ("q", "u", "k", "v", "x")
DYNAMICS = ("omega", "mu", "sigma2", "eta2", "gamma2", "nu", "tau")
DIFFERENTIABLE_OPTIONS = ("bias", "alibi")


@dataclass(frozen=True, eq=False)
class Call:
    """`args` are the positional arrays by name, in order, with RFA's `Dynamics` spread out."""

    function: str
    args: dict
    options: dict = field(default_factory=dict)
    cotangent: np.ndarray | None = None

    @property
    def mechanism(self):
        return self.function.removesuffix("_attention")

    @property
    def wrt(self):
        return tuple(name for name in DIFFERENTIABLE_OPTIONS if name in self.options)

    @property
    def inputs(self):
        """Every array that has a gradient."""
        return self.args | {name: self.options[name] for name in self.wrt}

    @property
    def data_names(self):
        """The arguments with a row for each token, as opposed to parameters."""
        return [n for n in self.args if n in DATA or (n == "s" and self.mechanism == "agf")]

    @property
    def query_names(self):
        return [name for name in self.data_names if name not in ("k", "v")]

    def but(self, **changes):
        """The same call with some arguments or options replaced, or options added."""
        args = {name: changes.pop(name, value) for name, value in self.args.items()}
        return replace(self, args=args, options=self.options | changes)

    def map_data(self, change):
        return self.but(**{name: change(self.args[name]) for name in self.data_names})

    def arrange(self, inputs, dynamics=lambda *fields: fields):
        """Positional arguments and differentiable options, from arrays named like `inputs`."""
        args = [inputs[name] for name in self.args]
        if self.mechanism == "rfa":
            args[3:] = [dynamics(*args[3:])]
        return args, {name: inputs[name] for name in self.wrt}

    def cotangent_for(self, shape):
        if self.cotangent is not None:
            return self.cotangent
        return rounded(np.random.default_rng(1).standard_normal(tuple(shape)), "bfloat16")

    def tolerance(self, dtype):
        repeated = self.mechanism == "rpc" and self.options.get("iterations", 4) > 1
        return RPC_FLOAT32_TOLERANCE if repeated and dtype == "float32" else TOLERANCE[dtype]

    def _literal(self, gradients):
        inputs = {
            n: as_tensor(x).double().requires_grad_(gradients) for n, x in self.inputs.items()
        }
        options = {name: as_tensor(value) for name, value in self.options.items()}
        args, differentiable = self.arrange(inputs)
        return getattr(references, self.function)(*args, **options | differentiable), inputs

    def term_sizes(self):
        out, inputs = self._literal(gradients=True)
        return term_sizes(out, inputs, as_tensor(self.cotangent_for(out.shape)))

    def reference(self, gradients=True):
        """The literal formula's result: "out", and "grad_<name>" for each of `inputs`."""
        out, inputs = self._literal(gradients)
        result = {"out": out.detach().numpy()}
        if gradients:
            cotangent = as_tensor(self.cotangent_for(out.shape))
            found = torch.autograd.grad(out, [*inputs.values()], cotangent, materialize_grads=True)
            result |= {f"grad_{n}": g.numpy() for n, g in zip(inputs, found, strict=True)}
        return Reference(result, self.term_sizes)


def as_tensor(value):
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value


def rounded(x, dtype):
    """Float64 numbers that `dtype` holds exactly."""
    return torch.from_numpy(np.array(x)).to(getattr(torch, dtype)).double().numpy()


def random_call(
    mechanism, *, batch=(2,), heads=2, kv_heads=None, length=7, queries=None, width=4,
    value_width=None, seed=0, **options,
):  # fmt: skip
    """A seeded call whose numbers float32 holds exactly, so one reference serves both dtypes."""
    rng = np.random.default_rng(seed)
    query_shape = (*batch, heads, length if queries is None else queries, width)
    key_shape = (*batch, kv_heads or heads, length)
    q, s = rng.standard_normal((2, *query_shape))
    k = rng.standard_normal((*key_shape, width))
    v = rng.standard_normal((*key_shape, value_width or width))
    args = {"q": q, "k": k, "v": v}
    if mechanism == "rpc":
        # A threshold near the keys' size, so that some entries shrink to zero and some do not.
        args, options = {"k": k, "v": v}, {"iterations": 2, "lam": 3 / heads} | options
    elif mechanism == "scaled":
        args["s"] = rng.uniform(-0.8, 0.8, heads)
    elif mechanism == "agf":
        args = {"u": q, "s": s, "k": k, "v": v, "theta": rng.uniform(-1, 1, (heads, 4))}
    elif mechanism == "rfa":
        args |= {
            "omega": rng.uniform(-1, 1, (heads, width // 2)),
            "mu": 10 ** rng.uniform(-2.5, -0.5, heads),
            "sigma2": rng.uniform(0.02, 0.3, heads),
            "eta2": rng.uniform(0.5, 1.5, heads),
            "gamma2": rng.uniform(0.5, 1.5, heads),
            "nu": rng.uniform(1, 2, heads) * width,
            "tau": rng.uniform(0.7, 1.5, heads),
        }
    args = {name: rounded(x, "float32") for name, x in args.items()}
    return Call(f"{mechanism}_attention", args, options)
