"""Rules that nobody has published, against their token loops."""

import pytest

from tests.cpu.oracle import SEEDS
from tests.states.random_rules import random_call, source


@pytest.mark.libraries("numpy")
@pytest.mark.parametrize("seed", range(SEEDS.start, SEEDS.stop + 16))
def test_results_and_gradients(backend, seed):
    print(source(seed))
    random_call(seed).check(backend, "float64")


@pytest.mark.parametrize("seed", range(3))
def test_on_every_library(backend, seed):
    random_call(seed).check(backend)
