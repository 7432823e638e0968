"""Attention mechanisms with a theory behind them, on NumPy, PyTorch, MLX, CuPy and JAX."""

from arrayattn._calls.decoding import DecodeState, decode
from arrayattn._calls.gradients import vjp
from arrayattn._calls.public import explain
from arrayattn._mechanisms.agf import agf_attention
from arrayattn._mechanisms.dynamics import (
    Dynamics,
    constrain_dynamics,
    rfa_dynamics,
    unconstrain_dynamics,
)
from arrayattn._mechanisms.gated import recurrent_attention
from arrayattn._mechanisms.linear import linear_attention
from arrayattn._mechanisms.merging import merge_attention
from arrayattn._mechanisms.orthogonality import agf_orthogonality
from arrayattn._mechanisms.rfa import rfa_attention, rfa_decay_and_variance
from arrayattn._mechanisms.rotary import rope
from arrayattn._mechanisms.rpc import rpc_attention
from arrayattn._mechanisms.scaled import scaled_attention
from arrayattn._mechanisms.score_rule import score_rule
from arrayattn._mechanisms.softmax import alibi_slopes, softmax_attention
from arrayattn._mechanisms.state_rule import state_rule
from arrayattn._routing.choice import NoKernelError, Route

__version__ = "0.3.0"

__all__ = [
    "DecodeState",
    "Dynamics",
    "NoKernelError",
    "Route",
    "agf_attention",
    "agf_orthogonality",
    "alibi_slopes",
    "constrain_dynamics",
    "decode",
    "explain",
    "linear_attention",
    "merge_attention",
    "recurrent_attention",
    "rfa_attention",
    "rfa_decay_and_variance",
    "rfa_dynamics",
    "rope",
    "rpc_attention",
    "scaled_attention",
    "score_rule",
    "softmax_attention",
    "state_rule",
    "unconstrain_dynamics",
    "vjp",
]
