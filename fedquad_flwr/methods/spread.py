"""Terms that keep a client's embeddings and predictions from collapsing onto its few classes."""

import torch
from torch import Tensor

from fedquad_flwr.methods.term import Step, Term


class Decorrelation(Term):
    """FedDecorr: the mean squared correlation of two of the embedding's dimensions.

    As in the authors' code, it is scaled by (B - 1)² / B for a batch of B.
    """

    several_labels = True
    replayable = True

    def loss(self, step: Step) -> Tensor | float:
        images, width = step.embeddings.shape
        if images < 2 or width < 2:
            return 0.0
        variance, mean = torch.var_mean(step.embeddings, 0)
        standard = (step.embeddings - mean) / (variance + 1e-8).sqrt()
        above_diagonal = (standard.T @ standard).triu(1)
        return 2 * above_diagonal.square().sum() / (width * (width - 1) * images)


class Uniformity(Term):
    """FedUV: a Gaussian kernel over pairs of embeddings, as wide as their median distance."""

    several_labels = True

    def loss(self, step: Step) -> Tensor | float:
        squares = torch.pdist(step.embeddings).square()
        apart = squares[squares > 0]
        return (-squares / apart.median()).exp().mean() if len(apart) else 0.0


class PredictionVariance(Term):
    """FedUV: each class's probability should vary over the batch as it would in a balanced one."""

    needs_head = True
    replayable = True

    def loss(self, step: Step) -> Tensor | float:
        images, classes = step.logits.shape
        if images < 2:
            return 0.0
        return (classes**-0.5 - step.logits.softmax(1).std(0)).relu().mean()
