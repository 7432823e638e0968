"""For run folders up to version 2 and converted folders of format 1, which recorded less."""

from typing import Any

from arrayattn.layers._rules import ScoreRuleLayer


def knew_positions(layer: type[Any]) -> bool:
    """`knows_positions` as those releases had it: inferred from the rule, where not declared."""
    if not issubclass(layer, ScoreRuleLayer) or "knows_positions" in vars(layer):
        return bool(layer.knows_positions)
    has_sums = any(getattr(source, "cumulative", False) for source in layer.operands.values())
    return layer.takes_times or has_sums or "lag" in layer.rule.operands.values()
