"""The first-use check, `info --check` and the report, on the emulator."""

import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import arrayattn as aa
from arrayattn._cli import checks, main
from asv_benchmarks import gpu_report
from tests.backends import Backend
from tests.calls import random_call
from tests.compare import assert_results_close
from tests.libraries import LIBRARIES

mx = pytest.importorskip("mlx.core")
pytest.importorskip("torch")

from asv_benchmarks import metal_targets  # noqa: E402

AUTO = Backend(LIBRARIES["mlx"], "auto")
A_MAC = SimpleNamespace(platform="darwin", modules=sys.modules)


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr("arrayattn._routing.samples._LENGTH", 40)
    monkeypatch.setattr("arrayattn._routing.samples._LONG", 60)
    monkeypatch.setattr("arrayattn._routing.state_samples._LONG", 40)


def failing_with(error):
    def change(source):
        raise error("no such GPU")

    return change


def planted(old, new):
    return lambda source: source.replace(old, new) if "_forward_" in source else source


def test_a_sound_variant_is_checked_once_even_inside_a_trace(checked_gpu):
    function, args, options = AUTO.bind(random_call("rfa", causal=True))
    routes = []

    def traced(q):
        routes.append(aa.explain(function, q, *args[1:], **options).path)
        return q

    mx.vmap(traced)(args[0][None])
    launches = len(checked_gpu.launches)
    traced(args[0])
    assert routes == ["metal", "metal"]
    assert len(checked_gpu.launches) == launches > 0


@pytest.mark.parametrize(
    ("library", "change", "message"),
    [
        ("mlx", failing_with(RuntimeError), "no such GPU"),
        ("mlx", failing_with(ValueError), "no such GPU"),
        ("torch", failing_with(SyntaxError), "no such GPU"),
        ("mlx", planted("BARRIER;\n        const int seen", "const int seen"), "output differs"),
    ],
    ids=["does not compile", "does not start", "does not compile for torch", "does not agree"],
)
def test_a_failure_warns_once_and_takes_the_portable_path(checked_gpu, library, change, message):
    checked_gpu.change, backend = change, Backend(LIBRARIES[library], "auto")
    call = random_call("rfa", causal=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_results_close(backend.run(call, via="autodiff"), call.reference(), 2e-5)
    (warning,) = caught
    assert message in str(warning.message)
    function, args, _ = backend.bind(call)
    with pytest.raises(aa.NoKernelError, match="failed its first use"):
        function(*args, causal=True, impl="fused")


def test_info_checks_each_variant(checked_gpu, monkeypatch, capsys):
    monkeypatch.setattr("arrayattn._routing.dispatch.sys", A_MAC)
    monkeypatch.setattr("arrayattn_backends.metal.WIDTHS", (32,))
    monkeypatch.setattr("arrayattn_backends.mlx.DTYPES", ["float32"])
    # The search is slow to build, and test_skipping.py checks its first use.
    every = checks.all_checks
    monkeypatch.setattr(checks, "all_checks", lambda: (x for x in every() if "skip" not in x[0]))
    assert main(["info", "--check"]) == 0
    printed = capsys.readouterr().out
    assert "for mlx, compiled on first use" in printed
    assert printed.count("on Metal: ok") == 6

    checked_gpu.change = failing_with(RuntimeError)
    assert main(["info", "--check"]) == 1
    assert capsys.readouterr().out.count("on Metal: FAILED: no such GPU") == 6


def test_the_report_checks_the_kernels_and_then_times_them(gpu, monkeypatch):
    """The times are the emulator's, and are thrown away."""
    tiny = metal_targets.Targets((1, 2, 9, 8), seconds=0, calls=1)
    assert [result.limit for result in tiny.rfa()] == [1.5, 2.0]

    gpu.change = lambda source: source.replace("first * sine + second", "first * sine - second")
    with pytest.raises(AssertionError, match="wrong result"):
        list(tiny.rfa())

    monkeypatch.setattr(gpu_report, "sys", A_MAC)
    assert gpu_report.steps() == ("tests/metal", metal_targets.__name__, ("delta", "rfa"))


@pytest.mark.exhaustive
def test_gated_deltanet_is_checked_and_then_timed_against_mlxs_own(gpu):
    tiny = metal_targets.Targets(seconds=0, calls=1, delta_shape=(1, 2, 9, 8))
    assert [result.limit for result in tiny.delta()] == [1.2, 1.2]

    gpu.change = lambda source: source.replace("d_decays[j] +=", "d_decays[j] -=")
    with pytest.raises(AssertionError, match="wrong result"):
        list(tiny.delta())


@pytest.mark.parametrize(
    ("mechanism", "sizes", "reason"),
    [("rfa", {"width": 258}, "widths up to 256"), ("agf", {}, "a few matrix products")],
)
def test_refusals_say_why(gpu, mechanism, sizes, reason):
    function, args, options = AUTO.bind(random_call(mechanism, **sizes))
    assert reason in aa.explain(function, *args, **options).reason
    assert np.isfinite(function(*args, **options)).all()
    assert not gpu.launches
