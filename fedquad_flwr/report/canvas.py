"""Matplotlib figures without pyplot, laid out by arithmetic: its layout engines draw twice."""

import io
import math
import textwrap
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedquad_flwr.report.table import printable

COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#6a3d9a", "#8c564b", "#999933", "#222222", "#e7298a", "#7f7f7f"),
)
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "axes.titlesize": 9,
    "axes.titley": 1.0,  # fixed, which spares a search for free space
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e8eb",
    "text.parse_math": False,  # names stay text
    "text.usetex": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "svg.fonttype": "none",  # the reader's fonts draw the text, in whatever script
    "svg.hashsalt": "fedquad",
    "pdf.fonttype": 42,
}
_drawing = threading.RLock()  # Matplotlib's settings are global


@contextmanager
def drawing() -> Iterator[None]:
    """Make and render figures inside this."""
    with _drawing, matplotlib.rc_context(STYLE):
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from")
        yield


@dataclass(frozen=True)
class Plot:
    name: str  # of its files
    title: str
    caption: str
    figure: Figure

    def render(self, kind: str) -> bytes:
        """As "svg" or "pdf"."""
        undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}[kind]
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format=kind, dpi=200, metadata=undated)
        return buffer.getvalue()

    def standalone(self, context: str) -> "Plot":
        """With its words drawn under its figure, for a file that is seen without the page."""
        words = printable(f"{self.title}. {self.caption.strip()} Settings: {context}.")
        lines = textwrap.wrap(words, int(self.figure.get_figwidth() * 16))
        _add_strip(self.figure, 0.14 * len(lines) + 0.1)
        where = self.figure.dpi_scale_trans  # in inches
        self.figure.text(0.1, 0.08, "\n".join(lines), size=7.5, c="#566172", transform=where)
        return replace(self, caption="")


def panels(
    count: int,
    across: int = 3,
    size: tuple[float, float] = (2.75, 1.9),
    margins: tuple[float, float] = (0.7, 0.5),
) -> tuple[Figure, list[Axes]]:
    """Panels of `size`, with `margins` to their left and below, in inches."""
    across = min(count, across)
    rows = math.ceil(count / across)
    step_x, step_y = margins[0] + size[0] + 0.15, margins[1] + size[1] + 0.45
    width, height = across * step_x, rows * step_y
    figure, all_axes = Figure((width, height)), []
    for row, column in (divmod(index, across) for index in range(count)):
        left, bottom = column * step_x + margins[0], (rows - 1 - row) * step_y + margins[1]
        axes = figure.add_axes((left / width, bottom / height, size[0] / width, size[1] / height))
        # Ticks take most of a panel's time, so there are few.
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5], min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5]))
        all_axes.append(axes)
    return figure, all_axes


def add_legend(figure: Figure) -> None:
    """Name every labelled line once, in a strip added below the panels."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        artists: list[Any] = [*axes.containers, *axes.lines]
        for artist in artists:
            if (name := str(artist.get_label())).startswith(" "):
                entries[name] = artist
    if not entries:
        return
    across = max(int(figure.get_figwidth() / (0.6 + 0.075 * max(map(len, entries)))), 1)
    _add_strip(figure, 0.19 * math.ceil(len(entries) / across) + 0.15)
    names = list(entries)
    figure.legend(entries.values(), names, loc="lower center", ncols=across, frameon=False)


def _add_strip(figure: Figure, inches: float) -> None:
    """Make room below all that is there."""
    width, height = figure.get_size_inches()
    figure.set_size_inches(width, height + inches)
    scale = height / (height + inches)
    for axes in figure.axes:
        left, bottom, wide, tall = axes.get_position(original=True).bounds
        axes.set_position((left, 1 - (1 - bottom) * scale, wide, tall * scale))
    for legend in figure.legends:
        legend.set_bbox_to_anchor((0, 1 - scale, 1, scale))


def entry(name: str, most: int = 90) -> str:
    """A label for `add_legend`. The space keeps a name like "_other" from counting as private."""
    return " " + shorten(name, most)


def shorten(name: object, most: int) -> str:
    text = printable(name)
    end = most // 3  # names often differ only there
    return text if len(text) <= most else f"{text[: most - end - 1]}…{text[-end:]}"


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]
