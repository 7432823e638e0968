"""Each recurrence of the gallery against its token loop."""

import inspect

import numpy as np
import pytest

from tests.compare import assert_close
from tests.states.cases import NAMES, busy_case, case

each_rule = pytest.mark.parametrize("name", NAMES)


@each_rule
def test_results_and_gradients(backend, name):
    case(name).check(backend)


@each_rule
def test_every_option_at_once(backend, name):
    busy_case(name).check(backend, backend.widest)


@pytest.mark.parametrize("name", ["mamba2", "kda"])
@pytest.mark.parametrize("via", ["autodiff"])
def test_a_librarys_own_autodiff(backend, name, via):
    busy_case(name).check(backend, via=via)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["gated_deltanet", "rwkv7"])
def test_sixteen_bit_data_has_a_float32_state(backend, name, dtype):
    call = case(name, width=20).with_initial_state().rounded("bfloat16").rounded(dtype)
    found = call.check(backend, dtype)
    assert found["state"].dtype == np.float32
    assert_close(found["state"], call.expected["state"], 2e-5)


@each_rule
def test_the_body_is_plain_numpy(name):
    call = case(name, length=9, batch=1, heads=1)
    state, outs = np.zeros((5, 3)), []
    for t in range(9):
        token = [x[0] if x.ndim == 1 else x[0, 0, t] for x in call.args.values()]
        state, out = inspect.unwrap(call.rule)(np, state, *token)
        outs.append(out)
    assert_close(call.rule(*call.args.values())[0, 0], outs, 1e-12)
