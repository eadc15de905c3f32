"""Mapped pixels to embeddings."""

from threading import Semaphore

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.evaluation.threads import side_by_side
from fedquad_flwr.models.network import Network

# Pixels in a batch: on a CPU the activations should stay in the cache, and a GPU should be full.
CPU_PIXELS = 64 * 32 * 32
GPU_PIXELS = 1024 * 32 * 32
# A pixel takes about half a kilobyte on its way through a network, so these bound the memory.
LARGEST_BATCH = 512 * 512  # unless one image has more
ON_ALL_THREADS = 8 * 1024 * 1024


def embed(network: Network, pixels: np.ndarray, index: np.ndarray | None = None) -> Tensor:
    """The fp32 embeddings of `pixels[index]`, in evaluation mode, on the network's device."""
    device = network.embedding.weight.device
    rows = np.arange(len(pixels)) if index is None else np.asarray(index)
    budget = CPU_PIXELS if device.type == "cpu" else GPU_PIXELS
    area = pixels.shape[1] * pixels.shape[2]
    batch = max(budget // area, min(8, LARGEST_BATCH // area), 1)
    room = Semaphore(max(ON_ALL_THREADS // (batch * area), 1))
    embeddings = torch.empty(len(rows), network.embedding.out_features, device=device)

    def fill(start: int) -> None:
        with room:
            images = torch.from_numpy(pixels[rows[start : start + batch]]).to(device)
            embeddings[start : start + batch] = network(images)

    training = network.training
    network.eval()
    try:
        side_by_side(fill, range(0, len(rows), batch), device, f"embedding {len(rows):,} images")
    finally:
        network.train(training)
    return embeddings
