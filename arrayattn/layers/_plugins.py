"""Users' layers, read from Python files that they name."""

import codecs
import hashlib
import os
import sys
import traceback
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from arrayattn.layers._base import Layer
from arrayattn.layers._choices import default_name

_Path = str | os.PathLike[str]


def read_plugins(paths: _Path | Iterable[_Path]) -> dict[str, type[Any]]:
    """Run each file, and return the layer classes that it defines: `class Mine` as "mine"."""
    layers: dict[str, type[Any]] = {}
    paths = [paths] if isinstance(paths, (str, os.PathLike)) else paths
    for path in dict.fromkeys(Path(path).resolve() for path in paths):
        module = _run(path)
        defined = dict.fromkeys(
            x
            for x in vars(module).values()
            if isinstance(x, type) and issubclass(x, Layer) and x.__module__ == module.__name__
            if not x.__name__.startswith("_")
        )
        if not defined:
            raise ValueError(
                f"the plugin {path} defines no layer: subclass "
                "arrayattn.layers.torch.RuleAttention or StateAttention, and set its `rule` and "
                "`operands`"
            )
        for layer in defined:
            if layers.setdefault(default_name(layer), layer) is not layer:
                raise ValueError(f"the plugin {path} has a second layer {default_name(layer)!r}")
    return layers


def _run(path: Path) -> types.ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read the plugin {path}: {error.strerror}") from error
    if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError(f"the plugin {path} is UTF-16, which Python cannot run: save it as UTF-8")
    # Rules and classes pickle by their module's name, which must not hide an installed package.
    name = f"arrayattn_plugin_{hashlib.sha256(os.fsencode(path) + source).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f", line {lines[-1]}" if lines else ""  # a SyntaxError tells its own
        raise ValueError(f"the plugin {path}{place}: {type(error).__name__}: {error}") from error
    return module
