"""Installs the last commit as a stranger would, each time in a new environment and an empty folder.

With no arguments it tries the wheel, the sdist, a git URL and a machine with no compiler, all with
NumPy alone. Arguments name extras, and each is then tried on its own from the wheel.
"""

import os
import re
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
NO_COMPILER = {"CC": "no-such-compiler", "CXX": "no-such-compiler"}

_ROUTE = """
import numpy as np, arrayattn as aa
x = np.ones((2, 4))
print(aa.explain(aa.linear_attention, x, x, x).path)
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


def try_install(label, requirement, *, path="cpu", use=None, env=None):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    with tempfile.TemporaryDirectory() as folder:
        venv.create(Path(folder, "env"), with_pip=True)
        python, empty = Path(folder, "env/bin/python"), Path(folder, "empty")
        empty.mkdir()
        pins = ["--constraint", ROOT / ".ci/constraints.txt"]
        run(python, "-m", "pip", "install", *pins, requirement, cwd=empty, env=env)
        run(python, "-c", "\n".join(snippets), cwd=empty)
        run(python.with_name("arrayattn"), "info", cwd=empty)
        found = run(python, "-c", _ROUTE, cwd=empty).strip()
        assert found == path, f"{label}: calls take the {found} path, not the {path} one"
        if use:
            run(python, *use, cwd=empty)
    print(f"{label}: ok", flush=True)


def main(extras):
    if unknown := set(extras) - USES.keys():
        sys.exit(f"cannot try {', '.join(unknown)}; choose from {', '.join(USES)}")
    with tempfile.TemporaryDirectory() as folder:
        clone = Path(folder, "clone")
        run("git", "clone", ROOT, clone, cwd=folder)
        run(sys.executable, "-m", "build", "--outdir", folder, clone, cwd=folder)
        (wheel,), (sdist,) = Path(folder).glob("*.whl"), Path(folder).glob("*.tar.gz")
        check_contents(wheel, sdist, clone)
        for extra in extras:
            try_install(f"the {extra} extra", f"{wheel}[{extra}]", use=USES[extra])
        if not extras:
            try_install("wheel", wheel)
            try_install("sdist", sdist)
            try_install("git URL", f"git+{clone.as_uri()}")
            try_install("no compiler", clone, path="portable", env=NO_COMPILER)


if __name__ == "__main__":
    main(sys.argv[1:])
