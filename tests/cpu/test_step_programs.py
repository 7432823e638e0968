"""The recurrent kernel's programs: ours are compiled in, and damaged ones do no harm."""

import numpy as np
import pytest

import arrayattn as aa
from arrayattn._engines.causal_factors import causal_formula
from arrayattn._mechanisms.agf import recurrence
from arrayattn_backends.cpu import recurrent
from arrayattn_backends.cpu.generated import COMPILED_RUNS
from arrayattn_backends.cpu.step_program import MOST_SLOTS, step_program
from tests.cpu.oracle import SEEDS
from tests.states.cases import NAMES, case


@pytest.mark.parametrize("basis", [None, recurrence(None, None, 1), recurrence(1.5, -0.5, 9)])
@pytest.mark.parametrize("is_masked", [False, True])
def test_our_own_rules_are_compiled_in_any_basis(basis, is_masked):
    formula = causal_formula(basis, is_masked)
    for wanted in (None, frozenset(x.name for x in formula.operands)):
        fingerprints = {run.fingerprint for run in step_program(formula, wanted).runs}
        assert fingerprints
        assert fingerprints <= COMPILED_RUNS


def test_a_filter_with_more_terms_than_slots_takes_the_portable_path():
    x, theta = np.ones((1, 2, 4)), np.eye(1, MOST_SLOTS + 1)[0]
    assert "too long" in aa.explain(aa.agf_attention, x, x, x, x, theta, causal=True).reason
    np.testing.assert_allclose(aa.agf_attention(x, x, x, x, theta, causal=True), x)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_program_is_refused_or_stays_in_bounds(fused, monkeypatch, seed):
    """Only `make sanitize` can see a stray access that does not crash."""
    rng, refusals = np.random.default_rng(seed), []

    def damaged(formula, wanted=None):
        program = step_program(formula, wanted)
        field = "words" if wanted is None else rng.choice(["words", "recording"])
        words = getattr(program, field).copy()
        if rng.random() < 0.6:
            words[rng.integers(len(words))] += rng.choice([-2, -1, 1, 2, 5000])
        return program._replace(**{field: words})

    fused()
    monkeypatch.setattr(recurrent, "step_program", damaged)
    x, call = np.ones((1, 2, 60, 5)), case(NAMES[seed % len(NAMES)])
    calls = [
        (call.rule, call.args.values(), {}),
        (aa.agf_attention, (x, x, x, x, x[0, 0, 0]), {"causal": True}),
    ]
    for function, args, options in calls * 20:
        try:
            out, pullback = aa.vjp(function, *args, **options)
            pullback(out)
        except ValueError as error:
            refusals.append(str(error))
    assert refusals
    assert all(x.startswith("the CPU kernel's") for x in refusals)
