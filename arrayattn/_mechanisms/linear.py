"""Linear attention (Katharopoulos et al. 2020, arXiv 2006.16236), AGF's linear-time baseline."""

from dataclasses import dataclass

from arrayattn._arguments import Arguments
from arrayattn._cache import Cache
from arrayattn._call import Call, mechanism
from arrayattn._operation import Arrays, Operation
from arrayattn._options import flag
from arrayattn._routing import Engines
from arrayattn_backends.problems import Array, Factorised, FactorisedGradients, Summary


@mechanism
def linear_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    key_mask: Array | None = None,
    impl: str = "auto",
) -> Call:
    """out_i = Σ_j (φ(q_i)·φ(k_j))·v_j / Σ_j φ(q_i)·φ(k_j), with φ(x) = elu(x) + 1.

    It takes O(N·D²) time. Shapes and options are those of `softmax_attention`.
    """
    arguments = Arguments(q=q, k=k, v=v)
    arguments.require_keys_and_values()
    arguments.key_mask(key_mask)
    return Call(Linear(flag("causal", causal)), arguments, impl)


@dataclass(frozen=True)
class Linear(Operation):
    causal: bool

    differentiable = 3

    def problem(self, engines: Engines, arrays: Arrays) -> Factorised:
        q, k, v, key_mask = arrays
        return Factorised(q, k, v, None, self.causal, key_mask)

    def select(self, d: FactorisedGradients) -> Arrays:
        """The engine's gradients, in the order of the arrays."""
        return d.q, d.k, d.v

    def forward(self, engines: Engines, arrays: Arrays) -> Arrays:
        out, summary = engines.factorised(self.problem(engines, arrays))
        return out, *summary

    def backward(self, engines: Engines, arrays: Arrays, results: Arrays, d_out: Array) -> Arrays:
        problem, summary = self.problem(engines, arrays), Summary(*results[1:])
        return self.select(engines.factorised_backward(problem, summary, d_out))

    def decode(self, engines: Engines, arrays: Arrays, cache: Cache) -> Array:
        past = Summary(**cache.fixed) if cache.fixed else None
        out, summary = engines.factorised(self.problem(engines, arrays)._replace(past=past))
        cache.fixed = summary._asdict()
        return out
