"""Which part of a test's crossing of cases with libraries `make test` runs.

The maths stands once, so a fault in it shows on any library. The first library that takes a case
therefore runs it, on each `impl`, and every other runs enough cases to meet each value of each
parameter. A slow library runs every test too, but meets most values once a file rather than once a
test. `make test-exhaustive` runs the rest.
"""

from collections import Counter

_IN_EVERY_TEST = ("dtype", "via")  # each library has its own code for these


def left_out(tests, met):
    """`tests[library, impl]` maps each test to its case, a frozenset of (parameter, value).

    For a slow library, `met[library, impl]` counts the values that it has run in this file.
    """
    runs = Counter()
    for (library, impl), cases in tests.items():
        earlier = met.get((library, impl), Counter())
        kept = {test for test, case in cases.items() if not runs[impl, case] or not case}
        unmet = set().union(*cases.values()).difference(*(cases[test] for test in kept))
        unmet -= {(name, value) for name, value in earlier if name not in _IN_EVERY_TEST}
        earlier.update(x for test in kept for x in cases[test])
        while unmet or not kept:
            # Among equals, one that this library, and then the others, have run least.
            worth = {
                test: (len(case & unmet), -sum(earlier[x] for x in case), -runs[impl, case])
                for test, case in cases.items()
            }
            kept.add(best := max(worth, key=worth.get))
            unmet -= cases[best]
            earlier.update(cases[best])
        runs.update((impl, cases[test]) for test in kept)
        yield from (test for test in cases if test not in kept)
