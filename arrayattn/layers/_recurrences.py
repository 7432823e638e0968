"""Four papers' recurrent layers, each a state rule with what its paper puts around it."""

from typing import Any, ClassVar

import numpy as np

from arrayattn._engines.arrays import sigmoid, softplus
from arrayattn._mechanisms.state_rule import state_rule
from arrayattn.layers._operands import Drawn, PerFeature, PerToken
from arrayattn.layers._states import StateRuleLayer, silu, unit_rms
from arrayattn_backends.problems import Array

Step = tuple[Array, Array]  # the new state, and the output

_GLA_TEMPERATURE = 16


def _log_rates(uniform: Array) -> Array:
    """Mamba-2's start, which the delta rules took over: rates uniform from 1 to 16."""
    return np.log(1 + 15 * uniform)


def _step_biases(uniform: Array) -> Array:
    """Their softplus is log-uniform from 0.001 to 0.1."""
    return np.log(np.expm1(0.001 * 100**uniform))


def _slow_log_sigmoid(xp: Any, z: Array) -> Array:
    return -softplus(xp, -z) / _GLA_TEMPERATURE


def _delta_step(xp: Any, decayed: Array, q: Array, k: Array, v: Array, beta: Array) -> Step:
    state = decayed + xp.outer(k, beta * (v - k @ decayed))
    return state, (q / xp.sqrt(k.shape[0])) @ state


@state_rule(dt="token", log_rate="head", beta="token")  # type: ignore[untyped-decorator]
def gated_delta(
    xp: Any, state: Array, q: Array, k: Array, v: Array, dt: Array, log_rate: Array, beta: Array
) -> Step:
    return _delta_step(xp, xp.exp(-xp.exp(log_rate) * dt) * state, q, k, v, beta)


@state_rule(dt="like_k", log_rate="head", beta="token")  # type: ignore[untyped-decorator]
def kda(
    xp: Any, state: Array, q: Array, k: Array, v: Array, dt: Array, log_rate: Array, beta: Array
) -> Step:
    return _delta_step(xp, xp.exp(-xp.exp(log_rate) * dt)[:, None] * state, q, k, v, beta)


@state_rule(log_decay="like_k")  # type: ignore[untyped-decorator]
def gla(xp: Any, state: Array, q: Array, k: Array, v: Array, log_decay: Array) -> Step:
    state = xp.exp(log_decay)[:, None] * state + xp.outer(k, v)
    return state, (q / xp.sqrt(k.shape[0])) @ state


@state_rule(dt="token", log_rate="head", skip="head")  # type: ignore[untyped-decorator]
def mamba2(
    xp: Any, state: Array, q: Array, k: Array, v: Array, dt: Array, log_rate: Array, skip: Array
) -> Step:
    state = xp.exp(-xp.exp(log_rate) * dt) * state + xp.outer(k, dt * v)
    return state, q @ state + skip * v


class GatedDelta(StateRuleLayer):
    """Gated DeltaNet (Yang, Kautz and Hatamizadeh 2025): the delta rule after a decay a head."""

    _name = "gated-delta"
    rule = gated_delta
    operands: ClassVar[Any] = {
        "dt": PerToken(softplus, Drawn(_step_biases)),
        "log_rate": Drawn(_log_rates),
        "beta": PerToken(sigmoid),
    }
    convolution, qk_norm, output_norm, knows_positions = 4, True, True, True
    output_gate = PerFeature(silu)


class KDA(StateRuleLayer):
    """Kimi Delta Attention (Kimi Team 2025): the delta rule after a decay for each feature."""

    _name = "kda"
    rule = kda
    operands: ClassVar[Any] = {
        "dt": PerFeature(softplus, Drawn(_step_biases), rank="head_width"),
        "log_rate": Drawn(_log_rates),
        "beta": PerToken(sigmoid),
    }
    convolution, qk_norm, output_norm, knows_positions = 4, True, True, True
    output_gate = PerFeature(sigmoid, rank="head_width")


class GLA(StateRuleLayer):
    """Gated linear attention (Yang et al. 2024): a decay for each feature, and no convolution."""

    _name = "gla"
    rule = gla
    operands: ClassVar[Any] = {"log_decay": PerFeature(_slow_log_sigmoid, 0.0, rank=16)}
    output_norm, knows_positions = True, True
    output_gate = PerFeature(silu, 0.0)


class Mamba2(StateRuleLayer):
    """Mamba-2 (Dao and Gu 2024). Its C, B and x are q, k and v, and its groups are `key_heads`."""

    _name = "mamba2"
    rule = mamba2
    operands: ClassVar[Any] = {
        "dt": PerToken(softplus, Drawn(_step_biases)),
        "log_rate": Drawn(_log_rates),
        "skip": 1.0,
    }
    convolution, output_norm, knows_positions = 4, True, True
    output_gate = PerFeature(silu)
    _has_convolution_bias = True

    def _gains(self) -> tuple[int, ...]:
        return self.heads, self.head_width

    def _gated(self, xp: Any, mixed: Array, gate: Array | None) -> Array:
        """The gate comes first, and the norm is over all the heads."""
        mixed = mixed if gate is None else mixed * gate
        if self.output_norm:
            mixed = unit_rms(xp, mixed, (1, 3)) * self.norm_weight[:, None, :]
        return mixed
