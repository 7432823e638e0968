"""Machine instructions for each pair in the CUDA sweeps' inner loops: counts, and never times.

They are for sm_90, bfloat16 and width 64, and need the `nvrtc` extra but no GPU. The library is
imported late, since asv reads this file for older commits too.
"""

from typing import Any

from . import _machine_code

RULES = ["softmax", "rfa"]
LOCAL_RULES = {
    "forgetting": "log_gates:span:float ",
    "neighbourhood": "columns:head:int radius:head:int ",
}
# The backward is both its sweeps, with every gradient but omega's.
TARGETS = {("rfa", "forward"): 22, ("rfa", "backward"): 100}

_KEY_MASK_BRANCH = "void hide_columns(Pairs& pairs, const Visible<R>& visible, float hidden) {"


def rule_of(name: str) -> Any:
    from arrayattn._mechanisms.rfa import far_formula, rfa_formula
    from arrayattn._mechanisms.softmax import softmax_formula
    from arrayattn_backends.cuda.rules import ScoreRuleVariant
    from arrayattn_backends.problems import FarField

    if name in LOCAL_RULES:
        from arrayattn._rules.recording import formula_of, operands_of

        from .rules import _gallery

        text = _gallery()[f"{name}_attention"].recording.as_text()
        formula = formula_of(text, operands_of(LOCAL_RULES[name]), False, False)
        storage = tuple("int64" if x.type == "int" else "float32" for x in formula.operands)
        return ScoreRuleVariant(formula, storage, scaled=True)
    if name == "softmax":
        return ScoreRuleVariant(softmax_formula(), (), scaled=True)
    return ScoreRuleVariant(
        rfa_formula(True, False), ("float32",) * 6, FarField(far_formula(True), True)
    )


def per_pair(name: str, stage: str, key_mask: bool = False) -> float:
    """With `key_mask`, for a tile in which it hides some keys. A backward has no such branch."""
    from arrayattn_backends.cuda import programs

    rule, backward = rule_of(name), stage == "backward"
    wanted = frozenset(["q", "k", "v", *(operand.name for operand in rule.formula.operands)])
    program = programs.Variant(rule, "bfloat16", 64).program(stage, wanted if backward else None)
    source = programs.source(program)
    if key_mask:
        assert source.count(_KEY_MASK_BRANCH) == 1
        source = source.replace(_KEY_MASK_BRANCH, _KEY_MASK_BRANCH + _machine_code.MARKER)
    kernels = ["query_gradients", "key_gradients"] if backward else ["pairwise_forward"]
    listing = _machine_code.listing(source)
    count = sum(len(_machine_code.tile_instructions(listing, kernel)) for kernel in kernels)
    rows = programs.BACKWARD_ROWS if backward else programs.forward_rows(program)
    return count / (rows * programs.TILE / 128)  # the pairs of one thread


class _Counted:
    def setup(self, name: str, *_: str) -> None:
        try:
            import cuda.bindings.nvrtc  # noqa: F401

            rule_of(name)
        except ImportError as error:
            raise NotImplementedError("needs the 'nvrtc' extra") from error


class CudaInstructions(_Counted):
    params = ([*RULES, *LOCAL_RULES], ["forward", "backward"])
    param_names = ("rule", "stage")
    unit = "instructions a pair (a count)"

    def track_count(self, name: str, stage: str) -> float:
        return per_pair(name, stage)


class CudaKeyMask(_Counted):
    params = (RULES,)
    param_names = ("rule",)
    unit = "ratio of counts"
    limit = 1.15

    def track_count_ratio(self, name: str) -> float:
        return per_pair(name, "forward", key_mask=True) / per_pair(name, "forward")
