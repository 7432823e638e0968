import itertools

from tests.sampling import left_out


def test_every_case_runs_on_each_impl_and_every_library_meets_every_value():
    values = [[("size", x) for x in range(6)], [("causal", False), ("causal", True)]]
    cases = [frozenset(case) for case in itertools.product(*values)]
    backends = list(itertools.product(["numpy", "torch", "mlx"], ["portable", "fused"]))
    tests = {backend: {(*backend, case): case for case in cases} for backend in backends}
    for impl in ("portable", "fused"):
        del tests["numpy", impl]["numpy", impl, cases[0]]
    left = set(left_out(tests))
    kept = {backend: {x[2] for x in tests[backend].keys() - left} for backend in backends}
    for impl in ("portable", "fused"):
        assert kept["numpy", impl] == set(cases[1:])
        assert cases[0] in kept["torch", impl]
        for library in ("torch", "mlx"):
            assert len(kept[library, impl]) == 6
            assert set().union(*kept[library, impl]) == set().union(*cases)


def test_a_test_with_no_other_parameter_runs_on_every_library():
    assert not list(left_out({(x, None): {x: frozenset()} for x in ("numpy", "torch")}))
