"""Training images, resident where they are used."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.data.dataset import Images


class ImageStore:
    """Reads from the mapped cache, or on a GPU from a copy there if it fits with room to spare."""

    def __init__(self, images: Images, device: str) -> None:
        self.pixels = np.asarray(images.pixels)
        self.labels = np.asarray(images.labels)
        self.device = device
        self._resident: Tensor | None = None
        if device == "cuda" and self.pixels.nbytes < torch.cuda.mem_get_info()[0] / 4:
            self._resident = torch.tensor(self.pixels, device=device)

    def take(self, index: np.ndarray) -> Tensor:
        if self._resident is None:
            return self.upload(self.pixels[index])
        return self._resident[self.upload(index)]

    def batches(self, index: np.ndarray, size: int) -> Iterator[Tensor]:
        return (self.take(index[start : start + size]) for start in range(0, len(index), size))

    def upload(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.device == "cpu" else tensor.to(self.device, non_blocking=True)
