"""What an engine is asked to compute. A kernel and its portable twin take the same records.

Shape letters: B batch items, H query heads, Hk and Hv key and value heads (each divides H;
consecutive query heads share one), Nq queries, Nk keys, D key width, Dv value width.

Arrays are checked before they get here. They belong to one library and device, have no empty
axis, and may have any strides, zero and negative ones included. They are never written to.
Data arrays share one float dtype, which results and data gradients have too. The *working* dtype
is that dtype, or float32 for 16-bit data.
"""

from typing import Any, NamedTuple

from arrayattn_backends.formulas.graph import Formula
from arrayattn_backends.formulas.recurrence import Recurrence

Array = Any


class Segments(NamedTuple):
    """Documents packed into a row: for each key, the positions that its document covers."""

    first: Array  # (B, Nk), int32, contiguous
    stop: Array  # likewise; one past the last


class Dropout(NamedTuple):
    """A weight is kept, and divided by 1 − rate, if its hash passes: see `hashing`."""

    rate: float  # above 0 and below 1
    seed: Array  # (2,), int32


class FarField(NamedTuple):
    """RFA's distant keys add no value and share one logit, so a kernel may count them instead.

    The operands are mu, sigma2, eta2, gamma2, nu and tau, one value a head, in that order.
    """

    formula: Formula  # of that logit, with the same operands; it depends on no key
    student: bool  # otherwise the Gaussian weight; the cut-off differs


class Pairwise(NamedTuple):
    """Attention under a formula.

    Key j stands at position j. Query i stands at p = query_start + i, and sees the keys from
    p − left to p + right that the masks allow and that are in the document of key p. `key_mask`
    hides keys and values whatever they hold, NaN included.

    The formula's operands come in its order. Integers are int64, or int32 where the library has
    nothing wider. Floats have the working dtype, except that a "pair" operand may have any.

        "head"   (H,)
        "query"  (B or 1, H or 1, Nq)
        "key"    (B or 1, H or 1, Nk)
        "lag"    (H or 1, 2R + 1), read at R + clip(p − j, −R, R)
        "pair"   (B or 1, H or 1, Nq, Nk)

    Times are `(B or 1, N, parts)` and stand for the sum over their last axis: one float64 part
    where the device has float64, and otherwise two float32 parts. Masked keys have time zero.
    Without times, a token's time is its position.
    """

    q: Array  # (B, H, Nq, D)
    k: Array  # (B, Hk, Nk, D)
    v: Array  # (B, Hv, Nk, Dv)
    formula: Formula
    operands: tuple[Array, ...]
    scale: float  # multiplies q before the formula sees it
    query_start: int | Array  # any integer up to 2⁴⁰ in size, or a (B,) integer array
    left: int | None = None  # not negative, and at most 2⁴⁰; None is unbounded
    right: int | None = None  # likewise; zero when causal
    key_mask: Array | None = None  # (B, Nk), boolean
    mask: Array | None = None  # (B or 1, H or 1, Nq or 1, Nk or 1), boolean
    segments: Segments | None = None  # a query that stands outside the keys then sees none
    dropout: Dropout | None = None
    sinks: Array | None = None  # (H,), working dtype: one more logit in each row, with no value
    omega: Array | None = None  # (H, D/2), float32 or float64: q and k turn by −omega·time
    rotate_values: bool = False  # so do the values, and the output turns back; needs omega
    key_times: Array | None = None
    query_times: Array | None = None  # given exactly when key_times is
    far_field: FarField | None = None  # never beside a dense mask or sinks
    wide_out: bool = False  # a backward will follow, so give the output in the working dtype
    needs_statistics: bool = False  # the caller reads `peak` and `total`


class Attended(NamedTuple):
    """A pairwise result, with the softmax's statistics: weight = exp(logit − peak) / total.

    The two stay apart because their log-sum-exp loses the weights when logits are large. Only
    peak + log(total) is defined; a query with no allowed key and no sink has total zero and a
    finite peak. They ignore dropout, and mean nothing for a formula without a softmax.
    """

    out: Array  # (B, H, Nq, Dv), in the data's dtype or the working one
    peak: Array  # (B, H, Nq), working dtype
    total: Array  # (B, H, Nq), working dtype


class Cotangents(NamedTuple):
    """What a pairwise backward starts from, and what it is to find.

    `wanted` holds some of "q", "k", "v", "omega", "times" and the names of float operands.
    """

    out: Array  # like the output, in the data's dtype
    lse: Array | None  # (B, H, Nq), working dtype: of peak + log(total)
    wanted: frozenset[str]


# A pairwise backward's results, by name. Whoever asked does any sums that are left.
#   "q", "k", "v"    like the data, and k and v may have H heads. With omega, whatever turned has.
#   "omega"          (..., H, D/2)
#   an operand's     its shape, with any more axes in front, and B and H in place of 1
#   "query_times", "key_times"   (B, H or 1, N), for "times": what came through TIME_LAG alone
# What is wanted and missing is zero. What is not wanted is ignored.
Gradients = dict[str, Array]


def gradient_shapes(problem: Pairwise, wanted: frozenset[str]) -> dict[str, tuple[int, ...]]:
    """The least that each may have, for a compiler that must know them beforehand."""
    (batch, heads, queries, _), keys = problem.q.shape, problem.k.shape[2]
    named = zip(problem.formula.operands, problem.operands, strict=True)
    shapes = {operand.name: x.shape for operand, x in named}
    shapes |= {"q": problem.q.shape, "k": problem.k.shape, "v": problem.v.shape}
    if problem.omega is not None:
        shapes["omega"] = problem.omega.shape
        for name in "kv" if problem.rotate_values else "k":
            shapes[name] = (batch, heads, *shapes[name][2:])
    shapes = {name: shape for name, shape in shapes.items() if name in wanted}
    if "times" in wanted:
        shapes |= {"query_times": (batch, 1, queries), "key_times": (batch, 1, keys)}
    return shapes


class Recurrent(NamedTuple):
    """A state rule on N tokens. Here H is the most heads of any array, and each one's divides it.

    The formula's operands after q, k and v come in its order. Each is boolean or has the working
    dtype, except that a vector may have the data's.

        "head"                (heads, entries)
        "token"               (B or 1, heads, N)
        "like_k", "like_v"    (B or 1, heads, N, D or Dv)

    A state is a (B, heads, D, Dv) array in the working dtype, followed by a peak and a total of
    shape (B, heads, D) if the formula `carries` them. The forward gives the (B, H, N, Dv) output in
    the data's dtype or the working one, and the last state with `state_heads`.
    """

    q: Array  # (B, heads, N, D)
    k: Array
    v: Array  # (B, heads, N, Dv)
    formula: Recurrence
    operands: tuple[Array, ...]
    heads: int  # H
    state_heads: int  # consecutive heads that share one have the same state
    initial: tuple[Array, ...] | None = None  # of the first document
    wants_last: bool = False  # otherwise the last state may be left out
    key_mask: Array | None = None  # (B, N): a masked token is passed over, and gives zeros
    segments: Segments | None = None


class StateCotangents(NamedTuple):
    """What a recurrent backward starts from. `wanted` holds operands' names and "initial_state".

    Its results go by those names, each with B and H as its first axes. A missing one is zero.
    """

    out: Array
    state: Array | None  # of the last state's matrix
    wanted: frozenset[str]


class GraphFilter(NamedTuple):
    """AGF's left factor, softmax(q)·Σ_n theta_n·T_n(sigmoid(s)).

    T_0 = 1, T_(−1) = 0 and T_n(x) = (a·x + b)·T_(n−1) − c·T_(n−2), with (a, b, c) from
    `recurrence[n − 1]`.
    """

    s: Array  # (B, H, Nq, D)
    theta: Array  # (H, order + 1), working dtype
    recurrence: tuple[tuple[float, float, float], ...]


class Summary(NamedTuple):
    """All that the factorised engine keeps of the unmasked keys, in the working dtype.

    A key's logits are k for AGF and log(elu(k) + 1) for linear attention. `peak` is their maximum
    per feature, or any finite number near enough that no sum below overflows or underflows. With no
    keys it is the dtype's lowest finite number, and the sums are zero.
    """

    peak: Array  # (B, Hk, D)
    total: Array  # (B, Hk, D): Σ_j exp(logit_j − peak)
    values: Array  # (B, Hk, D, Dv): Σ_j exp(logit_j − peak)·v_j


class Factorised(NamedTuple):
    """left·(rightᵀ·v): AGF when there is a `filter`, and otherwise linear attention.

    Here Hk = Hv, and every query sees all the unmasked keys. One that has none gives zeros.
    """

    q: Array  # (B, H, Nq, D); AGF's u
    k: Array  # (B, Hk, Nk, D)
    v: Array  # (B, Hk, Nk, Dv)
    filter: GraphFilter | None
    key_mask: Array | None = None  # (B, Nk), boolean
    # Each document attends within itself. Then Nq = Nk, and the summary that the forward returns
    # has the usual shape but no meaning.
    segments: Segments | None = None


class FactorisedGradients(NamedTuple):
    """Gradients, None for what the problem lacks. Whoever asked does any sums that are left."""

    q: Array
    k: Array  # with Hk heads, or with H
    v: Array  # likewise
    s: Array | None = None
    theta: Array | None = None  # (..., H, order + 1)


class Rotation(NamedTuple):
    """RoPE: pair c of each token turns by position·omega_c.

    omega/2π is rounded once. Its products with the positions lose nothing but whole turns.
    """

    x: Array  # (B, H, N, D)
    positions: Array | None  # (B or 1, N, parts), an exact sum; None counts each document's tokens
    segments: Segments | None
    omega: Array  # (D/2,), float64: a NumPy array, unless an accelerator has that dtype
    adjacent: bool  # pair c is features 2c and 2c + 1; otherwise c and c + D/2


class SoftmaxFactor(NamedTuple):
    """AGF's U or R: F = softmax(x) in each document, with zeros for masked tokens.

    Its *excess*, (B, H) in the working dtype, sums Σ|FᵀF − I| − D over the documents. So a document
    with no unmasked token adds nothing.
    """

    x: Array  # (B, H, N, D)
    over_tokens: bool  # otherwise the softmax is over features
    key_mask: Array | None  # (B, N), boolean
    segments: Segments | None


class Pursued(NamedTuple):
    """All of RPC's iterations. With m the mean of |k|, up to each row if causal, the threshold is
    weight·m, or weight/m if `inverse`.
    """

    attention: Pairwise  # plain softmax, perhaps causal or with a key mask; masked keys are zero
    iterations: int
    weight: float
    inverse: bool


class Pursuit(NamedTuple):
    """RPC's elementwise work between two attentions, in the working dtype.

    Z = pending − low;  S = shrink(k − low + Z, threshold).
    The results are the cleaned keys k − S − Z and the next `pending`, Z + k − S.
    """

    k: Array  # (B, H, N, D)
    low: Array | None  # like k; None stands for zeros, in the first iteration
    pending: Array | None  # like k; None exactly when `low` is
    threshold: Array  # (B, H, N or 1, 1); may be the dtype's largest number
