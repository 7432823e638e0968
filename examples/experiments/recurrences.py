"""A plugin with two state rules that differ in their write alone, for `run.sh recall`."""

import arrayattn as aa
from arrayattn.layers import PerToken
from arrayattn.layers.torch import StateAttention


@aa.state_rule(beta="token")
def delta(xp, state, q, k, v, beta):
    state = state + xp.outer(k, beta * (v - k @ state))
    return state, q @ state


@aa.state_rule(beta="token")
def additive(xp, state, q, k, v, beta):
    state = state + xp.outer(k, beta * v)
    return state, q @ state


class Delta(StateAttention):
    rule = delta
    operands = {"beta": PerToken(lambda xp, z: xp.sigmoid(z))}  # noqa: RUF012
    qk_norm = output_norm = True


class Additive(Delta):
    rule = additive
