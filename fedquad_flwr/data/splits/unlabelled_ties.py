"""Which unlabelled images may be trained on: none that is a held-out image, or of its patient."""

from pathlib import Path

import numpy as np

from fedquad_flwr.config.schema import DataConfig
from fedquad_flwr.data.dataset import encoded, positions
from fedquad_flwr.data.pixel_file import PixelFile
from fedquad_flwr.data.readers.listing import Listing
from fedquad_flwr.data.readers.split_names import UNLABELLED
from fedquad_flwr.data.splits.copies import find_copies
from fedquad_flwr.data.splits.patients import with_patients
from fedquad_flwr.data.splits.tested_sites import tested_rows

Masks = dict[str, np.ndarray]


def add_unlabelled(
    whole: Listing, masks: Masks, pixels: PixelFile, stored: np.ndarray, cfg: DataConfig
) -> tuple[Masks, np.ndarray, list[str]]:
    """The `masks` over all rows, with one for "unlabelled"; each row's `ties`; and notes."""
    rows = len(stored)
    masks = {split: np.pad(mask, (0, rows - len(mask))) for split, mask in masks.items()}
    groups = (whole if cfg.columns.group else with_patients(whole, stored["ids"])).groups
    numbers = encoded(groups)[1] if groups else np.arange(rows)
    ties = np.stack([find_copies(pixels, stored), rows + numbers], 1)
    held_out = np.any([mask for split, mask in masks.items() if split != "train"], 0)
    offered = np.array(whole.splits) == UNLABELLED
    kept = offered & ~np.isin(ties, ties[held_out]).any(1) & ~tested_rows(whole, cfg.test_sites)
    notes = [f"{kept.sum():,} unlabelled images are read, for training alone"]
    if left_out := int(offered.sum() - kept.sum()):
        notes.append(
            f"{left_out:,} unlabelled images are left out: they are copies of held-out images, of "
            "one group with some, or at a test site"
        )
    return masks | {"unlabelled": kept}, ties, notes


def save_unlabelled(
    whole: Listing, masks: Masks, ties: np.ndarray, sites: tuple[str, ...], folder: Path
) -> bytes:
    """Save the fields of `Unlabelled` but its pixels, and return their content."""
    kept = masks["unlabelled"]
    own = positions(np.array(whole.sites)[kept].tolist(), sites) if whole.sites else None
    columns = {
        "sites": np.zeros(kept.sum(), np.int64) if own is None else own,
        "ties": ties[kept],
        "train_ties": ties[masks["train"]],
    }
    for name, values in columns.items():
        np.save(folder / f"unlabelled_{name}.npy", values)
    return b"".join(values.tobytes() for values in columns.values())
