"""A variant is compared with the portable path once, and not used if they disagree."""

import warnings
from functools import partial

import numpy as np
import pytest
import torch

import arrayattn as aa
from arrayattn._cli.checks import all_checks
from arrayattn_backends import cuda as cuda_package
from arrayattn_backends.cuda import CudaKernel
from arrayattn_backends.gpu.limits import DTYPES
from tests.backends import Backend
from tests.calls import random_call
from tests.cuda.cases import data, run_with_gradients
from tests.rules import random_rules


def test_the_check_runs_once_for_each_variant_and_device(checked_gpu):
    gpu, call = checked_gpu, random_call("softmax", width=8)

    def launches(call):
        gpu.cupy.launches.clear()
        gpu.numpy.check(call, via=None)
        return len(gpu.cupy.launches)

    assert launches(call) > 1
    assert launches(random_call("softmax", width=16, length=9)) == 1
    gpu.device = 1
    assert launches(call) > 1


def assert_falls_back(gpu, reason, stage=""):
    call, auto = random_call("softmax"), Backend(gpu.numpy.library, "auto")
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        auto.check(call)
    assert len(caught) == 1
    gpu.cupy.launches.clear()
    with warnings.catch_warnings(action="error"):
        auto.check(call)
        with pytest.raises(aa.NoKernelError, match=reason):
            gpu.numpy.run(call)
    assert not [x for x in gpu.cupy.launches if stage in x.name]


@pytest.mark.parametrize("factor", [1.001, np.nan])
@pytest.mark.parametrize(
    ("method", "field", "reason"),
    [("pairwise_forward", "out", "the output"), ("pairwise_backward", "k", "the gradient of k")],
)
def test_a_wrong_kernel_is_not_used(checked_gpu, monkeypatch, method, field, reason, factor):
    right = getattr(CudaKernel, method)

    def wrong(*args):
        result = right(*args)
        if isinstance(result, dict):
            return result | {field: result[field] * np.float32(factor)}
        return result._replace(**{field: getattr(result, field) * np.float32(factor)})

    monkeypatch.setattr(CudaKernel, method, wrong)
    assert_falls_back(checked_gpu, f"{reason} differs", "" if field == "out" else "gradients")


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.exhaustive), 2])
def test_random_rules_pass(checked_gpu, seed):
    random_rules.random_call(seed).check(checked_gpu.torch, DTYPES[seed % 3])


@aa.score_rule(gate="query")
def mostly_undefined(xp, pair, gate):
    return xp.log(pair.lag + 1) + gate + 64 * pair.score


def test_nan_zero_gradients_and_magnified_rounding_are_not_taken_for_faults(checked_gpu):
    arrays = data(20, 20) | {"gate": np.ones(20), "omega": np.ones((2, 4))}
    rule = partial(mostly_undefined, causal=True)
    found = run_with_gradients(checked_gpu.torch.library, "float16", "fused", rule, arrays)
    assert np.isfinite(found["out"]).all()


@aa.score_rule(slope="head", shift="query")
def faint(xp, pair, slope, shift):
    return pair.score + 1e-9 * (slope * pair.lag + shift)


@pytest.mark.parametrize("name", ["slope", "shift"], ids=["small", "zero"])
def test_each_gradient_is_judged_on_its_own_scale(checked_gpu, monkeypatch, name):
    q, right = np.ones((1, 4, 8), np.float32), CudaKernel.pairwise_backward

    def pull_back():
        aa.vjp(faint, q, q, q, 1.0, q[..., 0], impl="fused")[1](q)

    def wrong(*args):
        found = right(*args)
        return found | {name: found[name] * np.float32(1.01) + np.float32(1e-12)}

    pull_back()
    monkeypatch.setattr("arrayattn._routing.first_use._failures", {})
    monkeypatch.setattr(CudaKernel, "pairwise_backward", wrong)
    with pytest.warns(RuntimeWarning), pytest.raises(aa.NoKernelError, match=f"of {name} differs"):
        pull_back()


@aa.score_rule(unit="head")
def cancelling(xp, pair, unit):
    return (pair.score * unit) / unit


def test_terms_that_cancel_within_a_formula_are_not_taken_for_a_fault(checked_gpu):
    q = np.ones((1, 4, 8), np.float32)
    d_unit = aa.vjp(cancelling, q, q, q, 3.0, impl="fused")[1](q)[3]
    assert abs(d_unit) < 1e-5


def test_a_wrong_function_in_a_users_rule_is_caught(checked_gpu):
    right = "settled(logf(x))"
    checked_gpu.cupy.edit_source = lambda source: source.replace(right, "settled(log2f(x))")
    q = np.ones((1, 4, 8), np.float32)
    with pytest.warns(RuntimeWarning, match="mostly_undefined.*the output differs"):
        route = aa.explain(mostly_undefined, q, q, q, q[..., 0], causal=True)
    assert route.path == "portable"


def test_missing_headers_name_what_to_install(checked_gpu):
    def fail(**_):
        raise RuntimeError("Failed to find CUDA headers.")

    checked_gpu.cupy.RawModule = fail
    assert_falls_back(checked_gpu, r'find CUDA headers\.\n.*pip install "\.\[cuda13\]"')


@pytest.fixture
def checks(checked_gpu, monkeypatch):
    like = torch.empty(1, dtype=torch.bfloat16)
    monkeypatch.setattr(cuda_package, "installed", lambda: [(checked_gpu.kernels["torch"], like)])
    return dict(all_checks())


def test_the_checks_cover_each_mechanism_and_width(checks):
    counts = {x: sum(f"up to {x}," in label for label in checks) for x in (64, 128, 256)}
    assert (counts, len(checks)) == ({64: 5, 128: 5, 256: 4}, 5 + 5 + 4 + 2)
    plain = [label for label in checks if "up to 64," in label and "skipping" not in label]
    assert [checks[label]() for label in plain] == [None] * 4


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", ["up to 256, on cuda:0, skipping", "128 × 128"])
def test_the_checks_reach_the_search_and_the_state_rules(checked_gpu, checks, part):
    assert {check() for label, check in checks.items() if part in label} == {None}
    launched = {x.name for x in checked_gpu.cupy.launches}
    assert {"list_tiles"} < launched or {"recurrent_join", "recurrent_decode"} < launched


def test_every_device_is_described_and_offered_for_checking(gpu, monkeypatch):
    monkeypatch.setattr(cuda_package, "cupy_kernel", lambda: gpu.kernels["numpy"])
    monkeypatch.setattr(cuda_package, "torch_kernel", lambda: "no GPU")
    assert cuda_package.describe() == "Emulated GPU (sm_90), Emulated GPU (sm_90)"
    assert [x.dtype for _, x in cuda_package.installed()] == [np.float32, np.float16] * 2


def test_there_are_no_checks_without_a_gpu(monkeypatch):
    monkeypatch.setattr(cuda_package, "cupy_kernel", lambda: "no GPU")
    assert list(all_checks()) == []
