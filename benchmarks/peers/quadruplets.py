"""FedQuad's Algorithm 1: a quadruplet for each anchor, and a pass for each of its images."""

import random

from torch import Tensor
from torch.nn.functional import cross_entropy, pairwise_distance, relu
from torch.utils.data import Dataset

from benchmarks.peers.network import Network

BETA = 0.5
MARGINS = (1.0, 0.5)


class QuadrupletDataset(Dataset):
    """Draws partners from all of a client's images, with as many negatives as it can give."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images = images
        self.labels: list[int] = labels.tolist()
        self.members: dict[int, list[int]] = {}
        for index, label in enumerate(self.labels):
            self.members.setdefault(label, []).append(index)
        self.others = {own: [c for c in self.members if c != own] for own in self.members}

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, anchor: int) -> tuple[Tensor, int, bool, list[Tensor]]:
        label = self.labels[anchor]
        same, others = self.members[label], self.others[label]
        positive = anchor
        while positive == anchor and len(same) > 1:
            positive = random.choice(same)
        classes = random.sample(others, min(2, len(others)))
        negatives = [random.choice(self.members[c]) for c in classes]
        partners = [positive, *negatives] if negatives else []
        return self.images[anchor], label, positive != anchor, [self.images[i] for i in partners]


def fedquad_loss(
    network: Network, anchors: Tensor, labels: Tensor, has_positive: Tensor, partners: list[Tensor]
) -> Tensor:
    """Cross-entropy, plus a hinge for each negative: none on a client with one class."""
    z = network.embed(anchors)
    loss = cross_entropy(network.head(z), labels)
    distances = [pairwise_distance(z, network.embed(images)) for images in partners]
    for far, margin in zip(distances[1:], MARGINS, strict=False):
        hinge = relu(distances[0] - far + margin) * has_positive
        loss = loss + BETA * hinge.sum() / has_positive.sum().clamp(min=1)
    return loss
