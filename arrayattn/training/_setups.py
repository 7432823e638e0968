"""All that a run is made from: settings, data, users' layers, and perhaps a run to start from."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from arrayattn._support.terminal import printable
from arrayattn.training._attention import Plugins
from arrayattn.training._datasets import Dataset, refuse_idle_options
from arrayattn.training._devices import is_first_process
from arrayattn.training._errors import InputError
from arrayattn.training._folders import Description, RunFolder, Source, digest
from arrayattn.training._loading import load
from arrayattn.training._model import AnyModel
from arrayattn.training._settings import Runtime, Settings, checked


class Start(NamedTuple):
    """The trained run that `init` names."""

    model: AnyModel
    description: Description
    source: Source

    @classmethod
    def read(cls, task: type[AnyModel], runtime: Runtime) -> "Start":
        folder = RunFolder(runtime.init or "")
        model = load(folder.path, device="cpu", plugin=runtime.plugin)
        if model.task != task.task:
            raise InputError(f"{folder.path} holds a {model.task} run, not a {task.task} run")
        source = Source(
            paths=[str(folder.path.resolve())], sha256=digest(model.network.state_dict())
        )
        return cls(model, folder.description(), source)

    def own_data(self, test: Any) -> tuple[Any, Any]:
        """The paths of its training and test data, unless there is other test data."""
        train, tested = self.description.train.paths, self.description.test.paths
        return train or None, (tested or None) if test is None and tested != train else test

    def give_weights(self, model: AnyModel) -> None:
        """The first and last layers start afresh if the data no longer suits them."""
        old, new = self.model.settings.model_dump(), model.settings.model_dump()
        if changed := [f"{x} {old[x]!r}" for x in model.settings.fixed_by_init if old[x] != new[x]]:
            raise InputError(f"the run to start from has {' and '.join(changed)}, which must stay")
        classes = ([m.choice.layer for m in x.network.mechanisms] for x in (self.model, model))
        if old["positions"] == new["positions"] and next(classes) == next(classes):
            model.network.positions = self.model.network.positions
        trained, weights = self.model.network.state_dict(), model.network.state_dict()
        fresh = model._unsuited_parts(self.model)
        for name in sorted(trained.keys() | weights.keys()):
            if (
                name in weights
                and name in trained
                and _fits(name, trained[name], weights[name], model)
            ):
                continue
            if name.startswith("blocks."):
                raise InputError(
                    f"{model.settings.attention} does not fit the weights of the run to start "
                    f"from, which has {self.model.settings.attention}: {name} differs"
                )
            fresh.add(name.split(".")[0])
        with torch.no_grad():
            for name, weight in weights.items():
                if name.split(".")[0] not in fresh:
                    weight[: len(trained[name]) if weight.ndim else None] = trained[name]
        if fresh:
            parts = " and ".join(sorted(fresh)).replace("_", " ")
            warnings.warn(
                f"the trained {parts} cannot suit this run, and starts afresh", stacklevel=2
            )


def _fits(name: str, trained: Tensor, weight: Tensor, model: AnyModel) -> bool:
    grown = name == "embedding.weight" and model.network.layout.tokens  # new words come last
    return trained.shape[grown:] == weight.shape[grown:] and trained.numel() <= weight.numel()


class Setup(NamedTuple):
    task: type[AnyModel]
    options: dict[str, Any]  # those of the settings that were given
    runtime: Runtime
    plugins: Plugins
    start: Start | None

    @classmethod
    def of(cls, task: type[AnyModel], options: dict[str, Any]) -> "Setup":
        runtime = checked(Runtime, {k: x for k, x in options.items() if k in Runtime.model_fields})
        others = {name: x for name, x in options.items() if name not in Runtime.model_fields}
        plugins = Plugins.read(runtime.plugin or [])
        return cls(
            task, others, runtime, plugins, Start.read(task, runtime) if runtime.init else None
        )

    def settings(self, **changes: Any) -> Settings:
        inherited = self.start.model.settings.model_dump() if self.start else {}
        settings: Settings = self.task._settings_type.build_on(inherited, **self.options | changes)
        return settings

    def read(self, train: Any, test: Any) -> Dataset:
        """Without data of its own, a run that starts from another takes that one's."""
        settings, start = self.settings(), self.start
        if inherited := start is not None and train is None:
            train, test = start.own_data(test)
        refuse_idle_options([train, test], settings, self.options)
        dataset = Dataset.read(self.task, train, test, settings)
        if start and inherited and train is None:
            embedded = dataset.split(start.model.settings)[0]
            if embedded.digest() != start.description.train.sha256:
                raise InputError("the run to start from was given arrays, so give the data again")
        if self.describes:
            print("\n".join(map(printable, dataset.summary().split("\n"))), flush=True)
        return dataset

    @property
    def describes(self) -> bool:
        shown = self.runtime.progress if self.runtime.describe is None else self.runtime.describe
        return shown and is_first_process()

    def warn_of_idle_plugins(self, attentions: list[str]) -> None:
        used = {entry.partition(":")[0].strip() for x in attentions for entry in x.split("/")}
        if self.plugins.sources and not used & self.plugins.sources.keys():
            names = ", ".join(self.plugins.sources)
            warnings.warn(f"--attention names none of the plugin's layers: {names}", stacklevel=2)
