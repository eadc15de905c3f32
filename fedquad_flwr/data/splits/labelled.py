"""In a simulation: which training images lose their label, and who holds unlabelled ones."""

import numpy as np

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import Dataset
from fedquad_flwr.data.splits.partition_file import HELD_OUT
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.participation import share_of
from fedquad_flwr.seeds import generator


def hidden_labels(cfg: Config, owners: np.ndarray) -> np.ndarray | None:
    """The mask of the images whose label `data.labelled` hides. No label has a part in the draw.

    Each client keeps its share of labels, to within one. Held-out images keep theirs.
    """
    if cfg.data.labelled == 1:
        return None
    rows = generator(cfg.seed, "labelled").permutation(np.flatnonzero(owners != HELD_OUT))
    rows = rows[np.argsort(owners[rows], kind="stable")]
    count = round(share_of(cfg.data.labelled, len(rows)))
    if cfg.data.labelled and not count:
        raise FedQuadError(f"data.labelled={cfg.data.labelled} of {len(rows):,} images is none")
    hidden = owners != HELD_OUT
    hidden[rows[np.arange(count) * len(rows) // max(count, 1)]] = False
    return hidden


def unlabelled_owners(
    cfg: Config,
    data: Dataset,
    owners: np.ndarray,
    hidden: np.ndarray | None,
    clients: int,
    by_site: bool,
) -> np.ndarray:
    """For each row of `data.train`, then of `data.unlabelled`: who trains on it without a label.

    It is HELD_OUT for a labelled image, and for one that is of a group with a held-out image.
    """
    held_out, groups = owners == HELD_OUT, data.train.groups
    offered = np.zeros(len(owners), bool) if hidden is None else hidden
    if groups is not None:
        offered = offered & ~np.isin(groups, groups[held_out])
    found = np.where(offered, owners, HELD_OUT)
    if not (extra := data.unlabelled):
        return found
    if cfg.partition.feature_skew:
        raise FedQuadError("partition.feature_skew can't distort images that come without labels")
    dealt = generator(cfg.seed, "unlabelled").permutation(len(extra.sites)) % clients
    holders = np.where(extra.usable(held_out), extra.sites if by_site else dealt, HELD_OUT)
    return np.concatenate([found, holders])
