"""Several mechanisms on the same data, seeds and folds, each run in a folder of its own."""

import math
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import groupby, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from arrayattn._support.optional import require
from arrayattn._support.terminal import printable
from arrayattn.layers._choices import by_layer
from arrayattn.training._data import listing
from arrayattn.training._devices import is_first_process
from arrayattn.training._errors import InputError, TrainingError
from arrayattn.training._figures import Outcome, comparison_figures
from arrayattn.training._folders import METRICS, Folder, RunFolder, write_atomically
from arrayattn.training._model import AnyModel
from arrayattn.training._plots import FORMATS, rendered
from arrayattn.training._reports import as_csv
from arrayattn.training._runs import Run
from arrayattn.training._setups import Setup
from arrayattn.training._summary import (
    ComparisonRow,
    comparison_rows,
    comparison_table,
    numbers_of,
    shared_scores,
)
from arrayattn.training._tasks import task_named

TABLE, RATES = "comparison.csv", "learning_rates.csv"

_REPEATS = 3
_VALIDATION = 0.1  # the share that chooses a learning rate, unless one is given


class _Trial(NamedTuple):
    attention: str
    seed: int
    split: str
    rate: float | None = None  # one of several to choose from

    def folder(self, out: Folder) -> Path:
        rate = f"rate{self.rate}" if self.rate else ""
        return Path(out, folder_name(self.attention), rate, f"seed{self.seed}{self.split}")


def compare(
    task: str,
    train: Any = None,
    test: Any = None,
    *,
    out: Folder,
    attention: Sequence[str] | None = None,
    seeds: Sequence[int] | None = None,
    folds: int | None = None,
    learning_rates: Sequence[float] | None = None,
    figures: str | Sequence[str] | None = None,
    **options: Any,
) -> list[ComparisonRow]:
    """Train each mechanism with each seed on each fold, in a folder of its own under `out`.

    With neither `seeds` nor `folds` there are three seeds, or three folds if there is no test
    data. Finished runs are skipped and unfinished ones resume. `options` are those of training.

    Args:
        learning_rates: in each fold, each mechanism tries these with the first seed, and keeps the
            one with the lowest validation loss.
        figures: "pdf", "svg" or both, beside PNG.
    """
    require("scipy.special", extra="train")  # now, and not once the runs are over
    model_type, rates = task_named(task), list(learning_rates or [])
    formats = ["png", *([figures] if isinstance(figures, str) else figures or [])]
    if unknown := [kind for kind in formats if kind not in FORMATS]:
        raise InputError(f"figures come as {', '.join(FORMATS)}, not {unknown[0]!r}")
    if rates and ("learning_rate" in options or options.get("validation") == 0):
        raise InputError("learning_rates takes the place of learning_rate, and needs validation")
    options = {"validation": _VALIDATION} | options if rates else options
    setup = Setup.of(model_type, options)
    usual = [model_type._baseline[0], *(setup.plugins.sources or model_type._baseline[1:])]
    mechanisms = [attention] if isinstance(attention, str) else list(attention or usual)
    setup.warn_of_idle_plugins(mechanisms)
    if "seed" in options:
        raise InputError("a comparison takes seeds, not seed")
    _check_distinct("attention", map(folder_name, mechanisms))
    _check_distinct("seeds", seeds or [])
    rates = [setup.settings(learning_rate=rate).learning_rate for rate in rates]
    _check_distinct("learning_rates", rates)
    dataset = setup.read(train, test)
    chosen_split = {"test_share", "fold"} & set(options)
    if dataset.test is not None and (folds is not None or chosen_split):
        raise InputError("folds, fold and test_share cannot apply when there is test data")
    if folds is not None and (folds < 2 or chosen_split):
        raise InputError("folds must be at least 2, and takes the place of fold and test_share")
    if folds is None and not seeds and dataset.test is None and not chosen_split:
        folds = _REPEATS
    splits: dict[str, dict[str, Any]] = {"": {}}
    if folds:
        share = 1 / (folds + model_type._splits_in_time)  # whose first part is never tested
        splits = {f"-fold{fold}": {"fold": fold, "test_share": share} for fold in range(folds)}
    seeds = seeds or range(1 if folds else _REPEATS)

    def build(trial: _Trial) -> Run[AnyModel]:
        changes = splits[trial.split] | ({"learning_rate": trial.rate} if trial.rate else {})
        settings = setup.settings(attention=trial.attention, seed=trial.seed, **changes)
        return Run(setup, dataset, settings, folded=bool(folds))

    @cache
    def finish(trial: _Trial) -> Outcome:
        run, folder = build(trial), trial.folder(out)
        run.title += f", rate {trial.rate:g}" if trial.rate else ""
        numbers = numbers_of(run.finish(folder, resume=True).metrics, folder / METRICS)
        return Outcome(numbers, run.trainer.losses.numpy(), run.settings.learning_rate)

    # A slip in a later mechanism, fold or seed should not cost the time of those before it.
    positions = {}
    choices: list[float | None] = [*rates] or [None]
    for mechanism in mechanisms:
        trials = [_Trial(*x) for x in product([mechanism], seeds, splits, choices)]
        positions[mechanism] = _positions(build(trials[0]), [x.folder(out) for x in trials])
    for split in list(splits)[1:]:
        build(_Trial(mechanisms[0], seeds[0], split))
    for seed in seeds:
        setup.settings(seed=seed)

    tried = [_Trial(*x) for x in product(mechanisms, seeds[:1], splits, rates)]
    losses = {trial: _validation_loss(finish, trial) for trial in tried}
    best = _best_rates(losses)
    outcomes: dict[str, list[Outcome]] = {mechanism: [] for mechanism in mechanisms}
    for seed, split, name in product(seeds, splits, mechanisms):
        outcomes[name].append(finish(_Trial(name, seed, split, best.get((name, split)))))

    scores = shared_scores({name: [run.metrics for run in x] for name, x in outcomes.items()})
    rows = comparison_rows(outcomes, scores, len(seeds))
    if is_first_process():
        write_atomically(Path(out, TABLE), comparison_table(rows, positions))
        if rates:
            header = ["attention", "fold", "learning_rate", "validation_loss", "chosen"]
            listed = (
                [name, splits[split].get("fold"), rate, loss, rate == best[name, split]]
                for (name, _, split, rate), loss in losses.items()
            )
            write_atomically(Path(out, RATES), as_csv(header, listed))
        for name, figure in comparison_figures(outcomes, scores, dataset):
            for kind in dict.fromkeys(formats):
                write_atomically(Path(out, f"{name}.{kind}"), rendered(figure, kind))
    return rows


def _validation_loss(finish: Callable[[_Trial], Outcome], trial: _Trial) -> float:
    """The lowest of a run. One that diverges has lost, and the others go on."""
    try:
        losses = finish(trial).losses[:, 1]
    except TrainingError as error:
        warnings.warn(f"{trial.attention} diverged at rate {trial.rate:g}: {error}", stacklevel=2)
        return math.inf
    return float(np.nan_to_num(losses, nan=math.inf, posinf=math.inf).min())


def _best_rates(losses: dict[_Trial, float]) -> dict[tuple[str, str], float | None]:
    """By mechanism and fold: one fold's validation data is another's test data."""
    best = {}
    for (name, split), trials in groupby(losses, lambda x: (x.attention, x.split)):
        winner = min(trials, key=losses.__getitem__)
        if losses[winner] == math.inf:
            raise TrainingError(f"{name} diverged at every learning rate: try lower ones")
        best[name, split] = winner.rate
    return best


def folder_name(attention: str) -> str:
    return re.sub(r"[^\w.=+-]+", "_", attention.replace("/", "+")).strip("._")


def _positions(run: Run[AnyModel], folders: list[Path]) -> str:
    """Those that all of one mechanism's runs add to the input. Says what each layer has."""
    attention = run.settings.attention
    found = {run.positions_in(RunFolder(folder)) for folder in folders}
    if len(found) > 1:
        raise InputError(
            f"the runs of {attention} would differ in their positions, {listing(sorted(found))}, "
            f"since some in {folders[0].parent} began with others: choose another folder with --out"
        )
    (added,) = found
    if run.setup.describes:
        layers = by_layer(
            [
                m.name + ", which knows positions" * m.choice.layer.knows_positions
                for m in run.model.network.mechanisms
            ]
        )
        line = f"{attention}: positions added to the input: {added}; {'; '.join(layers)}"
        print(printable(line), flush=True)
    return added


def _check_distinct(name: str, values: Iterable[object]) -> None:
    listed = list(values)
    if len(set(listed)) < len(listed):
        raise InputError(f"{name} lists the same thing twice: {listed}")
