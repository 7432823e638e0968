"""A run from start to finish: read, prepare, train, evaluate, save; and loading it again."""

import itertools
import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from arrayattn.training import _folders
from arrayattn.training._data import Data
from arrayattn.training._devices import World, pick_device
from arrayattn.training._errors import InputError, TrainingError
from arrayattn.training._folders import Description, RunFolder, Source
from arrayattn.training._loop import Trainer, under
from arrayattn.training._model import Metrics, Model
from arrayattn.training._plots import loss_plot
from arrayattn.training._reports import as_csv, progress_bar
from arrayattn.training._settings import Runtime, Settings, checked
from arrayattn.training._tasks import task_named

AnyModel = Model[Any, Any, Any]
M = TypeVar("M", bound=AnyModel)
Folder = str | os.PathLike[str]


class Dataset(NamedTuple):
    train: Data
    test: Data | None
    train_path: str | None
    test_path: str | None

    @classmethod
    def read(cls, task: type[AnyModel], train: Any, test: Any, settings: Settings) -> "Dataset":
        if train is None and test is not None:
            raise InputError("there is test data but no training data")
        unused = [name for name in settings.for_reading if getattr(settings, name)]
        if unused and not (_path(train) or _path(test)):
            raise InputError(f"{', '.join(unused)}: for reading a file, and there is none")
        first, *others = task._read(train, settings)
        if test is None:
            return cls(first, others[0] if others else None, _path(train), _path(train))
        return cls(first, task._read(test, settings, first)[-1], _path(train), _path(test))

    def split(self, settings: Settings) -> tuple[Data, Data]:
        if self.test is None:
            return self.train.split(settings.test_share, settings.fold)
        return self.train, self.test


def separate(task: type[AnyModel], options: dict[str, Any]) -> tuple[Settings, Runtime]:
    runtime = {name: value for name, value in options.items() if name in Runtime.model_fields}
    others = {name: value for name, value in options.items() if name not in runtime}
    return task.settings_type.build(**others), checked(Runtime, runtime)


def train(
    task: type[M], train: Any, test: Any, out: Folder | None, resume: bool, options: dict[str, Any]
) -> M:
    settings, runtime = separate(task, options)
    if resume and out is None:
        raise InputError("resume needs the run's folder, out")
    dataset = Dataset.read(task, train, test, settings)
    if dataset.test is not None and (unused := sorted({"test_share", "fold"} & set(options))):
        raise InputError(f"{' and '.join(unused)} cannot apply when there is test data")
    return Run(task, dataset, settings, runtime).finish(out, resume=resume)  # type: ignore[return-value]


class Run:
    """Building one checks the settings and all of the data, and writes nothing."""

    def __init__(
        self, task: type[AnyModel], dataset: Dataset, settings: Settings, runtime: Runtime
    ) -> None:
        self.dataset, self.settings, self.runtime = dataset, settings, runtime
        device = pick_device(runtime.device)
        self.world = World.join(device)
        self.train, self.test = dataset.split(settings)
        fitted, held = self.train, None
        if settings.validation:
            fitted, held = self.train.split(settings.validation)
        self.model = model = task(settings, task._prepare(settings, fitted), runtime.impl)
        model.network.to(device)
        examples = model._examples(fitted)
        model._check(self.test, settings)
        validation = None if held is None else model._examples(held)
        self.trainer = Trainer(model, examples, validation, self.world)
        # A first forward pass also shows what only the call itself can refuse.
        try:
            with self.trainer.autocast():
                self.paths = model.network.paths(self.trainer.batch(0).inputs.rows(slice(1)))
        except ValueError as error:
            raise InputError(f"{settings.attention}: {error}") from error

    def finish(self, out: Folder | None, *, resume: bool = False) -> AnyModel:
        """Train and evaluate, or do whichever of the two the folder still lacks."""
        world, folder = self.world, None if out is None else RunFolder(out)
        with ExitStack() as stack:
            metrics = None
            if folder:
                world.on_first(lambda: stack.enter_context(folder.locked()))
                world.on_first(lambda: folder.begin(self.description(), resume=resume))
                metrics = world.on_first(folder.metrics)
                if metrics is not None or world.on_first(lambda: folder.has(_folders.CHECKPOINT)):
                    self._restore(folder)
            if metrics is None:
                self._fit(folder)
            if best := world.on_first(lambda: self.trainer.best):
                self.model.network.load_state_dict(best)
            self.model.metrics = metrics or world.on_first(lambda: self._conclude(folder))
        return self.model

    def description(self) -> Description:
        return Description(
            task=self.model.task,
            settings=self.settings.model_dump(mode="json"),
            preparation=self.model.preparation.model_dump(mode="json"),
            train=Source(path=self.dataset.train_path, sha256=self.train.digest()),
            test=Source(path=self.dataset.test_path, sha256=self.test.digest()),
        )

    def _restore(self, folder: RunFolder) -> None:
        tensors = self.world.on_first(folder.checkpoint)
        try:
            self.trainer.restore(tensors)
        except (KeyError, RuntimeError) as error:
            raise InputError(f"the checkpoint in {folder.path} is damaged: {error}") from error

    def _fit(self, folder: RunFolder | None) -> None:
        trainer, saved = self.trainer, self.trainer.done

        def save() -> None:
            nonlocal saved
            if folder:
                self.world.on_first(lambda: folder.save_checkpoint(trainer.state()))
                saved = trainer.done

        def after_step() -> None:
            update(trainer.done, f"loss {trainer.losses[: trainer.done, 0][-20:].mean():.3f}")
            if trainer.done % self.runtime.checkpoint_every == 0 or trainer.done == trainer.steps:
                save()

        title = f"{self.settings.attention}, seed {self.settings.seed}"
        show = self.runtime.progress and self.world.rank == 0
        if trainer.done == 0:
            save()
        try:
            with progress_bar(title, trainer.done, trainer.steps, show=show) as update:
                trainer.run(after_step)
        except TrainingError as error:
            kept = f"; {folder.path} keeps the checkpoint of step {saved}" if folder else ""
            raise TrainingError(f"{error}{kept}. A lower learning rate may help") from None
        except (KeyboardInterrupt, OSError) as error:
            if folder:
                error.add_note(f"the same command with --resume continues from step {saved}")
            raise

    def _conclude(self, folder: RunFolder | None) -> Metrics:
        trainer, settings = self.trainer, self.settings
        metrics = {"task": self.model.task, "attention": settings.attention, "seed": settings.seed}
        metrics |= self.model.evaluate(self.test)
        metrics["train_loss"] = trainer.losses[-math.ceil(trainer.steps / 20) :, 0].mean().item()
        if trainer.best_step:
            metrics["validation_loss"] = trainer.losses[trainer.best_step - 1, 1].item()
            metrics["best_step"] = trainer.best_step
        metrics |= {
            "steps": trainer.steps,
            "parameters": sum(p.numel() for p in self.model.network.parameters()),
            "train_seconds": round(trainer.seconds, 3),
            "device": self.model.network.device.type,
            "paths": self.paths,
        }
        if folder:
            rows = (
                [step, *(None if math.isnan(loss) else float(f"{loss:.6g}") for loss in losses)]
                for step, losses in enumerate(trainer.losses.tolist(), 1)
            )
            folder.write(_folders.LOSS_TABLE, as_csv(["step", "training", "validation"], rows))
            title = f"{self.model.task}: {settings.attention}, seed {settings.seed}"
            folder.write(_folders.LOSS_PLOT, loss_plot(trainer.losses.numpy(), title))
            folder.write(_folders.METRICS, _folders.as_json(metrics))  # last: it marks the end
        return metrics


def load(folder: Folder, *, device: str = "auto", impl: str = "auto") -> Any:
    """The model of a run folder, with its normalisation, labels and time scale.

    An unfinished run gives its last checkpoint's model, whose `metrics` are empty.
    """
    runtime = checked(Runtime, {"device": device, "impl": impl})
    run = RunFolder(folder)
    description, tensors = run.description(), run.checkpoint()
    task = task_named(description.task)
    try:
        settings = checked(task.settings_type, description.settings)
        model = task(settings, checked(task.preparation_type, description.preparation), impl)
        model.network.load_state_dict(under("best", tensors) or under("weights", tensors))
    except (InputError, RuntimeError) as error:
        raise InputError(f"the run in {run.path} is damaged: {error}") from error
    model.network.to(pick_device(runtime.device))
    model.metrics = run.metrics() or {}
    return model


def own_test_data(folder: Folder, model: AnyModel) -> Data:
    """The data that a run was tested on, read again."""
    source = RunFolder(folder).description().test
    parts = model._read(source.path, model.settings, model.preparation)
    test: Data = parts[-1]
    if test.digest() != source.sha256:
        test = parts[0].split(model.settings.test_share, model.settings.fold)[1]
    if test.digest() != source.sha256:
        change = f"{source.path} has changed" if source.path else "the run was given arrays"
        raise InputError(f"{change}, so name a file to use")
    return test


def training_step(task: str, data: Any = None, **options: Any) -> Callable[[], float]:
    """For timing: a function that takes one optimiser step of a new model, and gives its loss."""
    model_type = task_named(task)
    settings, runtime = separate(model_type, options)
    dataset = Dataset.read(model_type, data, None, settings)
    trainer = Run(model_type, dataset, settings, runtime).trainer
    counter = itertools.count()
    return lambda: trainer.step(next(counter) % trainer.steps)


def _path(source: Any) -> str | None:
    return str(Path(source).resolve()) if isinstance(source, str | os.PathLike) else None
