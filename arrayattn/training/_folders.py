"""The run folder: JSON and safetensors, each file written whole or not at all."""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from pydantic import Field
from torch import Tensor

from arrayattn.training._errors import InputError, needs_memory
from arrayattn.training._settings import Record, Settings, checked

Folder = str | os.PathLike[str]

FORMAT, VERSION = "arrayattn-run", 3

RUN, CHECKPOINT, METRICS = "run.json", "checkpoint.safetensors", "metrics.json"
TOKENIZER, LOSS_TABLE, LOSS_PLOT = "tokenizer.json", "loss.csv", "loss.png"
PREDICTION_PLOT = "forecast.png"

_SECONDS_FOR_READERS = 60


class Source(Record):
    paths: list[str]  # none for arrays and embedded data
    sha256: str  # of the contents as read


class Description(Record):
    """The contents of run.json, which never change once a run has begun."""

    format: str = FORMAT
    version: int = VERSION
    task: str
    settings: dict[str, Any]
    # What the network adds to its input, "auto" being settled. Before version 3 there is none.
    positions: Literal["sinusoidal", "learned", "none"] | None = None
    preparation: dict[str, Any]
    train: Source
    test: Source
    init: Source | None = None  # the run whose weights this one began with
    plugins: dict[str, Source] = Field(default_factory=dict)  # users' layers, by name


def _from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Its data came from one path. Settings that it lacks have defaults that change nothing."""
    migrated = dict(fields)
    for part in ("train", "test"):
        if isinstance(source := fields.get(part), dict):
            path = source.get("path")
            migrated[part] = {"paths": [path] if path else [], "sha256": source.get("sha256")}
    return migrated


def _replace(path: Path, new: Path) -> None:
    """Windows refuses while the file is open elsewhere, as in `arrayattn eval` or a virus scan."""
    deadline = time.monotonic() + _SECONDS_FOR_READERS
    while True:
        try:
            return os.replace(new, path)
        except PermissionError:
            if os.name != "nt" or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def write_atomically(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        _replace(path, partial)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def as_json(value: object) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


def digest(tensors: dict[str, Tensor]) -> str:
    """A hash of the tensors' names, types, shapes and bytes."""
    sha256 = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        sha256.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        if tensor.numel():  # torch cannot view an empty one as bytes
            sha256.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return sha256.hexdigest()


def _json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class RunFolder:
    def __init__(self, path: Folder) -> None:
        self.path = Path(path)

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def write(self, name: str, content: bytes | str) -> None:
        write_atomically(self.path / name, content)

    @contextmanager
    def locked(self) -> Iterator[None]:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; a run needs a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"another process is training in {self.path}") from None
        try:
            yield
        finally:
            lock.release()

    def begin(self, description: Description, kind: type[Settings], *, resume: bool) -> None:
        """Start a run here, or make sure that the one here is the same run."""
        if self.has(RUN) and resume:
            self._check_same(description, kind)
            return
        if self.has(RUN):
            raise InputError(
                f"{self.path} already holds a run; continue it with --resume, "
                "or choose another folder with --out"
            )
        preparation = dict(description.preparation)
        tokenizer = preparation.get("tokenizer")
        taken = list(
            filter(self.has, (CHECKPOINT, METRICS, LOSS_TABLE, LOSS_PLOT, PREDICTION_PLOT))
        )
        if tokenizer and self.has(TOKENIZER) and self._text(TOKENIZER) != tokenizer:
            taken.append(TOKENIZER)
        if taken:
            raise InputError(f"{self.path} holds {taken[0]} of something else; use another folder")
        if tokenizer:
            self.write(TOKENIZER, tokenizer)
            preparation["tokenizer"] = TOKENIZER
        self.write(RUN, as_json(description.model_dump() | {"preparation": preparation}))

    def _check_same(self, asked: Description, kind: type[Settings]) -> None:
        found = self.description()
        if found.task != asked.task:
            raise InputError(f"{self.path} holds a {found.task} run, not a {asked.task} run")
        stored = {name: field.default for name, field in kind.model_fields.items()} | found.settings
        # The batch's parts change the result no more than the number of processes does, and how
        # the files were read shows in the data's hashes.
        changes = [
            f"{name} was {stored[name]!r} and is now {value!r}"
            for name, value in asked.settings.items()
            if stored[name] != value and name not in ("accumulate", *kind.for_reading)
        ]
        if (found.init and found.init.sha256) != (asked.init and asked.init.sha256):
            changes.append(f"it started from {found.init.paths if found.init else 'new weights'}")
        changes += [
            f"the plugin of {name!r} has changed"
            for name, source in asked.plugins.items()
            if found.plugins.get(name, source).sha256 != source.sha256
        ]
        changes += ["the training data differ"] * (found.train.sha256 != asked.train.sha256)
        changes += ["the test data differ"] * (found.test.sha256 != asked.test.sha256)
        if found.preparation.get("tokenizer") != asked.preparation.get("tokenizer"):
            changes.append("the tokenizer differs")
        if changes:
            raise InputError(f"{self.path} holds another run: {'; '.join(changes)}")

    def description(self) -> Description:
        if not self.has(RUN):
            raise InputError(f"{self.path} is not a run folder: it has no {RUN}")
        fields = self._json(RUN)
        if fields.get("format") != FORMAT:
            raise InputError(f"{self.path / RUN} was not written by arrayattn")
        if fields.get("version") not in (1, 2, VERSION):
            raise InputError(
                f"{self.path / RUN} has format version {fields.get('version')!r}, "
                f"and this arrayattn reads versions 1 to {VERSION}"
            )
        if fields["version"] == 1:
            fields = _from_version_1(fields)
        try:
            description = checked(Description, fields)
        except InputError as error:
            raise InputError(f"{self.path / RUN} is damaged: {error}") from None
        if description.preparation.get("tokenizer"):
            description.preparation["tokenizer"] = self._text(TOKENIZER)
        return description

    def metrics(self) -> dict[str, Any] | None:
        """None until the run has finished."""
        if not self.has(METRICS):
            return None
        metrics = self._json(METRICS)
        if not {"task", "parameters", "train_seconds"} <= metrics.keys():
            raise InputError(f"{self.path / METRICS} was not written by arrayattn")
        return metrics

    def save_checkpoint(self, tensors: dict[str, Tensor]) -> None:
        self.write(CHECKPOINT, safetensors.torch.save(tensors, self._stamp(tensors)))

    def checkpoint(self) -> dict[str, Tensor]:
        path = self.path / CHECKPOINT
        if not path.is_file():
            raise InputError(f"{self.path} has no {CHECKPOINT}")
        try:
            with (
                needs_memory(f"reading {path}", "use a larger machine"),
                # Not "pt", which opens the file twice: a running training may replace it between.
                safetensors.safe_open(path, "numpy") as file,
            ):
                stamp = file.metadata() or {}
                tensors = {name: torch.from_numpy(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, TypeError, AttributeError) as error:  # or odd dtypes
            raise InputError(
                f"{path} is damaged: it is truncated or is not a safetensors file: {error}"
            ) from None
        if stamp.get("format") != FORMAT:
            raise InputError(f"{path} is damaged, or was not written by arrayattn")
        unchecked = stamp.get("version") == "1" and self.description().version == 1
        expected = self._version_1_stamp() if unchecked else self._stamp(tensors)
        if stamp.get("run") != expected["run"]:
            raise InputError(
                f"{path} belongs to another run than the {RUN} beside it, "
                "or one of the run's files is damaged"
            )
        if stamp != expected:
            raise InputError(f"{path} is damaged: its contents do not match its checksum")
        return tensors

    def _stamp(self, tensors: dict[str, Tensor]) -> dict[str, str]:
        """Hashes of the tensors, and of all else that decides results. Files may move."""
        found = self.description()
        sources = {"train": found.train, "test": found.test, "init": found.init}
        sources |= {f"plugin {name}": source for name, source in found.plugins.items()}
        contents = {name: source.sha256 for name, source in sources.items() if source}
        decisive = [found.task, found.settings, found.preparation, contents]
        run = _json_digest(decisive + [found.positions] * (found.positions is not None))
        version = max(found.version, 2)  # the first with a checksum
        return {"format": FORMAT, "version": str(version), "run": run, "sha256": digest(tensors)}

    def _version_1_stamp(self) -> dict[str, str]:
        found = self.description()
        run = _json_digest([found.settings, found.train.sha256])
        return {"format": FORMAT, "version": "1", "run": run}

    def _text(self, name: str) -> str:
        try:
            return (self.path / name).read_bytes().decode("utf-8-sig")
        except (FileNotFoundError, IsADirectoryError, UnicodeDecodeError) as error:
            raise InputError(f"{self.path / name} cannot be read: {error}") from None

    def _json(self, name: str) -> dict[str, Any]:
        text = self._text(name)
        try:
            fields = json.loads(text)
            as_json(fields)  # refuses NaN and infinity, which Python reads though JSON has neither
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.path / name} is truncated or is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise InputError(f"{self.path / name} was not written by arrayattn")
        return fields
