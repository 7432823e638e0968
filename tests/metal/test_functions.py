"""The functions that rules call in Metal, against NumPy's over their whole domains."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from arrayattn_backends.formulas.graph import ON_FLOATS, ON_INTS, ON_NUMBERS
from arrayattn_backends.metal import programs

SIZES = np.concatenate(
    [10 ** np.linspace(-30, 30, 25), np.linspace(0.01, 1.2, 18), [2, 3, 90, 110]]
)
FLOATS = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, *SIZES, *-SIZES])
INTS = np.array([1, -1, 2, -3, 7, 2**40 + 1, -(2**53) - 1])
OF_FLOATS = [x for x in ON_NUMBERS + ON_FLOATS if x not in ("add", "subtract", "negative")]
OF_FLOATS = [x for x in OF_FLOATS if hasattr(np, x)]
OF_INTS = [x for x in ("remainder", "abs", "maximum", "minimum", *ON_INTS) if hasattr(np, x)]


@pytest.mark.usefixtures("checker")
@pytest.mark.parametrize(
    ("kind", "values", "names"), [("float", FLOATS, OF_FLOATS), ("long", INTS, OF_INTS)]
)
def test_each_agrees_with_numpy(kind, values, names):
    from tests.metal.emulator.library import Library

    pairs = np.array(list(itertools.product(values, values)))
    count = -len(pairs) % programs.THREADS + len(pairs)
    a, b = np.resize(pairs, (count, 2)).T.copy()
    calls = [f"op::{x}({'a, b' if getattr(np, x).nin == 2 else 'a'})" for x in names]
    body = "".join(f"call.out[{n * count} + i] = {text};" for n, text in enumerate(calls))
    program = programs.assemble("operations", "", f"{kind} a, b", f"{kind} out")
    code = f"""void run(const thread Call& call) {{
        const int i = place_in_grid(call);
        const {kind} a = call.a[i], b = call.b[i];
        {body}
    }}"""
    program = replace(program, code=program.code + code, constants="enum { kBuiltIn = 0 };")
    out = np.empty((len(names), count), a.dtype)
    library, inputs = Library(program.whole, program.name), {"packed": INTS, "a": a, "b": b}
    library.run(inputs, {"out": out}, count // programs.THREADS, programs.THREADS, "ascending")

    wide = (a.astype(float), b.astype(float)) if kind == "float" else (a, b)
    for name, found in zip(names, out, strict=True):
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(*wide[: getattr(np, name).nin]).astype(a.dtype)
        # A sum of logarithms may cancel.
        slack = 1e-7 if name == "logaddexp" else 1e-44
        np.testing.assert_allclose(found, expected, 5e-7 * (kind == "float"), slack, err_msg=name)
        if name == "multiply":
            assert (np.signbit(found) == np.signbit(expected))[expected == 0].all()
