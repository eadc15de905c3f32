"""What goes into one panel."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

from fedquad_flwr.report.canvas import COLOURS, colour, entry, shorten
from fedquad_flwr.report.runs import Run
from fedquad_flwr.report.study import Stat
from fedquad_flwr.report.table import printable

MOST_NAMES = 20  # along an axis
MOST_CLIENTS = 100  # in a heat map
MARKERS = "os^Dv"


def describe(axes: Axes, title: str = "", x: str = "", y: str = "") -> None:
    axes.set_title(textwrap.fill(printable(title), 40, max_lines=2, placeholder="…"))
    axes.set_xlabel(x)
    axes.set_ylabel(y)


def line(axes: Axes, points: Mapping[Any, Stat], name: str, index: int) -> None:
    """The mean, in a band of one sd."""
    if not points:
        return
    x = list(points)
    mean, sd = np.array([(stat.mean, stat.sd or 0) for stat in points.values()]).T
    marker = MARKERS[index % len(MARKERS)] if len(x) <= 12 else None
    style = ("-", "--", ":")[index // len(COLOURS) % 3]
    axes.plot(x, mean, color=colour(index), marker=marker, ms=3.5, ls=style, label=entry(name))
    if sd.any():
        axes.fill_between(x, mean - sd, mean + sd, color=colour(index), alpha=0.15, lw=0)
    axes.grid(True, axis="y")


def embeddings(axes: Axes, run: Run) -> None:
    """Test embeddings on their first two principal components."""
    points, labels = run.array("embeddings").astype(np.float64), run.array("labels")
    points = np.pad(points - points.mean(0), ((0, 0), (0, 1)))  # one dimension is drawn too
    flat = points @ np.linalg.eigh(points.T @ points)[1][:, [-1, -2]]
    classes = [*run.classes, *["no label"] * run.several_labels]
    for index in range(min(len(classes), len(COLOURS))):
        x, y = flat[labels % len(COLOURS) == index].T
        name = entry(classes[index], 16) if len(classes) <= len(COLOURS) else None
        axes.plot(x, y, "o", ms=3, mew=0, alpha=0.7, c=colour(index), label=name, rasterized=True)
    axes.set(xticks=[], yticks=[])


def confusion(axes: Axes, matrix: np.ndarray, classes: Sequence[str]) -> None:
    shares = 100 * matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    _heat(axes, shares, 100)
    _name_ticks(axes.xaxis, classes, rotation=90)
    _name_ticks(axes.yaxis, classes)
    if len(classes) <= 5:
        for (row, column), count in np.ndenumerate(matrix):
            ink = "white" if shares[row, column] > 50 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=ink)


def split(axes: Axes, counts: np.ndarray, classes: Sequence[str], sites: Sequence[str]) -> None:
    """Images by class and client."""
    shown = counts[:MOST_CLIENTS].T
    _heat(axes, shown, max(shown.max(), 1))
    _name_ticks(axes.yaxis, classes)
    if sites:
        _name_ticks(axes.xaxis, sites, rotation=90)
    part = f" (the first {MOST_CLIENTS} of {len(counts):,})" if len(counts) > MOST_CLIENTS else ""
    axes.set_xlabel(f"client{part}; darkest is {shown.max():,} images")


def histogram(axes: Axes, values: np.ndarray, x: str) -> None:
    """`values` holds a whole number for each client."""
    width = int(np.ptp(values)) // 30 + 1
    counts = np.bincount((values - values.min()) // width)
    axes.stairs(counts, values.min() - 0.5 + width * np.arange(len(counts) + 1), fill=True)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    describe(axes, x=x, y="clients")


def participation(axes: Axes, run: Run) -> None:
    """A mark for each client in each round that it was selected in."""
    kinds = {"clients": "trained", "dropped": "dropped out", "missing": "missing"}
    seen = {str(each) for line in run.metrics for kind in kinds for each in line.get(kind) or ()}
    numbered = all(name.isdecimal() and len(name) < 8 for name in seen)
    place = {name: int(name) if numbered else index for index, name in enumerate(sorted(seen))}
    size = 5 if len(seen) <= 30 and len(run.metrics) <= 30 else 2
    for index, (kind, name) in enumerate(kinds.items()):
        marks = [
            (line["round"], place[str(each)])
            for line in run.metrics
            for each in line.get(kind) or ()
        ]
        if marks:
            x, y = np.array(marks).T
            marker, ink = "sxX"[index], colour(index)
            axes.plot(x, y, marker, ms=size, color=ink, label=entry(name), rasterized=True)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    if names := run.site_names if numbered else sorted(seen):
        _name_ticks(axes.yaxis, names)
    axes.set(xlabel="round", ylabel="" if names else "client")


def _heat(axes: Axes, values: np.ndarray, top: float) -> None:
    axes.imshow(values, cmap="Blues", vmin=0, vmax=top, aspect="auto", interpolation="none")
    axes.spines[:].set(visible=True, color="#c8ccd2")


def _name_ticks(axis: Axis, names: Sequence[str], rotation: int = 0) -> None:
    if len(names) <= MOST_NAMES:
        short = [shorten(name, 12) for name in names]
        turn = rotation if max(map(len, short)) * len(short) > 30 else 0
        axis.set_ticks(range(len(names)), short, rotation=turn, fontsize=8)
    else:
        axis.set_major_locator(MaxNLocator(4, integer=True))
