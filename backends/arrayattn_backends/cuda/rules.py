"""A formula as the pairwise kernels are compiled for it: its source, and the size of its terms."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from arrayattn_backends.formulas.graph import (
    KEY_NORM2,
    QUERY_NORM2,
    TIME_LAG,
    ZERO,
    Formula,
    Node,
)
from arrayattn_backends.formulas.plan import Plan, plan
from arrayattn_backends.formulas.source import source
from arrayattn_backends.problems import FarField
from arrayattn_backends.skipping.device import Search, search_code, search_of
from arrayattn_backends.spoiled import may_hide

STORAGES = ("float16", "bfloat16", "float32", "float64", "int32", "int64", "bool")


class ScoreRuleVariant(NamedTuple):
    """All of a pairwise problem that decides the code, beside the data's dtype and width."""

    formula: Formula
    storage: tuple[str, ...]  # each operand's dtype
    far_field: FarField | None = None
    scaled: bool = False
    dropout: bool = False
    search: Search | None = None  # given for the search's own program alone

    def __str__(self) -> str:
        given = ", ".join(x.name for x in self.formula.operands if x.name.isidentifier())
        features = {
            "times": TIME_LAG in self.formula.leaves,
            "far field": self.far_field is not None,
            "dropout": self.dropout,
        }
        return f"{self.formula.name}({given})" + "".join(f" + {x}" for x in features if features[x])


class Pass(NamedTuple):
    """A rule going forward, or going back for the gradients that are `wanted`."""

    rule: ScoreRuleVariant
    wanted: frozenset[str] | None = None

    def wants(self, name: str) -> bool:
        return name in (self.wanted or ())

    @property
    def plan(self) -> Plan:
        return plan(self.rule.formula, self.wanted or frozenset())

    @property
    def reads_norms(self) -> bool:
        return not self.rule.formula.leaves.isdisjoint((QUERY_NORM2, KEY_NORM2))

    @property
    def copies_all(self) -> bool:
        """Whether the sweeps read only copies, from which spoiled tokens have been cleared.

        RFA's rotation makes those anyway, and its backward has no register to spare for clearing.
        """
        return self.wanted is not None and self.rule.far_field is not None

    @property
    def reads_times(self) -> bool:
        return TIME_LAG in self.rule.formula.leaves or self.wants("omega")

    @property
    def sums_times(self) -> bool:
        return TIME_LAG in self.plan.gradients

    def summed_operands(self) -> dict[int, str]:
        """The place and kind of each operand whose gradient is wanted and may not be zero."""
        return {x.value: x.scope for x in self.plan.gradients if x.op == "operand"}

    def token_words(self, scope: str) -> int:
        """`Terms::COUNT`, for "query" or "key"."""
        statistics = 3 if self.wanted is not None and scope == "query" else 0
        return self._words(scope) + 2 * self.reads_times + self.rule.dropout + statistics

    @property
    def lag_planes(self) -> int:
        return -(-self._words("lag") // 4)

    def _words(self, scope: str) -> int:
        return sum(2 if term.type == "int" else 1 for term in self.plan.terms[scope])


@functools.lru_cache(maxsize=64)
def rule_source(work: Pass) -> str:
    """What terms.cuh includes. No name of a user's is in it."""
    rule, formula = work.rule, work.rule.formula
    summed, count = work.summed_operands(), len(formula.operands)
    far_formula = rule.far_field.formula if rule.far_field else Formula("", (), ZERO)
    far = plan(far_formula, work.wanted or frozenset())
    constants = {
        "OPERANDS": count,
        "BACKWARD": work.wanted is not None,
        "SOFTMAX": formula.softmax,
        "ANY_GAIN": formula.gain is not None and not formula.built_in,
        "MAY_HIDE": may_hide(formula),
        "MAY_LIST": search_of(formula) is not None,
        "READS_D_WEIGHTS": work.wanted != frozenset("v"),
        "COPIES_ALL": work.copies_all,
        "SCALED": rule.scaled,
        "DROPOUT": rule.dropout,
        "FAR_FIELD": rule.far_field is not None,
        "READS_NORMS": work.reads_norms,
        "READS_TIMES": work.reads_times,
        "WANTS_TIMES": work.sums_times,
        "WANTS_TABLE": "lag" in summed.values(),
        "READS_PAIRS": any(operand.kind == "pair" for operand in formula.operands),
    } | {f"WANTS_{name.upper()}": work.wants(name) for name in ("q", "k", "v", "omega")}
    code = rule.search and search_code(formula, rule.search, work.wanted)
    if rule.search and code:
        sizes = {"FIELDS": code.fields, "GRADIENTS": len(code.gradients)}
        constants |= sizes | {"FADES": rule.search.fades}

    def place(leaf: Node) -> int:
        return int(leaf.value) if leaf.op == "operand" else count + (leaf is TIME_LAG)

    storage = (f"Storage::{'boolean' if x == 'bool' else x}" for x in rule.storage)
    parts = [
        *(
            f"[[maybe_unused]] constexpr {type(value).__name__} {name} = {str(value).lower()};"
            for name, value in constants.items()
        ),
        _table("Storage", "storage_of", storage),
        _table("Summed", "summed_by", (f"Summed::{summed.get(i, 'never')}" for i in range(count))),
        _table("int", "place_in_rule", map(place, work.plan.gradients)),
        _table("int", "place_in_far", map(place, far.gradients)),
        source(work.plan, "Rule"),
        source(far, "Far"),
        code.text if code else "",
    ]
    return "\n".join(parts)


def _table(kind: str, name: str, values: Iterable[object]) -> str:
    """A function of an index that is a constant once the compiler has inlined it."""
    choices = "".join(f"i == {index} ? {value} : " for index, value in enumerate(values))
    return f"DEVICE {kind} {name}(int i) {{ return {choices}{kind}{{}}; }}"
