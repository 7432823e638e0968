"""What the extension does with a formula's program, and the formulas compiled into it."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import arrayattn as aa
from arrayattn_backends.cpu import pairwise, program
from arrayattn_backends.cpu.extension import INSTRUCTION_SETS
from tests.batches.built_in import random_built_in
from tests.calls import random_call as built_in_call
from tests.compare import TOLERANCE, assert_close
from tests.cpu.oracle import SEEDS, check
from tests.rules.random_rules import random_call


def test_the_generated_source_is_current():
    script = Path(program.__file__).parent / "src/generate.py"
    files = runpy.run_path(str(script))["files"]()
    for path, text in files.items():
        assert path.read_text() == text, f"run python {script}"
    assert set(script.parent.glob("generated/*")) <= files.keys()


@pytest.mark.parametrize("mechanism", ["softmax", "rfa"])
def test_our_formulas_run_compiled_and_would_run_interpreted(fused, monkeypatch, mechanism):
    fingerprints, encode = [], program.program.__wrapped__

    def noted(*request):
        fingerprints.append((encoded := encode(*request)).words[0])
        return encoded

    monkeypatch.setattr(pairwise, "program", noted)
    call = built_in_call(mechanism, length=40, causal=True)
    check(fused(), call)
    assert all(fingerprints)
    monkeypatch.setattr(program, "COMPILED", set())
    check(fused(), call)
    assert not fingerprints[-1]


def change_programs(monkeypatch, change):
    def changed(*request):
        encoded = program.program(*request)
        return encoded._replace(words=change(encoded.words.copy()))

    monkeypatch.setattr(pairwise, "program", changed)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda words: words[:-1], "ends early"),
        (lambda words: np.append(words, 0), "goes on after"),
        (lambda words: np.append(words[:-2], [99, 0]), "out of range"),
        (lambda words: np.append(12345, words[1:]), "reinstall"),
    ],
)
def test_a_malformed_program_is_refused(monkeypatch, change, complaint):
    rule, x = aa.score_rule(lambda xp, pair: xp.tanh(pair.score)), np.ones((1, 9, 4))
    change_programs(monkeypatch, change)
    with pytest.raises(ValueError, match=f"`program` .*{complaint}"):
        aa.vjp(rule, x, x, x, impl="fused")[1](x)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_changed_program_is_refused_or_runs_within_bounds(fused, monkeypatch, seed):
    """`make sanitize` checks the bounds. Here a stray write would crash, or spoil the last call."""
    rng, backend = np.random.default_rng(seed), fused()
    call = random_call(seed, batch=1, keys=int(rng.choice([3, 70])))
    if seed % 4 == 0:
        call = random_built_in("softmax", seed, keys=60)
    clean, refusals = call.run(backend), 0

    def change(words):
        # Half stay whole: a call has several programs, and one refusal hides those after it.
        for place in rng.integers(len(words), size=rng.choice([0, 0, 1, 2])):
            near = words[place] ^ rng.choice([1, 2, 4])
            words[place] = rng.choice([near, near, near, rng.integers(-3, 14), 4096, 2**40])
        return words

    with monkeypatch.context() as patch, np.errstate(all="ignore"):
        change_programs(patch, change)
        for _ in range(40):
            try:
                call.run(backend)
            except ValueError as error:
                refusals += "the CPU kernel's `" in str(error)
    assert 0 < refusals < 40
    np.testing.assert_equal(call.run(backend), clean)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_one_hidden_pair_spoils_no_gradient_wherever_it_lies(fused, instruction_set, dtype):
    """Each head hides another key from one query, so every row of every bundle has its turn."""
    keys, queries, rng = 48 + 31, 64, np.random.default_rng(0)
    q, k, v = (rng.standard_normal((keys, n, 2)).astype(dtype) for n in (queries, keys, keys))
    x, each = np.ones((keys, queries, keys), dtype), np.arange(keys)
    x[each, each % queries, each] = np.nan
    rule = aa.score_rule(x="pair", a="head")(lambda xp, pair, x, a: a * x * pair.score)

    def gradients(impl):
        out, pull = aa.vjp(rule, q, k, v, x, np.ones(keys, dtype), mask=x == 1, impl=impl)
        return pull(np.ones_like(out))

    results = gradients(fused(instruction_set).impl), gradients("portable")
    for found, exact in zip(*results, strict=True):
        assert_close(found, exact, TOLERANCE[dtype.__name__])
