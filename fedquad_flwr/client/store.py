"""Training images, resident where they are used."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.data.dataset import Images, Unlabelled


class JoinedPixels:
    """Two mapped arrays of images, indexed as one by an array of rows."""

    def __init__(self, first: np.ndarray, second: np.ndarray) -> None:
        self.parts, self.nbytes = (first, second), first.nbytes + second.nbytes
        self.shape = (len(first) + len(second), *first.shape[1:])

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        (first, second), found = self.parts, np.empty((len(rows), *self.shape[1:]), np.uint8)
        early = rows < len(first)
        found[early], found[~early] = first[rows[early]], second[rows[~early] - len(first)]
        return found


class ImageStore:
    """Reads from the mapped cache, or on a GPU from a copy there if it fits with room to spare."""

    def __init__(self, images: Images, device: str, unlabelled: Unlabelled | None = None) -> None:
        self.pixels: Any = np.asarray(images.pixels)
        parts = [self.pixels]
        if unlabelled:  # their rows follow the others, and have none in `labels`
            parts.append(unlabelled.pixels)
            self.pixels = JoinedPixels(*parts)
        self.labels = np.asarray(images.labels)
        self.device = device
        self.resident: Tensor | None = None
        if device == "cuda":
            torch.cuda.empty_cache()  # or what earlier runs freed would count as used
            if self.pixels.nbytes < torch.cuda.mem_get_info()[0] / 4:
                self.resident = torch.cat([torch.tensor(each, device=device) for each in parts])

    def place(self, index: np.ndarray) -> Tensor:
        """Integers, on the device that holds the images."""
        tensor = torch.from_numpy(index)
        return tensor if self.resident is None else self.upload(tensor)

    def take(self, placed: Tensor) -> Tensor:
        if self.resident is None:
            return self.upload(torch.from_numpy(self.pixels[placed.numpy()]))
        return self.resident.index_select(0, placed)

    def batches(self, index: np.ndarray, size: int) -> Iterator[Tensor]:
        return map(self.take, self.place(index).split(size))

    def upload(self, tensor: Tensor) -> Tensor:
        """Without waiting for the work that the GPU has yet to do."""
        if self.device == "cpu" or not tensor.is_cpu:
            return tensor
        return tensor.contiguous().pin_memory().to(self.device, non_blocking=True)
