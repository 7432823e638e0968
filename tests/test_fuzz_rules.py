"""The fuzzer of rules still runs, and notices faults that are planted for it."""

import pytest

from arrayattn._rules import arithmetic
from arrayattn_backends.formulas import derivatives, source
from tests.gpu.conftest import EMULATORS
from tests.stress.fuzz_rules import TARGETS, attempt


def outcomes(target, seed, gpu=None):
    return [attempt(target, seed, case, gpu=gpu)[0] for case in range(6)]


@pytest.mark.parametrize("target", TARGETS)
def test_a_few_bodies(target):
    assert "matched" in outcomes(target, 0)


@pytest.mark.parametrize("target", TARGETS)
def test_a_slightly_wrong_slope_is_found(monkeypatch, target):
    def slopes(y, a, b):
        return b, derivatives.times(a, derivatives.constant(1.001))

    monkeypatch.setitem(derivatives._SLOPES, "multiply", slopes)
    with pytest.raises(AssertionError, match=r"grad_\w+ gives"):
        outcomes(target, 1)


@pytest.mark.parametrize("target", TARGETS)
def test_a_wrong_value_is_found(monkeypatch, target):
    right = arithmetic.apply
    monkeypatch.setattr(
        arithmetic, "apply", lambda op, *x: right(op.replace("add", "subtract"), *x)
    )
    with pytest.raises(AssertionError, match="is off by"):
        outcomes(target, 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("gpu", EMULATORS)
@pytest.mark.parametrize("target", TARGETS)
def test_a_fault_in_emitted_source_is_found(monkeypatch, target, gpu):
    assert "matched" in outcomes(target, 3, gpu)
    monkeypatch.setitem(source._OPERATORS, "add", "-")
    with pytest.raises(AssertionError, match=rf"{gpu}: \w+ is off by"):
        outcomes(target, 4, gpu)
