"""Installs the last commit as a stranger would, each time in a new environment and an empty folder.

With no arguments it tries a wheel that it builds from the sdist, and a git URL on a machine with no
compiler, both with NumPy alone. Arguments name extras, and each is then tried alone from the wheel.
"""

import os
import re
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[2]
PINS = ["--constraint", ROOT / ".ci/constraints.txt"]
NO_COMPILER = {"CC": "no-such-compiler", "CXX": "no-such-compiler"}

_ROUTE = """
import warnings, numpy as np, arrayattn as aa
x = np.ones((2, 4))
with warnings.catch_warnings(record=True) as warned:
    aa.linear_attention(x, x, x)
path = aa.explain(aa.linear_attention, x, x, x).path
assert len(warned) == (path == "portable"), warned
print(path)
"""
_LAYER = """
import torch, arrayattn.layers.torch as layers
layers.RFAAttention(8, 2)(torch.ones(1, 3, 8)).sum().backward()
"""
_ANALYSIS = """
import numpy as np, arrayattn.analysis as analysis
x = np.eye(3)[None]
analysis.plots.value_similarity(analysis.matched_cosine(x, x), analysis.linear_cka(x, x))
"""

# What Python runs to show that an extra brings all that it needs.
USES = {
    "torch": ["-c", _LAYER],
    "mlx": [ROOT / "examples/train_and_decode_mlx.py"],
    "jax": [ROOT / "examples/any_backend.py"],
    "cuda12": ["-c", "import arrayattn_backends.cupy"],
    "cuda13": ["-c", "import arrayattn_backends.cupy"],
    "plot": [ROOT / "examples/low_pass_against_agf.py"],
    "analysis": ["-c", _ANALYSIS],
    "huggingface": ["-c", "from arrayattn import huggingface; huggingface.register()"],
    "train": ["-m", "arrayattn", "demo", "--steps", "5"],
}


def run(*command, cwd, env=None):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def check_contents(wheel, sdist, clone):
    names = set(zipfile.ZipFile(wheel).namelist())
    top = {name.partition("/")[0] for name in names if ".dist-info/" not in name}
    assert top == {"arrayattn", "arrayattn_backends"}, top
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    tracked = run("git", "ls-files", "arrayattn", "backends", cwd=clone).split()
    assert "arrayattn/py.typed" in tracked
    for name in (name for name in tracked if "/." not in name):
        assert name in packed, f"the sdist lacks {name}"
        assert name.removeprefix("backends/") in names, f"the wheel lacks {name}"


def try_install(label, requirement, *, path="cpu", use=None, env=None, bare_path=False):
    """With `bare_path`, the only programs on the PATH are the new environment's own."""
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    with tempfile.TemporaryDirectory() as folder:
        venv.create(Path(folder, "env"), with_pip=True)
        python, empty = Path(folder, "env/bin/python"), Path(folder, "empty")
        empty.mkdir()
        env = {"PYTHONPATH": ""} | (env or {}) | ({"PATH": str(python.parent)} if bare_path else {})
        there = partial(run, cwd=empty, env=env)
        there(python, "-m", "pip", "install", "--no-compile", *PINS, requirement)
        there(python, "-c", "\n".join(snippets))
        info = there(python.with_name("arrayattn"), "info")
        assert bool(re.search(r"cpu kernel +\w+, \d+ thread", info)) == (path == "cpu"), info
        found = there(python, "-c", _ROUTE).strip()
        assert found == path, f"{label}: calls take the {found} path, not the {path} one"
        if use:
            there(python, *use)
    print(f"{label}: ok", flush=True)


def main(extras):
    if unknown := set(extras) - USES.keys():
        sys.exit(f"cannot try {', '.join(unknown)}; choose from {', '.join(USES)}")
    with tempfile.TemporaryDirectory() as folder:
        clone = Path(folder, "clone")
        run("git", "clone", ROOT, clone, cwd=folder)
        # The packaging is under test, and the other tests have the optimised kernels.
        Path(folder, "debug.cfg").write_text("[build_ext]\ndebug = 1\n")
        quick = {} if extras else {"DIST_EXTRA_CONFIG": str(Path(folder, "debug.cfg"))}
        run(sys.executable, "-m", "build", "--outdir", folder, clone, cwd=folder, env=quick)
        (wheel,), (sdist,) = Path(folder).glob("*.whl"), Path(folder).glob("*.tar.gz")
        check_contents(wheel, sdist, clone)
        for extra in extras:
            try_install(f"the {extra} extra", f"{wheel}[{extra}]", use=USES[extra])
        if not extras:
            try_install("wheel", wheel)
            try_install("git URL", f"git+{clone.as_uri()}", path="portable", env=NO_COMPILER)


if __name__ == "__main__":
    main(sys.argv[1:])
