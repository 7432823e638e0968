"""Pictures of the analysis tools' results, from arrays of any library.

Each function draws on `ax`, or on a new figure without it, and returns the axes. Those that draw
lines take one line or a stack of them, such as (heads, points): index a batch away first.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from arrayattn._routing.dispatch import backend_of
from arrayattn._support.optional import require
from arrayattn.analysis._filters import Curve
from arrayattn.analysis._pca import KernelPCA
from arrayattn.analysis._pursuit import Decomposition
from arrayattn.analysis._rfa import HeadSummary, LagProfile
from arrayattn.analysis._tiles import VisitedTiles
from arrayattn_backends.problems import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "convergence",
    "frequency_response",
    "heads",
    "lag_profile",
    "polynomial",
    "spectrum",
    "tiles",
    "token_similarity",
    "value_similarity",
    "weights",
]

Labels = Sequence[str] | None


def spectrum(pca: KernelPCA, *, labels: Labels = None, ax: "Axes | None" = None) -> "Axes":
    """Each head's eigenvalues as shares of their sum. Those lost in rounding are left out."""
    eigenvalues = _host(pca.eigenvalues)
    eigenvalues = np.where(eigenvalues > 0, eigenvalues, np.nan)
    shares = eigenvalues / np.nansum(eigenvalues, axis=-1, keepdims=True)
    ax = _lines(ax, np.arange(1, shares.shape[-1] + 1), shares, labels, marker=".", markersize=3)
    return _titled(ax, "component", "share of the spectrum", whole_x=True, yscale="log")


def value_similarity(cosine: Array, cka: Array, *, ax: "Axes | None" = None) -> "Axes":
    """One point a head: `matched_cosine` against `linear_cka`. Agreement lies at (1, 1)."""
    ax = _axes(ax)
    ax.scatter(_host(cosine).ravel(), _host(cka).ravel(), s=14, clip_on=False)
    return _titled(ax, "matched cosine", "linear CKA", xlim=(0, 1), ylim=(0, 1))


def convergence(decomposition: Decomposition, *, ax: "Axes | None" = None) -> "Axes":
    """The two quantities that principal component pursuit drives under its tolerance."""
    history = np.array([decomposition.residuals, decomposition.changes])
    labels = ["residual M − L − S", "change in S"]
    ax = _lines(ax, np.arange(1, decomposition.iterations + 1), history, labels)
    return _titled(ax, "iteration", "norm, relative to M", whole_x=True, yscale="log")


def weights(matrix: Array, *, ax: "Axes | None" = None) -> "Axes":
    """One head's (queries, keys) weights: zero is white, positive red and negative blue."""
    table = _host(matrix)
    if table.ndim != 2:
        raise ValueError(f"expected one head's (queries, keys) weights, got shape {table.shape}")
    ax = _axes(ax)
    finite = np.abs(table[np.isfinite(table)])
    # A causal matrix starts with a weight of one, beside which all the rest would look white.
    limit = float(np.quantile(finite[finite > 0], 0.99)) if finite.any() else 1.0
    image = ax.imshow(table, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="weight", extend="both")
    return _titled(ax, "key", "query", whole_x=True)


def tiles(found: VisitedTiles, *, ax: "Axes | None" = None) -> "Axes":
    """From `visited_tiles`: black where every head and batch item visits, and white where none."""
    visited = _host(found.visited)
    shares = visited.reshape(-1, *visited.shape[-2:]).mean(axis=0)
    extent = (0, shares.shape[1] * found.width, shares.shape[0] * found.height, 0)
    ax = _axes(ax)
    image = ax.imshow(shares, cmap="Greys", vmin=0, vmax=1, aspect="auto", extent=extent)
    ax.figure.colorbar(image, ax=ax, label="share of heads that visit")
    return _titled(ax, "key", "query", whole_x=True)


def frequency_response(
    response: Curve, *, labels: Labels = None, ax: "Axes | None" = None
) -> "Axes":
    ax = _lines(ax, _host(response.x), _host(response.y), labels)
    return _titled(ax, "frequency (cycles per token)", "gain", yscale="log")


def polynomial(curve: Curve, *, labels: Labels = None, ax: "Axes | None" = None) -> "Axes":
    """AGF's filter, from `agf_polynomial`."""
    ax = _lines(ax, _host(curve.x), _host(curve.y), labels)
    ax.axhline(0, color="0.7", linewidth=0.8, zorder=0)
    return _titled(ax, "singular value, sigmoid(s)", "filtered singular value")


def token_similarity(
    similarity: Array, *, labels: Labels = None, ax: "Axes | None" = None
) -> "Axes":
    """`token_similarity` by depth, with a line for each batch item."""
    by_depth = _host(similarity)
    ax = _lines(ax, np.arange(by_depth.shape[-1]), by_depth, labels, "item", marker=".")
    return _titled(ax, "depth", "mean cosine between tokens", whole_x=True)


def lag_profile(
    profile: LagProfile,
    quantity: Literal["variance", "precision", "decay"] = "variance",
    *,
    labels: Labels = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """One of RFA's quantities against the lag, with a line for each head."""
    ax = _lines(ax, _host(profile.lags), _field(profile, quantity, skip="lags"), labels)
    return _titled(ax, "lag", quantity)


def heads(summary: HeadSummary, quantity: str = "half_life", *, ax: "Axes | None" = None) -> "Axes":
    """One field of `rfa_heads`, with a bar for each head and ∞ where it is infinite."""
    heights = _field(summary, quantity)
    ax = _axes(ax)
    finite = np.isfinite(heights)
    shown = heights[finite]
    spread_out = shown.size > 0 and 0 < 50 * shown.min() < shown.max()
    bars = ax.bar(np.flatnonzero(finite), shown, log=bool(spread_out))
    ax.bar_label(bars, [f"{float(f'{height:.3g}'):g}" for height in shown], fontsize="small")
    for head in np.flatnonzero(~finite).tolist():
        word = "∞" if heights[head] == np.inf else "NaN"
        ax.text(head, 0.5, word, ha="center", size="x-large", transform=ax.get_xaxis_transform())
    ax.margins(y=0.12)
    ax.set_xlim(-0.6, len(heights) - 0.4)
    return _titled(ax, "head", quantity.replace("_", " "), whole_x=True)


def _host(x: Array) -> NDArray[np.float64]:
    return np.asarray(backend_of(x=x).to_numpy(x), dtype=np.float64)


def _field(record: LagProfile | HeadSummary, name: str, skip: str = "") -> NDArray[np.float64]:
    choices = [field for field in record._fields if field != skip]
    if name not in choices:
        raise ValueError(f"quantity must be one of {', '.join(choices)}, got {name!r}")
    return _host(getattr(record, name))


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    pyplot = require("matplotlib.pyplot", extra="plot")
    new: Axes = pyplot.subplots(layout="constrained")[1]
    return new


def _lines(
    ax: "Axes | None",
    x: NDArray[Any],
    y: NDArray[Any],
    labels: Labels,
    each: str = "head",
    **style: Any,
) -> "Axes":
    if y.ndim > 2:
        raise ValueError(f"expected (points,) or (lines, points), got shape {y.shape}")
    rows = np.atleast_2d(y)
    if labels is None and len(rows) > 1:
        labels = [f"{each} {n}" for n in range(len(rows))]
    if labels is not None and (isinstance(labels, str) or len(labels) != len(rows)):
        raise ValueError(f"expected a list of {len(rows)} labels, one a line, got {labels!r}")
    ax = _axes(ax)
    for n, row in enumerate(rows):
        # The colours come round again after ten lines.
        dashes = ("-", "--", ":", "-.")[n // 10 % 4]
        naming: dict[str, Any] = {"label": labels[n], "gid": "named"} if labels else {}
        ax.plot(x, row, linestyle=dashes, **naming, **style)
    if labels:
        # Given by name, since matplotlib would leave out a label that starts with an underscore.
        named = [line for line in ax.lines if line.get_gid() == "named"]
        legend = ax.legend(
            named,
            [str(line.get_label()) for line in named],
            fontsize="small",
            ncols=1 + len(named) // 7,
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return ax


def _titled(ax: "Axes", x: str, y: str, *, whole_x: bool = False, **settings: Any) -> "Axes":
    ax.set(xlabel=x, ylabel=y, **settings)
    if whole_x:
        ax.locator_params(axis="x", integer=True)
    return ax
