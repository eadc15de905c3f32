"""What `fedquad partition` shows of a split."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from fedquad_flwr.config.schema import Config
from fedquad_flwr.report.canvas import drawing, shorten
from fedquad_flwr.report.context import context
from fedquad_flwr.report.page import Page, Section
from fedquad_flwr.report.run_figures import split_overview
from fedquad_flwr.report.runs import flatten
from fedquad_flwr.report.settings import applicable, label
from fedquad_flwr.report.table import Table

SHADES = "·░▒▓█"
ROWS, COLUMNS = 20, 50  # of the heat map in a terminal


def split_settings(cfg: Config, by_site: bool) -> str:
    """The settings that decide a split, in words."""
    config = applicable(flatten(asdict(cfg)), by_site)
    deciding = ("data.", "partition.", "clients", "eval.validation")
    keys = [key for key in config if key.startswith(deciding) and key != "data.cache"]
    shown = context([{key: config[key] for key in keys}])
    return f"{label(shown, shown)}, seed={cfg.seed}"


def split_table(counts: np.ndarray) -> Table:
    sizes, held = counts.sum(1), np.count_nonzero(counts, axis=1)
    # An anchor and its positive share a class, and the two negatives need one more each.
    able = np.count_nonzero((held >= 3) & (counts.max(1) >= 2))
    rows = [
        [name, f"{each.min():,}", f"{np.median(each):,g}", f"{each.mean():,.1f}", f"{each.max():,}"]
        for name, each in (("images", sizes), ("classes", held))
    ]
    title = f"{sizes.sum():,} training images over {len(counts):,} clients"
    note = (
        f"{100 * able / len(counts):.1f}% of the clients ({able:,}) can form quadruplets; "
        f"{np.count_nonzero(sizes == 0):,} are empty."
    )
    return Table(title, ["per client", "least", "median", "mean", "most"], rows, note)


def heat_table(counts: np.ndarray, sites: Sequence[str]) -> Table:
    """The heat map in characters."""
    shown = counts[:ROWS, :COLUMNS]
    levels = np.ceil(shown / max(shown.max(), 1) * (len(SHADES) - 1)).astype(int)
    width = 2 if shown.shape[1] <= COLUMNS // 2 else 1
    rows = [
        [
            shorten(sites[client], 20) if sites else str(client),
            "".join(SHADES[level] * width for level in row),
            f"{counts[client].sum():,}",
        ]
        for client, row in enumerate(levels)
    ]
    note = f"{SHADES[0]} is no image; {SHADES[-1]} is up to {shown.max():,}."
    if shown.shape != counts.shape:
        note += f" The first {len(shown)} clients and {shown.shape[1]} classes."
    return Table("Images by client and class", ["client", "classes", "images"], rows, note, 2)


def split_html(title: str, counts: np.ndarray, classes: Sequence[str], sites: Sequence[str]) -> str:
    with drawing():
        section = Section("Clients", [split_table(counts)], split_overview(counts, classes, sites))
        return Page("A split", title, [section]).html()
