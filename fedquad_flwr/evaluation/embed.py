"""Mapped pixels to embeddings."""

import numpy as np
import torch
from torch import Tensor

from fedquad_flwr.evaluation.threads import side_by_side
from fedquad_flwr.models.network import Network

# Pixels in a batch: on a CPU the activations should stay in the cache, and a GPU should be full.
CPU_PIXELS = 64 * 32 * 32
GPU_PIXELS = 1024 * 32 * 32


def embed(network: Network, pixels: np.ndarray, index: np.ndarray | None = None) -> Tensor:
    """The fp32 embeddings of `pixels[index]`, in evaluation mode, on the network's device."""
    device = network.embedding.weight.device
    rows = np.arange(len(pixels)) if index is None else np.asarray(index)
    budget = CPU_PIXELS if device.type == "cpu" else GPU_PIXELS
    batch = max(budget // (pixels.shape[1] * pixels.shape[2]), 8)
    embeddings = torch.empty(len(rows), network.embedding.out_features, device=device)

    def fill(start: int) -> None:
        images = torch.from_numpy(pixels[rows[start : start + batch]]).to(device)
        embeddings[start : start + batch] = network(images)

    training = network.training
    network.eval()
    try:
        side_by_side(fill, range(0, len(rows), batch), device)
    finally:
        network.train(training)
    return embeddings
