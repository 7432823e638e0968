"""Attention mechanisms with a theory behind them, on NumPy, PyTorch, MLX, CuPy and JAX."""

from arrayattn.call import explain
from arrayattn.decoding import DecodeState, decode
from arrayattn.dispatch import NoKernelError, Route
from arrayattn.dynamics import Dynamics, constrain_dynamics, rfa_dynamics, unconstrain_dynamics
from arrayattn.gradients import vjp
from arrayattn.mechanisms.agf import agf_attention, agf_orthogonality
from arrayattn.mechanisms.linear import linear_attention
from arrayattn.mechanisms.rfa import rfa_attention
from arrayattn.mechanisms.rotary import rope
from arrayattn.mechanisms.rpc import rpc_attention
from arrayattn.mechanisms.scaled import scaled_attention
from arrayattn.mechanisms.softmax import alibi_slopes, softmax_attention

__version__ = "0.1.0"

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
    "rfa_attention",
    "rfa_dynamics",
    "rope",
    "rpc_attention",
    "scaled_attention",
    "softmax_attention",
    "unconstrain_dynamics",
    "vjp",
]
