"""Which part of a test's crossing of cases with libraries `make test` runs.

The maths stands once, so a fault in it shows on any library. The first library that takes a case
therefore runs it, on each `impl`, and every other runs enough cases to meet each value of each
parameter. `make test-exhaustive` runs the rest.
"""

from collections import Counter


def left_out(tests):
    """`tests[library, impl]` maps each test to its case, a frozenset of (parameter, value)."""
    runs = Counter()
    for (_, impl), cases in tests.items():
        kept = {test for test, case in cases.items() if not runs[impl, case] or not case}
        unmet = set().union(*cases.values()).difference(*(cases[test] for test in kept))
        while unmet:
            # Among equals, one that the other libraries have run least.
            worth = {test: (len(case & unmet), -runs[impl, case]) for test, case in cases.items()}
            kept.add(best := max(worth, key=worth.get))
            unmet -= cases[best]
        runs.update((impl, cases[test]) for test in kept)
        yield from (test for test in cases if test not in kept)
