"""Outputs and gradients against the numbers that the papers' authors' own routines gave."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.calls import Call
from tests.compare import TOLERANCE, assert_close, assert_results_close

FILES = sorted((Path(__file__).parents[1] / "reference_vectors").glob("*.npz"))
WITH_PENALTY = [path for path in FILES if path.stem.startswith("agf") and "padded" not in path.stem]


def load(path):
    with np.load(path) as file:
        arrays = dict(file)
    described = json.loads(str(arrays["call"]))
    options = {n: tuple(x) if isinstance(x, list) else x for n, x in described["options"].items()}
    options |= {name: arrays[name] for name in described["array_options"]}
    args = {name: arrays[name] for name in described["args"]}
    expected = {name: arrays[name] for name in ["out", *(f"grad_{name}" for name in args)]}
    return Call(described["function"], args, options, arrays["cotangent"]), expected


def load_penalty(path):
    with np.load(path) as file:
        return Call("agf_orthogonality", {"u": file["u"], "k": file["k"]}), file["orthogonality"]


def test_every_file_is_found():
    assert (len(FILES), len(WITH_PENALTY)) == (15, 4)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_the_literal_references_match(path):
    call, expected = load(path)
    assert_results_close(call.reference(), expected, 1e-11)
    if path in WITH_PENALTY:
        call, penalty = load_penalty(path)
        assert_close(call.reference()["out"], penalty, 1e-12)


@pytest.mark.parametrize("via", ["vjp", "autodiff"])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    ("mechanism", "path"),
    [pytest.param(path.stem.split("_")[0], path, id=path.stem) for path in FILES],
)
def test_the_library_matches(backend, mechanism, path, dtype, via):
    call, expected = load(path)
    result = backend.run(call, dtype, via)
    assert_results_close(result, expected, call.tolerance(dtype))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_the_penalty_matches(portable, dtype):
    for call, penalty in map(load_penalty, WITH_PENALTY):
        assert_close(portable.forward(call, dtype), penalty, TOLERANCE[dtype])
