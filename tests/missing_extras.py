"""A pytest plugin that skips whatever needs a package that is absent, or of an unsupported release.

`make test-gpu` loads it, since it runs with the packages that a machine happens to have. Under
`make test` a missing package stays an error.
"""

import importlib.util

import pytest

from arrayattn._support.optional import MissingExtraError

_OURS = ("arrayattn", "arrayattn_backends", "asv_benchmarks", "examples", "tests")


def _missing_package(error):
    """The name of the absent package that caused the error, or None."""
    while error is not None:
        if isinstance(error, MissingExtraError) and error.__cause__ is None and error.name:
            return f"another release of {error.name}"
        if isinstance(error, ModuleNotFoundError) and error.name:
            package = error.name.partition(".")[0]
            if package not in _OURS and importlib.util.find_spec(package) is None:
                return package
        error = error.__cause__
    return None


def _skip_if_missing(report, call, path):
    if (
        report.failed
        and call
        and call.excinfo
        and (package := _missing_package(call.excinfo.value))
    ):
        report.outcome = "skipped"
        report.longrepr = (str(path), 0, f"Skipped: needs {package}, which is not installed")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _skip_if_missing(report, getattr(report, "call", None), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _skip_if_missing((yield), call, item.path)
