"""Loss curves and comparisons. They use no pyplot, so no window and no state."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure

from arrayattn._support.terminal import printable
from arrayattn.training._data import Array

# By mechanism, then by metric or length: one value for each run.
Scores = Mapping[str, Mapping[str, Sequence[float]]]

FORMATS = ("png", "pdf", "svg")

_MAX_COLUMNS = 4
_MARKERS = "osD^vPX"  # beside the colours, for print in grey


def loss_plot(losses: Array, title: str) -> bytes:
    """`losses` has a row for each step: the training loss, and the validation loss or NaN."""
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    steps = np.arange(1, len(losses) + 1)
    axes.plot(steps, losses[:, 0], color="C0", alpha=0.25, linewidth=0.7)
    axes.plot(*_smoothed(losses), color="C0", label="training")
    if np.isfinite(losses[:, 1]).any():
        axes.plot(*_validated(losses), "o-", color="C1", ms=4, label="validation")
    axes.set(xlabel="step", ylabel="loss", title=_plain(title))
    axes.legend(frameon=False)
    return rendered(figure)


class Panel(NamedTuple):
    name: str
    times: Array
    truth: Array
    forecast: Array  # of the last rows


def forecast_plot(panels: Sequence[Panel], horizon: int, title: str) -> bytes:
    figure = Figure(figsize=(8, 1 + 1.8 * len(panels)), layout="constrained")
    column = figure.subplots(len(panels), squeeze=False)[:, 0]
    for axes, (name, times, truth, forecast) in zip(column, panels, strict=True):
        axes.plot(times, truth, ".-", color="0.35", ms=3, linewidth=0.8, label="truth")
        times = times[-len(forecast) :]
        # One line for each origin, unless each is a single point.
        starts = np.arange(horizon, len(forecast), horizon)[: None if horizon > 1 else 0]
        broken = np.insert(times, starts, times[starts]), np.insert(forecast, starts, np.nan)
        axes.plot(*broken, color="C1", label=f"forecast, {horizon} at a time")
        axes.set_title(_plain(name), fontsize="medium", loc="left")
        if times.dtype.kind == "M":
            dates = ConciseDateFormatter(axes.xaxis.get_major_locator())  # type: ignore[no-untyped-call]
            axes.xaxis.set_major_formatter(dates)
    figure.legend(
        *column[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.suptitle(_plain(title))
    return rendered(figure)


def length_plot(scores: Scores, title: str) -> bytes:
    return rendered(lines_figure(scores, title, "tokens of context", "held-out bits per byte"))


def lines_figure(scores: Scores, title: str, xlabel: str, ylabel: str) -> Figure:
    """A line for each mechanism, through its runs' means at each length or the like."""
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for index, (mechanism, by_key) in enumerate(scores.items()):
        keys, runs = list(map(int, by_key)), np.array(list(by_key.values())).T
        style = f"{_MARKERS[index % len(_MARKERS)]}-C{index % 10}"
        axes.errorbar(keys, runs.mean(0), _spread(runs), fmt=style, ms=4, capsize=3)[0].set_label(
            _plain(mechanism)
        )
    axes.set_xscale("log", base=2)
    axes.set_xticks(keys, list(map(str, keys)), rotation=45 if len(keys) > 12 else 0)
    axes.minorticks_off()
    axes.set(xlabel=xlabel, ylabel=ylabel, title=_plain(title))
    axes.legend(frameon=False)
    return figure


def curves_figure(losses: Mapping[str, Sequence[Array]], title: str) -> Figure:
    """Each mechanism's mean loss by step, in a band of its runs' standard deviation."""
    panels = {"training loss": _smoothed}
    if all(np.isfinite(run[:, 1]).any() for runs in losses.values() for run in runs):
        panels["validation loss"] = _validated
    figure = Figure(figsize=(2.4 + 4 * len(panels), 4), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (label, points) in zip(row, panels.items(), strict=True):
        for mechanism, runs in losses.items():
            steps = points(min(runs, key=len))[0]  # folds may differ in their steps
            values = np.array([np.interp(steps, *points(run)) for run in runs])
            (line,) = axes.plot(steps, mean := values.mean(0), label=_plain(mechanism))
            if (spread := _spread(values)) is not None:
                band = mean - spread, mean + spread
                axes.fill_between(steps, *band, color=line.get_color(), alpha=0.2, linewidth=0)
        axes.set(xlabel="step", ylabel=label)
    row[0].legend(frameon=False)
    figure.suptitle(_plain(title))
    return figure


def _smoothed(losses: Array) -> tuple[Array, Array]:
    """The steps, and a running mean of the training loss, at about a thousand points at most."""
    window, stride = max(1, len(losses) // 50), max(1, len(losses) // 1000)
    smooth = np.convolve(losses[:, 0], np.ones(window) / window, "valid")
    return (np.arange(len(smooth)) + (window + 1) / 2)[::stride], smooth[::stride]


def _validated(losses: Array) -> tuple[Array, Array]:
    measured = np.flatnonzero(np.isfinite(losses[:, 1]))
    return measured + 1, losses[measured, 1]


def _spread(runs: Any) -> Array | None:
    return np.std(runs, axis=0, ddof=1) if len(runs) > 1 else None


def scores_figure(scores: Scores, title: str) -> Figure:
    """A panel for each metric, with a dot for each run, and their mean and standard deviation."""
    metrics = list(next(iter(scores.values())))
    columns = min(len(metrics), _MAX_COLUMNS)
    rows = math.ceil(len(metrics) / columns)
    size = (3 + 2.3 * columns, 0.8 + rows * (0.7 + 0.25 * len(scores)))
    figure = Figure(figsize=size, layout="constrained")
    panels: list[Axes] = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
    while len(panels) > len(metrics):
        panels.pop().remove()
    for axes, metric in zip(panels, metrics, strict=True):
        for row, by_metric in enumerate(scores.values()):
            if runs := by_metric.get(metric):
                axes.plot(runs, [row] * len(runs), "o", color=f"C{row}", alpha=0.5)
                axes.errorbar(np.mean(runs), row, xerr=_spread(runs), fmt="|k", ms=14, capsize=3)
        axes.set_yticks(range(len(scores)), list(map(_plain, scores)))
        axes.set_ylim(len(scores) - 0.5, -0.5)
        axes.set_title(_plain(metric), fontsize="medium", loc="left")
    figure.suptitle(_plain(title))
    return figure


def _plain(text: str) -> str:
    return "\n".join(map(printable, text.split("\n"))).replace("$", r"\$")


def rendered(figure: Figure, kind: str = "png") -> bytes:
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    file = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # publishers refuse the default, Type 3
        figure.savefig(file, format=kind, dpi=130)
    return file.getvalue()
