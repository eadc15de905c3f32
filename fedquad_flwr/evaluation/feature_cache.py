"""What a network's frozen part gives for an image, computed once and kept on disk.

An image is known by a digest of its pixels, so every split, run and process with the same cache
shares its row. The rows of one frozen network are one SQLite file, whose transactions make it safe
to write from many processes, and to kill any of them.

Rows are computed in fp32 whatever the run's precision. The final scores need that, as `fedquad
predict` computes so, and a second pass in bf16 would only add to the time.
"""

import copy
import hashlib
import logging
import shutil
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedquad_flwr.evaluation.products import linear
from fedquad_flwr.evaluation.threads import side_by_side
from fedquad_flwr.models.network import Network
from fedquad_flwr.seeds import generator

log = logging.getLogger(__name__)

FOLDER = "features"
# Rounding may depend on a batch's size, so all batches have one size: this many pixels at most.
BATCH_PIXELS = {"cpu": 2**16, "cuda": 2**20}
LARGEST_BATCH = {"cpu": 16, "cuda": 128}
SPARE_BYTES = 2 * 10**9  # of the disk, which the cache never takes
WAIT_SECONDS = 60  # for another writer


class _Table(NamedTuple):
    path: Path
    row_shape: torch.Size


class FeatureCache:
    """For one network and its copies, whose frozen weights must not change afterwards.

    `root` is the folder of the data cache.
    """

    def __init__(self, root: Path) -> None:
        self._folder, self._lock, self._warned = root / FOLDER, threading.Lock(), False
        self._tables: dict[tuple[Any, ...], _Table] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "FeatureCache":
        return self

    def __call__(self, network: Network, pixels: Tensor, wide: bool) -> Tensor:
        """`network.frozen_part(pixels, wide)` in fp32, with the same bits in whatever company."""
        path, row_shape = self._table(network, wide)
        keys = [hashlib.sha256(image.data).digest() for image in pixels.cpu().contiguous().numpy()]
        rows = self._read(path, keys)
        if missing := {key: place for place, key in enumerate(keys) if key not in rows}:
            computed = _in_equal_batches(network, pixels[list(missing.values())], wide).numpy()
            new = {key: row.tobytes() for key, row in zip(missing, computed, strict=True)}
            self._write(path, new)
            rows |= new
        found = np.frombuffer(bytearray().join(rows[key] for key in keys), np.float32)
        return torch.from_numpy(found).view(len(keys), *row_shape).to(pixels.device)

    def _table(self, network: Network, wide: bool) -> _Table:
        """The file is named for the frozen weights, and for what they give for a made-up image.

        That row changes with the preprocessing, the backbone's code and this machine's rounding.
        """
        spec, device = network.spec, network.mean.device
        way = (wide and spec.backbone == "cnn", device.type)
        with self._lock:
            if way not in self._tables:
                shape = (1, spec.size, spec.size, spec.channels)
                noise = generator(0, "trial").integers(256, size=shape, dtype=np.uint8)
                [row] = _in_equal_batches(network, torch.from_numpy(noise).to(device), wide)
                digest = hashlib.sha256(repr((spec.backbone, shape, way)).encode())
                for tensor in (row, *network.frozen_part_weights()):
                    digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
                path = self._folder / f"{digest.hexdigest()[:32]}.sqlite"
                self._tables[way] = _Table(path, row.shape)
            return self._tables[way]

    def _read(self, path: Path, keys: list[bytes]) -> dict[bytes, bytes]:
        rows: dict[bytes, bytes] = {}
        with self._optional(path), _opened(path) as table:
            table.execute("BEGIN")  # one lock for all the rows
            for key in keys:
                rows.update(table.execute("SELECT image, row FROM features WHERE image = ?", [key]))
        return rows

    def _write(self, path: Path, rows: dict[bytes, bytes]) -> None:
        """A file stops growing once it is as large as the room that is left."""
        with self._optional(path), _opened(path) as table:
            if shutil.disk_usage(path).free < max(SPARE_BYTES, path.stat().st_size):
                raise OSError("the disk is nearly full")
            table.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", rows.items())

    @contextmanager
    def _optional(self, path: Path) -> Iterator[None]:
        """A cache that is read-only, full or damaged costs time, and changes no result."""
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            if not self._warned:
                log.warning("Features are computed anew, since %s can't keep them: %s", path, error)
            self._warned = True


@contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    """The file's table, in a transaction that is committed at the end."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with closing(sqlite3.connect(path, WAIT_SECONDS)) as table, table:
        table.execute("CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, row BLOB)")
        yield table


class _FastLinear(TorchFunctionMode):
    """Within it, this thread's linear layers use our `linear`: most of a transformer's work."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        usual = func is torch.nn.functional.linear and not kwargs and args[1].ndim == 2
        if usual and args[0].ndim > 1 and args[0].dtype == torch.float32:
            return linear(args[0].contiguous(), *args[1:])
        return func(*args, **(kwargs or {}))


def _in_equal_batches(network: Network, pixels: Tensor, wide: bool) -> Tensor:
    """The frozen part's rows, on the CPU. Each batch is filled up, and runs on one thread."""
    kind, area = pixels.device.type, (network.spec.backbone_size or network.spec.size) ** 2
    fitting = min(max(BATCH_PIXELS[kind] // area, 1), LARGEST_BATCH[kind])
    size = 2 ** (fitting.bit_length() - 1)  # a power of two divides the usual batches
    network = copy.copy(network)
    network.bf16 = False

    def compute(batch: Tensor) -> Tensor:
        filled = torch.cat([batch, batch[:1].expand(size - len(batch), -1, -1, -1)])
        with _FastLinear():
            return network.frozen_part(filled, wide)[: len(batch)].cpu()

    return torch.cat(side_by_side(compute, pixels.split(size), pixels.device))
