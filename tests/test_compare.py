"""The comparison that the other tests rest on sees a wrong gradient, however small."""

import numpy as np
import pytest
import torch

from tests.calls import random_call
from tests.compare import assert_results_close
from tests.terms import term_sizes


def test_a_small_gradient_is_judged_on_its_own_scale():
    call = random_call("softmax")
    expected = call.but(v=call.args["v"] * 1e-8).reference()
    assert np.abs(expected["grad_q"]).max() < 1e-7 * np.abs(expected["grad_v"]).max()
    assert_results_close(expected | {"grad_q": expected["grad_q"] * 1.00001}, expected, 2e-5)
    with pytest.raises(AssertionError, match="grad_q is off"):
        assert_results_close(expected | {"grad_q": expected["grad_q"] * 1.00003}, expected, 2e-5)


@pytest.mark.parametrize("size", [1e-8, 1.0])
def test_a_gradient_that_cancels_may_hold_its_terms_rounding_and_no_more(size):
    call = random_call("softmax", length=1)
    expected = call.but(v=call.args["v"] * size).reference()
    assert not expected["grad_q"].any()
    noise = np.full_like(expected["grad_q"], size)
    assert_results_close(expected | {"grad_q": 1e-7 * noise}, expected, 2e-5)
    with pytest.raises(AssertionError, match="grad_q is off"):
        assert_results_close(expected | {"grad_q": 1e-5 * noise}, expected, 2e-5)


def test_the_size_of_terms_that_cancel():
    x, ones = torch.ones(500, dtype=torch.float64, requires_grad=True), torch.ones(500).double()
    found = term_sizes(x * (3 * ones) - x * (3 * ones), {"x": x}, ones)["grad_x"]
    # Two terms of 3 in each entry, with two factors each.
    assert found == pytest.approx(3 * (4 * 500) ** 0.5, rel=0.1)
