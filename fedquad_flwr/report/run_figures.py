"""Figures that show single runs: embeddings, confusion, the split and who took part."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedquad_flwr.report import draw
from fedquad_flwr.report.canvas import Plot, add_legend, panels
from fedquad_flwr.report.runs import Run
from fedquad_flwr.report.study import PROTOCOLS

Titled = Sequence[tuple[str, Run]]
CLASSIFIERS = PROTOCOLS | {"centres": "nearest class centre"}
SQUARE = (2.45, 2.45)
ROOM_FOR_NAMES = (1.0, 0.95)


def embeddings(runs: Titled, which: str = "") -> Iterator[Plot]:
    if runs := [(title, run) for title, run in runs if "embeddings" in run.arrays]:
        size = (4.2, 2.7) if len(runs) == 1 else (3.2, 2.5)
        figure, all_axes = panels(len(runs), size=size, margins=(0.25, 0.1))
        for axes, (title, run) in zip(all_axes, runs, strict=True):
            draw.embeddings(axes, run)
            draw.describe(axes, title)
        add_legend(figure)
        by = "their rarest label" if runs[0][1].several_labels else "class"
        caption = f"Test images on the first two principal components, coloured by {by}. {which}"
        yield Plot("embeddings", "The embeddings in two dimensions", caption, figure)


def confusion(runs: Titled, which: str = "") -> Iterator[Plot]:
    """By the first protocol that all the runs have. Very many classes have no whole matrix."""
    runs = [(t, run) for t, run in runs if any(key.startswith("confusion") for key in run.arrays)]
    shared = [key for key in CLASSIFIERS if all(f"confusion_{key}" in r.arrays for _, r in runs)]
    found = [(t, run, run.array(f"confusion_{key}")) for key in shared[:1] for t, run in runs]
    if found := [each for each in found if each[2].shape[0] == each[2].shape[1]]:
        figure, all_axes = panels(len(found), size=SQUARE, margins=ROOM_FOR_NAMES)
        for axes, (title, run, matrix) in zip(all_axes, found, strict=True):
            draw.confusion(axes, matrix, run.classes)
            draw.describe(axes, title)
        caption = f"Rows are true classes, columns predicted; darkest is all of a row. {which}"
        yield Plot("confusion", f"Confusion of the {CLASSIFIERS[shared[0]]}", caption, figure)


def split(runs: Titled, which: str = "") -> Iterator[Plot]:
    if runs := [(title, run) for title, run in runs if "split" in run.arrays]:
        size = (3.8, 2.2) if len(runs) == 1 else SQUARE
        figure, all_axes = panels(len(runs), size=size, margins=ROOM_FOR_NAMES)
        for axes, (title, run) in zip(all_axes, runs, strict=True):
            draw.describe(axes, title)
            draw.split(axes, run.array("split"), run.classes, run.site_names)
        yield Plot("split", "The split", f"Training images by class and client. {which}", figure)


def participation(runs: Titled, which: str = "") -> Iterator[Plot]:
    if runs := [(title, run) for title, run in runs if any(x.get("clients") for x in run.metrics)]:
        size = (3.8, 2.3) if len(runs) == 1 else SQUARE
        figure, all_axes = panels(len(runs), size=size, margins=(1.0, 0.5))
        for axes, (title, run) in zip(all_axes, runs, strict=True):
            draw.describe(axes, title)
            draw.participation(axes, run)
        add_legend(figure)
        yield Plot("participation", "Who took part", f"The clients of each round. {which}", figure)


def split_overview(counts: np.ndarray, classes: Sequence[str], sites: Sequence[str]) -> list[Plot]:
    """For a split that nobody has trained on yet."""
    heat, (axes,) = panels(1, size=(8.5, 2.8), margins=ROOM_FOR_NAMES)
    draw.split(axes, counts, classes, sites)
    spread, (sizes, held) = panels(2, size=(4, 1.9))
    draw.histogram(sizes, counts.sum(1), "images")
    draw.histogram(held, np.count_nonzero(counts, axis=1), "classes")
    return [
        Plot("split", "The split", "Training images by class and client.", heat),
        Plot("clients", "What clients hold", "All the clients, empty ones too.", spread),
    ]
