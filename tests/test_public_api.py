"""What a release promises: names, signatures, flags and the names of a layer's weights.

`public_api.txt` holds one promise a line. A release may add lines, and may add keywords with
defaults to one, but may take nothing away. After an addition, rewrite the file with
`python -m tests.test_public_api`.
"""

import contextlib
import importlib
import inspect
import io
import re
from pathlib import Path

import pytest

import arrayattn
from arrayattn._cli import main

PINNED = Path(__file__).with_name("public_api.txt")


def public_modules():
    package = Path(arrayattn.__file__).parent
    for path in sorted(package.rglob("*.py")):
        parts = path.relative_to(package.parent).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if not any(part.startswith("_") for part in parts):
            yield importlib.import_module(".".join(parts))


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("arrayattn")


def signature(function):
    """Without annotations, whose spelling changes with Python's version."""
    parameters = inspect.signature(function).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    return str(inspect.Signature(bare))


def describe_class(label, kind):
    if issubclass(kind, Exception):
        yield f"{label}: {kind.__base__.__name__}"
        return
    # A trained model comes from a function, so its constructor is not public.
    yield label + ("" if label.endswith("Model") else signature(kind))
    members = {
        name
        for base in filter(is_ours, kind.__mro__)
        for name in [*vars(base), *inspect.get_annotations(base)]
        if not name.startswith("_") and name not in getattr(kind, "_fields", ())
    }
    for name in sorted(members):
        member = getattr(kind, name, None)
        yield f"{label}.{name}{signature(member) if inspect.isroutine(member) else ''}"


def describe_module(module):
    own = [n for n, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__]
    for name in sorted(getattr(module, "__all__", own)):
        label, thing = f"{module.__name__}.{name}", getattr(module, name)
        if inspect.isclass(thing) and not name.startswith("_"):
            yield from describe_class(label, thing)
        elif inspect.isfunction(thing):
            yield label + signature(thing)
    for name, layer in getattr(module, "LAYERS", {}).items():
        yield f"{module.__name__}.LAYERS[{name!r}] = {layer.__name__}"


def describe_weights():
    from arrayattn.layers.torch import LAYERS

    for name, layer in LAYERS.items():
        weights = layer(24, 3, head_width=4, bias=False, causal=True).state_dict()
        yield f"weights of {name}: " + " ".join(f"{k}{list(x.shape)}" for k, x in weights.items())


def describe_training_options():
    from arrayattn.training._settings import Runtime
    from arrayattn.training._tasks import TASKS

    for task, model in TASKS.items():
        for name in sorted([*model._settings_type.model_fields, *Runtime.model_fields]):
            yield f"option of train_{task}: {name}"


def describe_command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        main([*words, "--help"])
    usage, _, sections = re.sub(r"\x1b\[[\d;]*m", "", shown.getvalue()).partition("\n\n")
    listed = " ".join(re.findall(r"^  (--.*?)(?:  |$)", sections, re.MULTILINE))
    for flag in sorted(re.findall(r"--[a-z][\w-]*", listed)):
        yield " ".join(["$ arrayattn", *words, flag])
    if usage.endswith("..."):
        for command in re.findall(r"^    ([a-z]+)\b", sections, re.MULTILINE):
            yield " ".join(["$ arrayattn", *words, command])
            yield from describe_command(*words, command)


def promises():
    described = [line for module in public_modules() for line in describe_module(module)]
    return [*described, *describe_weights(), *describe_training_options(), *describe_command()]


def test_the_public_api_is_the_pinned_one():
    for needed in ("torch", "mlx", "transformers", "sklearn"):
        pytest.importorskip(needed)
    pinned, found = set(PINNED.read_text("utf-8").splitlines()), set(promises())
    assert sorted(pinned - found) == [], "promised, and now missing or changed"
    assert sorted(found - pinned) == [], "public, and not yet pinned"


if __name__ == "__main__":
    PINNED.write_text("\n".join(promises()) + "\n", "utf-8")
