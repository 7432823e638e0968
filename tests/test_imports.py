"""The direction of imports that docs/architecture.md describes."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# What the kernels and the portable engines have in common.
SHARED = ("problems", "protocols", "tiles", "hashing", "spoiled", "formulas", "skipping")


def modules():
    for package in (ROOT / "arrayattn", ROOT / "backends" / "arrayattn_backends"):
        for path in package.rglob("*.py"):
            if not (path.parent / "__init__.py").exists():
                continue  # a script among the kernels' sources
            name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
            yield name.removesuffix(".__init__"), path


MODULES = dict(modules())


def imported_by(path):
    """Our own modules, including those imported inside a function."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
    return found & MODULES.keys()


@pytest.fixture(scope="module")
def graph():
    return {name: imported_by(path) - {name} for name, path in MODULES.items()}


def test_there_is_no_cycle(graph):
    order = list(TopologicalSorter(graph).static_order())  # raises, naming any cycle
    assert order.index("arrayattn._routing.dispatch") < order.index("arrayattn")


def test_dispatch_alone_imports_a_backend(graph):
    importers = {
        name
        for name, imports in graph.items()
        if not name.startswith("arrayattn_backends")
        and any(
            x.startswith("arrayattn_backends.") and x.split(".")[1] not in SHARED for x in imports
        )
    }
    assert importers == {"arrayattn._routing.dispatch"}


def test_backends_import_nothing_of_the_library(graph):
    imports = [x for name in graph if name.startswith("arrayattn_backends") for x in graph[name]]
    assert {name.partition(".")[0] for name in imports} == {"arrayattn_backends"}
