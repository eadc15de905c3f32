"""`fedquad partition`: look at a split, and save it."""

import argparse
import re
import shlex
from dataclasses import replace
from pathlib import Path

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.terminal import printable

PAGE = "split.html"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="fedquad partition",
        description="Show how the images would be split among the clients, and save that split "
        "into `output` (by default a new folder under outputs/).",
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="OVERRIDE",
        help="as for `fedquad train`, such as clients=50 partition.alpha=0.3",
    )
    overrides = parser.parse_args(argv).overrides

    from fedquad_flwr.config.compose import compose

    cfg = compose(overrides)

    from fedquad_flwr.data.load import load_dataset
    from fedquad_flwr.data.splits.partition import split_clients
    from fedquad_flwr.data.splits.partition_file import (
        SPLIT_FILE,
        SavedSplit,
        save_split,
        with_saved_rules,
    )
    from fedquad_flwr.files import write_atomically
    from fedquad_flwr.report.split_page import heat_table, split_html, split_settings, split_table
    from fedquad_flwr.report.table import as_text
    from fedquad_flwr.runs.folder import new_folder

    if cfg.output and any(Path(cfg.output, name).exists() for name in (SPLIT_FILE, PAGE)):
        raise FedQuadError(f"output={cfg.output} already holds a split: choose another folder")
    cfg = with_saved_rules(cfg)
    dataset = load_dataset(cfg.data)
    split = split_clients(cfg, dataset)
    sites = dataset.sites if split.by_site else ()
    title = split_settings(replace(cfg, clients=split.client_count), split.by_site)
    print(printable(title), end="\n\n")
    for table in (split_table(split.counts), heat_table(split.counts, sites)):
        print(printable(as_text(table)))
    if split.distortion.label_noise:
        wrong = (split.dataset.train.labels != dataset.train.labels).sum()
        print(f"{wrong:,} training labels are wrong, and are counted above as they are given.\n")

    folder = Path(cfg.output or new_folder(Path("outputs").resolve(), "split"))
    folder.mkdir(parents=True, exist_ok=True)
    saved = SavedSplit(
        split.owners, split.client_count, cfg.eval.validation, split.by_site, cfg.data.rules,
        split.distortion,
    )  # fmt: skip
    save_split(folder / SPLIT_FILE, saved, dataset)
    write_atomically(folder / PAGE, split_html(title, split.counts, dataset.classes, sites))
    print(printable(f"The heat map and the sizes: {folder / PAGE}\nTo train on this split:"))
    command = ["fedquad", "train", *_overrides_for(folder / SPLIT_FILE, overrides)]
    print(" ", printable(shlex.join(command)))


def _overrides_for(path: Path, given: list[str]) -> list[str]:
    kept = [each for each in given if not re.match(r"\+*(partition[.=]|output=)", each)]
    value = str(path)
    if not re.fullmatch(r"[\w./-]+", value, re.ASCII):
        # Hydra's quoting: a backslash escapes a quote or an interpolation, and only those.
        value = "'" + re.sub(r"(\\*)('|\$\{)", r"\1\1\\\2", value) + "'"
    return [*kept, "partition=saved", f"partition.path={value}"]
