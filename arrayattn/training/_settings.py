"""What a run is made from. Each field is a Python keyword and a command-line option."""

import os
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from arrayattn.training._errors import InputError

R = TypeVar("R", bound="Record")

MAX_STEPS = 10**8


def _as_text(value: Any) -> Any:
    """A path, or the number that heads a DataFrame's column."""
    if isinstance(value, list | tuple):
        return list(map(_as_text, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if type(value) is int else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value := _as_text(value), str) else value


def _as_one(value: Any) -> Any:
    return value[0] if isinstance(value := _as_text(value), list) and len(value) == 1 else value


_Names = Annotated[list[str], Field(min_length=1)]
Text = Annotated[str | None, BeforeValidator(_as_text)]
Column = Annotated[str | _Names | None, BeforeValidator(_as_one)]  # one name, or a few
Columns = Annotated[_Names | None, BeforeValidator(_as_list)]


class Record(BaseModel):
    """Checked, frozen fields that go to JSON and back."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def checked(kind: type[R], fields: object) -> R:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, problem['loc'])) or 'fields'}: "
            + (
                "there is no such option"
                if problem["type"] == "extra_forbidden"
                else f"{problem['msg'].lower()}, got {problem['input']!r:.60}"
            )
            for problem in error.errors()
        ]
        raise InputError("; ".join(problems)) from None


class Runtime(Record):
    """How a run is carried out. These may change when it resumes, and the files may move."""

    init: Text = Field(None, description="a run whose weights and settings to start from")
    plugin: Annotated[list[str] | None, BeforeValidator(_as_list)] = Field(
        None, description="a Python file that defines more attention layers; it is run"
    )
    device: str = Field("auto", description="auto (CUDA if present, else CPU), cpu, cuda[:N], mps")
    impl: Literal["auto", "fused", "portable"] = Field("auto", description="attention's code path")
    checkpoint_every: int = Field(200, ge=1, description="steps between checkpoints")
    progress: bool = Field(False, description="show a progress bar")
    describe: bool | None = Field(None, description="print what was read, if not as `progress`")


class Settings(Record):
    """What all tasks share. A task adds fields, and changes defaults through `defaults`."""

    defaults: ClassVar[dict[str, Any]] = {}
    paper: ClassVar[dict[str, Any]] = {}  # the preset with a paper's full model size
    for_evaluation: ClassVar[tuple[str, ...]] = ()  # may change after training
    for_prediction: ClassVar[tuple[str, ...]] = ()  # those of them that apply to predictions too
    for_reading: ClassVar[tuple[str, ...]] = ()  # likewise, to suit another file
    for_files: ClassVar[tuple[str, ...]] = ()  # also need a file, but are fixed by training
    # A run to start from settles these.
    fixed_by_init: ClassVar[tuple[str, ...]] = (
        "layers",
        "width",
        "heads",
        "expansion",
        "head_width",
    )

    attention: str = Field("softmax", description="NAME[:OPTION=VALUE,...], with / between layers")
    seed: int = Field(0, ge=0, lt=2**63, description="for weights, batches and dropout")

    layers: int = Field(2, ge=1, le=256, description="Transformer blocks")
    width: int = Field(64, ge=2, le=16_384, description="model width")
    heads: int = Field(4, ge=1, le=256, description="attention heads")
    head_width: int | None = Field(None, ge=1, le=1024, description="if not width / heads")
    expansion: int = Field(4, ge=1, le=16, description="feed-forward width / model width")
    dropout: float = Field(0.0, ge=0, lt=1, description="on the embedding and on each branch")
    positions: Literal["auto", "sinusoidal", "learned", "none"] = Field(
        "sinusoidal",
        description="added to the input; auto is sinusoidal unless a layer knows positions",
    )

    steps: int | None = Field(1000, ge=1, le=MAX_STEPS, description="optimiser steps")
    epochs: float | None = Field(None, gt=0, description="passes over the data, in place of steps")
    batch: int = Field(16, ge=1, le=2**20, description="examples a step, over all processes")
    accumulate: int = Field(1, ge=1, description="parts that a process cuts its examples into")
    optimiser: Literal["adamw", "radam"] = Field("adamw", description="the update rule")
    learning_rate: float = Field(1e-3, gt=0, description="the schedule's peak")
    schedule: Literal["one-cycle", "constant"] = Field(
        "one-cycle", description="one-cycle rises for a tenth of the steps, then falls as a cosine"
    )
    weight_decay: float = Field(0.01, ge=0, description="decoupled, on weight matrices only")
    clip: float = Field(1.0, gt=0, description="largest norm of the whole gradient")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="of matrix products; auto is 16 bits on a GPU and float32 on a CPU"
    )

    validation: float = Field(
        0.0, ge=0, lt=1, description="share of the training data that picks the best weights"
    )
    test_share: float = Field(0.2, gt=0, lt=1, description="held out when there is no test data")
    fold: int = Field(0, ge=0, description="which share to hold out, counted from the end")

    @classmethod
    def build(cls, preset: str | None = None, **options: Any) -> Self:
        return cls.build_on({}, preset, **options)

    @classmethod
    def build_on(
        cls, inherited: dict[str, Any], /, preset: str | None = None, **options: Any
    ) -> Self:
        """Options override the preset, which overrides the settings of a run to start from."""
        if preset is not None and (preset != "paper" or not cls.paper):
            raise InputError(
                f"there is no preset {preset!r}; "
                + ("the one preset is 'paper'" if cls.paper else "this task has none")
            )
        fields: dict[str, Any] = {}
        for layer in (cls.defaults, inherited, cls.paper if preset else {}, options):
            if layer.get("steps") is not None or layer.get("epochs") is not None:
                fields |= {"steps": None, "epochs": None}
            fields |= layer
        settings = checked(cls, fields)
        if (settings.steps is None) == (settings.epochs is None):
            raise InputError("give either steps or epochs")
        return settings

    def refuse(self, what: str, *names: str) -> None:
        """No option is ignored: those named must be unset, since they mean nothing for `what`."""
        if given := [name for name in names if getattr(self, name)]:
            raise InputError(f"{', '.join(given)} cannot apply to {what}")

    def after_training(self, **options: Any) -> Self:
        allowed = self.for_evaluation + self.for_reading
        if fixed := sorted(set(options) - set(allowed)):
            raise InputError(
                f"{', '.join(fixed)}: not an option of this trained model, "
                f"which takes {', '.join(allowed)}"
            )
        return checked(type(self), self.model_dump() | options)
