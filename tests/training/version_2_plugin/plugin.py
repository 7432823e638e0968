import arrayattn as aa
from arrayattn.layers.torch import RuleAttention


@aa.score_rule(rate="head")
def fading(xp, pair, rate):
    return pair.score - rate * xp.abs(pair.lag)


class Fading(RuleAttention):
    rule = fading
    operands = {"rate": 0.1}  # noqa: RUF012
