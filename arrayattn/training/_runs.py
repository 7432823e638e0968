"""A run from start to finish: read, prepare, train, evaluate and save."""

import math
from contextlib import ExitStack
from typing import Any, Generic, TypeVar, cast

from arrayattn.training._checkpoints import restore, state_of
from arrayattn.training._datasets import Dataset
from arrayattn.training._devices import World, pick_device
from arrayattn.training._errors import InputError, TrainingError, needs_memory
from arrayattn.training._folders import (
    CHECKPOINT,
    LOSS_PLOT,
    LOSS_TABLE,
    METRICS,
    PREDICTION_PLOT,
    RUN,
    Description,
    Folder,
    RunFolder,
    Source,
    as_json,
)
from arrayattn.training._loading import stored_positions
from arrayattn.training._loop import Trainer
from arrayattn.training._model import AnyModel, Metrics, reading
from arrayattn.training._plots import loss_plot
from arrayattn.training._reports import as_csv, progress_bar
from arrayattn.training._settings import Settings, checked
from arrayattn.training._setups import Setup

M = TypeVar("M", bound=AnyModel)


class Run(Generic[M]):
    """Building one checks the settings and all of the data, and writes nothing."""

    @classmethod
    def of(cls, task: type[M], train: Any, test: Any, options: dict[str, Any]) -> "Run[M]":
        setup = Setup.of(task, options)
        dataset, settings = setup.read(train, test), setup.settings()
        if dataset.test is not None and (unused := sorted({"test_share", "fold"} & set(options))):
            raise InputError(f"{' and '.join(unused)} cannot apply when there is test data")
        setup.warn_of_idle_plugins([settings.attention])
        return cls(setup, dataset, settings)

    def __init__(
        self, setup: Setup, dataset: Dataset, settings: Settings, folded: bool = False
    ) -> None:
        task, runtime, start = cast(type[M], setup.task), setup.runtime, setup.start
        self.setup, self.dataset, self.settings, self.runtime = setup, dataset, settings, runtime
        self.title = f"{settings.attention}, seed {settings.seed}"
        self.title += f", fold {settings.fold}" if folded or settings.fold else ""
        device = pick_device(runtime.device)
        self.world = World.join(device)
        with reading():
            self.train, self.test = dataset.split(settings)
            fitted, held = self.train, None
            if settings.validation:
                fitted, held = self.train.split(settings.validation)
            preparation = task._prepare(settings, fitted, start and start.model.preparation)
        self.model = model = task(settings, preparation, runtime.impl, setup.plugins.layers)
        if start:
            start.give_weights(model)
        with reading():
            examples = model._examples(fitted)
            model._check(self.test, settings)
            validation = None if held is None else model._examples(held)
        with needs_memory("starting", "make the model, the batch or the examples smaller"):
            model.network.to(device)
            self.trainer = Trainer(model, examples, validation, self.world)
            first = self.trainer.batch(0).inputs.rows(slice(1))
            # A first forward pass also shows what only the call itself can refuse.
            try:
                with self.trainer.autocast():
                    self.paths = model.network.paths(first)
            except ValueError as error:
                raise InputError(f"{settings.attention}: {error}") from error
        self._saved = 0  # the step of the folder's checkpoint

    def finish(self, out: Folder | None, *, resume: bool = False) -> M:
        """Train and evaluate, or do whichever of the two the folder still lacks."""
        if resume and out is None:
            raise InputError("resume needs the run's folder, out")
        world, folder = self.world, None if out is None else RunFolder(out)
        with ExitStack() as stack:
            metrics = None
            if folder:
                world.on_first(lambda: stack.enter_context(folder.locked()))
                world.on_first(
                    lambda: folder.begin(self.description(), type(self.settings), resume=resume)
                )
                self.model.network.positions = world.on_first(lambda: self.positions_in(folder))
                metrics = world.on_first(folder.metrics)
                if metrics is not None or world.on_first(lambda: folder.has(CHECKPOINT)):
                    self._restore(folder)
            try:
                if metrics is None:
                    self._fit(folder)
                if best := world.on_first(lambda: self.trainer.best):
                    self.model.network.load_state_dict(best)
                self.model.metrics = metrics or world.on_first(lambda: self._conclude(folder))
            except (KeyboardInterrupt, OSError, MemoryError) as error:
                if folder:
                    error.add_note(f"adding --resume continues the run from step {self._saved}")
                raise
        return self.model

    def positions_in(self, folder: RunFolder) -> str:
        """Those added to the input there. A run that has begun keeps its own."""
        if not folder.has(RUN):
            return self.model.network.positions
        return stored_positions(folder.description(), self.model)

    def description(self) -> Description:
        used = {mechanism.name for mechanism in self.model.network.mechanisms}
        return Description(
            task=self.model.task,
            settings=self.settings.model_dump(mode="json"),
            positions=cast(Any, self.model.network.positions),
            preparation=self.model.preparation.model_dump(mode="json"),
            train=Source(paths=self.dataset.train_paths, sha256=self.train.digest()),
            test=Source(paths=self.dataset.test_paths, sha256=self.test.digest()),
            init=self.setup.start.source if self.setup.start else None,
            plugins={name: x for name, x in self.setup.plugins.sources.items() if name in used},
        )

    def _restore(self, folder: RunFolder) -> None:
        tensors = self.world.on_first(folder.checkpoint)
        stored = self.world.on_first(folder.description).preparation
        try:
            restore(self.trainer, tensors)
            # The one that `load` gives. An earlier release may have found another season.
            self.model.preparation = checked(self.model._preparation_type, stored)
        except InputError as error:
            raise InputError(f"the checkpoint in {folder.path} is damaged: {error}") from None
        self._saved = self.trainer.done

    def _fit(self, folder: RunFolder | None) -> None:
        trainer = self.trainer

        def save() -> None:
            if folder:
                with needs_memory("saving a checkpoint", "make the model smaller"):
                    self.world.on_first(lambda: folder.save_checkpoint(state_of(trainer)))
                self._saved = trainer.done

        def after_step() -> None:
            update(trainer.done, f"loss {trainer.losses[: trainer.done, 0][-20:].mean():.3f}")
            if trainer.done % self.runtime.checkpoint_every == 0 or trainer.done == trainer.steps:
                save()

        show = self.runtime.progress and self.world.rank == 0
        if trainer.done == 0:
            save()
        try:
            with progress_bar(self.title, trainer.done, trainer.steps, show=show) as update:
                trainer.run(after_step)
        except TrainingError as error:
            kept = f"; {folder.path} keeps the checkpoint of step {self._saved}" if folder else ""
            raise TrainingError(f"{error}{kept}. A lower learning rate may help") from None

    def _conclude(self, folder: RunFolder | None) -> Metrics:
        trainer, settings = self.trainer, self.settings
        metrics = {"task": self.model.task, "attention": settings.attention, "seed": settings.seed}
        metrics |= self.model.evaluate(self.test)
        metrics["train_loss"] = trainer.losses[-math.ceil(trainer.steps / 20) :, 0].mean().item()
        if trainer.best_step:
            metrics["validation_loss"] = trainer.losses[trainer.best_step - 1, 1].item()
            metrics["best_step"] = trainer.best_step
        metrics |= {
            "positions": self.model.network.positions,
            "steps": trainer.steps,
            "parameters": sum(p.numel() for p in self.model.network.parameters()),
            "train_seconds": round(trainer.seconds, 3),
            **trainer.costs(),
            "device": self.model.network.device.type,
            "paths": self.paths,
        }
        if folder:
            rows = (
                [step, *(None if math.isnan(loss) else float(f"{loss:.6g}") for loss in losses)]
                for step, losses in enumerate(trainer.losses.tolist(), 1)
            )
            folder.write(LOSS_TABLE, as_csv(["step", "training", "validation"], rows))
            title = f"{self.model.task}: {self.title}"
            folder.write(LOSS_PLOT, loss_plot(trainer.losses.numpy(), title))
            if plot := self.model._plot(self.test, title):
                folder.write(PREDICTION_PLOT, plot)
            folder.write(METRICS, as_json(metrics))  # last: it marks the end
        return metrics
