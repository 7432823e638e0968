"""From a run folder back to its model and its test data."""

import warnings
from typing import Any

from arrayattn.layers._migration import knew_positions
from arrayattn.training._attention import Plugins
from arrayattn.training._checkpoints import check_tensors, under
from arrayattn.training._data import Data, listing
from arrayattn.training._devices import pick_device
from arrayattn.training._errors import InputError, needs_memory
from arrayattn.training._folders import Description, Folder, RunFolder
from arrayattn.training._model import AnyModel, reading
from arrayattn.training._network import positions_to_add
from arrayattn.training._settings import Runtime, checked
from arrayattn.training._tasks import task_named


def load(folder: Folder, *, device: str = "auto", impl: str = "auto", plugin: Any = None) -> Any:
    """The model of a run folder, with its normalisation, labels and time scale.

    An unfinished run gives its last checkpoint's model, whose `metrics` are empty. A run with a
    layer of your own needs `plugin`: the path of the file that defines it, or a list of paths.
    """
    runtime = checked(Runtime, {"device": device, "impl": impl, "plugin": plugin})
    run = RunFolder(folder)
    description, tensors = run.description(), run.checkpoint()
    task = task_named(description.task)
    plugins = Plugins.read(runtime.plugin or [])
    plugins.require(description.plugins, run.path)
    changed = [k for k, x in description.plugins.items() if x.sha256 != plugins.sources[k].sha256]
    if changed:
        warnings.warn(f"the plugin of {changed[0]!r} has changed since {run.path}", stacklevel=2)
    try:
        settings = checked(task._settings_type, description.settings)
        preparation = checked(task._preparation_type, description.preparation)
        model = task(settings, preparation, impl, plugins.layers)
        weights = under("best", tensors) or under("weights", tensors)
        check_tensors(weights, model.network.state_dict())
    except InputError as error:
        fault = "does not fit its changed plugin" if changed else "is damaged"
        raise InputError(f"the run in {run.path} {fault}: {error}") from error
    model.network.positions = stored_positions(description, model)
    model.network.load_state_dict(weights)
    with needs_memory("loading the model", "choose another device"):
        model.network.to(pick_device(runtime.device))
    model.metrics = run.metrics() or {}
    return model


def stored_positions(description: Description, model: AnyModel) -> str:
    """Those that a run was trained with, whatever its layers' classes say today."""
    known = (knew_positions(mechanism.choice.layer) for mechanism in model.network.mechanisms)
    return description.positions or positions_to_add(model.settings, known)


def own_test_data(folder: Folder, model: AnyModel, **options: Any) -> Data:
    """The data that a run was tested on, read again under those `options` that are for reading."""
    source = RunFolder(folder).description().test
    given = {name: x for name, x in options.items() if name in model.settings.for_reading}
    settings = model.settings.after_training(**given)
    with reading():
        parts = model._read(source.paths or None, settings, model.preparation)
    test: Data = parts[-1]
    if test.digest() != source.sha256:
        test = parts[0].split(model.settings.test_share, model.settings.fold)[1]
    if test.digest() != source.sha256:
        change = f"{listing(source.paths)} has changed, or is not read as it was in training"
        cause = change if source.paths else "the run was given arrays"
        raise InputError(f"{cause}, so name a file to use")
    return test
