import itertools
from collections import Counter

from tests.sampling import left_out


def test_every_case_runs_on_each_impl_and_every_library_meets_every_value():
    values = [[("size", x) for x in range(6)], [("causal", False), ("causal", True)]]
    cases = [frozenset(case) for case in itertools.product(*values)]
    backends = list(itertools.product(["numpy", "torch", "mlx"], ["portable", "fused"]))
    tests = {backend: {(*backend, case): case for case in cases} for backend in backends}
    for impl in ("portable", "fused"):
        del tests["numpy", impl]["numpy", impl, cases[0]]
    left = set(left_out(tests, {}))
    kept = {backend: {x[2] for x in tests[backend].keys() - left} for backend in backends}
    for impl in ("portable", "fused"):
        assert kept["numpy", impl] == set(cases[1:])
        assert cases[0] in kept["torch", impl]
        for library in ("torch", "mlx"):
            assert len(kept[library, impl]) == 6
            assert set().union(*kept[library, impl]) == set().union(*cases)


def test_a_test_with_no_other_parameter_runs_on_every_library():
    assert not list(left_out({(x, None): {x: frozenset()} for x in ("numpy", "torch")}, {}))


def test_a_slow_library_runs_every_test_in_each_dtype_and_meets_other_values_once_a_file():
    values = [[("mechanism", x) for x in "abcd"], [("dtype", 32), ("dtype", 64)]]
    cases = [frozenset(case) for case in itertools.product(*values)]
    tests = {(x, None): {(x, case): case for case in cases} for x in ("numpy", "jax")}
    met = {("jax", None): Counter()}
    first, second, third = (set(cases) - {x[1] for x in left_out(tests, met)} for _ in range(3))
    assert (len(first), len(second), len(third)) == (4, 2, 2)
    assert set().union(*first) == set().union(*second, *third) == set().union(*cases)
    assert all(set().union(*kept) >= set(values[1]) for kept in (second, third))
