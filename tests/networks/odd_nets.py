"""Backbones and a term as users write them: some unusual, and some mistaken."""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

from fedquad_flwr.methods import Term


class Plain(nn.Module):
    def __init__(self, channels, size):
        super().__init__()
        self.conv, self.drop = nn.Conv2d(channels, 4, 3, padding=1), nn.Dropout(0.3)
        self.dense = nn.Linear(4 * size**2, 16)

    def forward(self, images):
        return self.dense(self.drop(self.conv(images).relu()).view(images.size(0), -1))


class Smooth(nn.Module):
    def __init__(self, channels, size):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(channels, 4, 3, bias=False), nn.BatchNorm2d(4)

    def forward(self, images):
        return self.norm(self.conv(images)).tanh().flatten(1)


class Checkpointed(Plain):
    def forward(self, images):
        return checkpoint(super().forward, images, use_reentrant=False)


class NoisyGradient(Plain):
    def forward(self, images):
        rows = super().forward(images)
        if rows.requires_grad:
            rows.register_hook(lambda gradient: gradient + 0.01 * torch.randn_like(gradient))
        return rows


class Everything(Plain):
    def __init__(self, size, channels):
        super().__init__(channels, size)
        self.lazy, self.norm, self.unused = nn.LazyLinear(16), nn.BatchNorm1d(16), nn.Linear(2, 2)
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)
        self.second.weight = self.first.weight
        self.fixed = nn.Parameter(torch.randn(16), requires_grad=False)
        self.register_buffer("mask", torch.arange(16) > 2)
        self.register_buffer("order", torch.randperm(16))
        self.register_buffer("floor", torch.full((16,), -torch.inf))
        self.register_buffer("large", torch.tensor([2**40 + 1]))
        self.register_buffer("gain", torch.ones(16, dtype=torch.float16))
        self.register_buffer("seen", torch.zeros((), dtype=torch.float64))

    def forward(self, images):
        self.seen += self.training
        rows = self.norm(self.lazy(super().forward(images.mul_(2))))
        rows = self.second(self.first(rows).tanh())[:, self.order] * self.gain + self.fixed
        return torch.where(self.mask, rows.maximum(self.floor), 0) * (self.large % 2)


class Jitter(Term):
    def __init__(self):
        self.scale = torch.rand(())

    def begin(self, visit):
        self.centre = torch.randn(())

    def loss(self, step):
        return self.scale * (step.embeddings - self.centre * torch.randn(128)).square().mean()

    def merge(self, shared, reported, share):
        shared["drawn"] = torch.rand(3)


def mistaken(forward):
    return type("Mistaken", (Plain,), {"forward": lambda s, x: forward(s, Plain.forward(s, x))})


Maps = mistaken(lambda self, rows: rows[:, :, None])
Pair = mistaken(lambda self, rows: (rows, rows))
Squeezed = mistaken(lambda self, rows: rows.squeeze())
WrongSize = mistaken(lambda self, rows: rows @ torch.ones(5, 5))
AlwaysDropping = mistaken(lambda self, rows: dropout(rows))
FromNumPy = mistaken(lambda self, rows: rows + self.training * np.random.rand())
InPlace = mistaken(lambda self, rows: rows.sigmoid().mul_(2))
NoBf16 = mistaken(lambda self, rows: rows + rows.detach().numpy().size)


class Unsaved(Plain):
    def __init__(self, channels, size):
        super().__init__(channels, size)
        self.shift = torch.randn(16)

    def forward(self, images):
        return super().forward(images) + self.shift


class Reassigning(Plain):
    def __init__(self, channels, size):
        super().__init__(channels, size)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, images):
        if self.training:
            self.seen = self.seen + 1
        return super().forward(images) + self.seen


class NoArguments(nn.Module):
    def __init__(self):
        super().__init__()
