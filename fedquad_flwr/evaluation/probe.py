"""The linear probe: scikit-learn's LogisticRegression(C=1) on standardised embeddings.

scikit-learn's own solvers are several times slower, because embeddings are badly conditioned. This
L-BFGS preconditions with an approximation of the Hessian: one for few classes, and one for many.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.evaluation.heartbeat import Heartbeat
from fedquad_flwr.evaluation.lbfgs import Preconditioner, minimise
from fedquad_flwr.evaluation.products import linear
from fedquad_flwr.evaluation.threads import single_threaded_ops, summed

TOLERANCE = 1e-6
CHUNK = 4096  # images at once, at the most
LOGITS = 2**22  # held at once by each thread
FEW_CLASSES = 256  # past this, nothing of classes times classes is worth its cost
MOST_WEIGHTS = 2**23  # classes times width; the search keeps about 50 copies of them


def check_probe(classes: int, width: int) -> None:
    if classes * width > MOST_WEIGHTS:
        raise FedQuadError(
            f"with {classes:,} classes the probe takes a model.embedding of up to "
            f"{MOST_WEIGHTS // classes:,}, not {width:,}: lower it, or set 'eval.scores=[head,knn]'"
        )


@single_threaded_ops()
def fit_probe(train: Tensor, labels: Tensor, classes: int) -> Callable[[Tensor], Tensor]:
    """The function from embeddings to logits; minus infinity for a class never seen."""
    std, mean = torch.std_mean(train, 0, correction=0)
    std = torch.where(std > 1e-6 * mean.abs(), std, torch.inf)  # a constant says nothing
    present, labels = labels.unique(return_inverse=True)
    problem = _Regression((train - mean) / std, labels, len(present))
    heartbeat = Heartbeat()

    def progress(steps: int, gain: float) -> None:
        heartbeat.say(f"the probe, step {steps}: {gain:.0e} left to gain, ends at {TOLERANCE:.0e}")

    weights = minimise(problem.loss, problem.preconditioner, problem.start(), TOLERANCE, progress)

    def logits(queries: Tensor) -> Tensor:
        result = queries.new_full((len(queries), classes), -torch.inf)
        result[:, present] = linear(problem.features((queries - mean) / std), weights)
        return result

    return logits


class _Regression:
    """Summed cross-entropy plus half the squared weights. The last column is the intercept."""

    def __init__(self, points: Tensor, labels: Tensor, classes: int) -> None:
        self.device, self.labels, self.classes = points.device, labels, classes
        # A rotation changes neither term, and makes the features' Gram matrix diagonal.
        [gram] = summed(lambda x: [linear(x.T, x.T)], points.split(CHUNK), self.device)
        spread, axes = torch.linalg.eigh(gram)
        self.axes = axes.T.float().contiguous()
        self.spread = torch.cat([spread.clamp_min(0), spread.new_full((1,), len(points))])
        rows = min(CHUNK, LOGITS // classes)
        self.chunks = [
            (self.features(x), y)
            for x, y in zip(points.split(rows), labels.split(rows), strict=True)
        ]
        every = len(self.chunks)
        self.sample = self.features(points[::every]), labels[::every]
        # For two classes scikit-learn fits one vector: the difference of these two.
        self.penalty = torch.full_like(self.spread, 2.0 if classes == 2 else 1.0)
        self.penalty[-1] = 0

    def features(self, points: Tensor) -> Tensor:
        return torch.nn.functional.pad(linear(points, self.axes), (0, 1), value=1.0)

    def start(self) -> Tensor:
        sums = self.spread.new_zeros(self.classes, len(self.spread))
        for x, y in self.chunks:
            sums.index_add_(0, y, x.double())
        guess = self._nearest_mean if self.classes > FEW_CLASSES else self._discriminant
        start = guess(sums[:, -1:], sums[:, :-1] / sums[:, -1:])
        return (start - start.mean(0)).float()

    def _discriminant(self, counts: Tensor, means: Tensor) -> Tensor:
        """Linear discriminant analysis, with a ridge."""
        within = torch.diag(self.spread[:-1] * 1.1 + 10) - means.T @ (counts * means)
        weights = torch.linalg.solve(within / len(self.labels), means.T).T
        intercepts = counts.log() - (weights * means).sum(1, keepdim=True) / 2
        return torch.cat([weights, intercepts], 1)

    def _nearest_mean(self, counts: Tensor, means: Tensor) -> Tensor:
        """As sure of the nearest class mean as is best on a sample of the images.

        With few images of each class, the discriminant is far too sure, and takes many more steps.
        """
        x, y = self.sample
        nearness = torch.cat([means, -means.square().sum(1, keepdim=True) / 2], 1).float()
        logits, prior = linear(x, nearness), counts.log().float()
        penalty = float(means.square().sum()) / 2 / len(self.labels)

        def cost(scale: float) -> float:
            return float(cross_entropy(scale * logits + prior.T, y)) + scale**2 * penalty

        start = nearness * min((2 ** (-k / 2) for k in range(30)), key=cost)
        start[:, -1:] += prior
        return start

    def loss(self, weights: Tensor) -> tuple[float, Tensor]:
        def part(chunk: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            x, y = chunk
            log_p = linear(weights, x).log_softmax(0)
            value = -log_p.gather(0, y[None]).sum(dtype=torch.float64)
            # The floor keeps out subnormal numbers, which slow a CPU down a hundredfold.
            errors = log_p.clamp_min_(-40).exp_().scatter_add_(0, y[None], -x[None, :, -1])
            return value, linear(errors, x.T)

        value, gradient = summed(part, self.chunks, self.device, "a step of the probe")
        pull = self.penalty * weights
        return float(value + (pull * weights).sum() / 2), (gradient + pull).float()

    def preconditioner(self, weights: Tensor) -> Preconditioner:
        return (self._by_class if self.classes > FEW_CLASSES else self._kronecker)(weights)

    def _kronecker(self, weights: Tensor) -> Preconditioner:
        """The Hessian as a product: the features' spread, and which classes are confused."""

        def part(chunk: tuple[Tensor, Tensor]) -> list[Tensor]:
            p = _chances(weights, chunk[0])
            return [torch.diag(p.sum(1)) - linear(p, p)]

        [doubt] = summed(part, self.chunks, self.device)
        values, axes = torch.linalg.eigh(doubt / len(self.labels))
        curvature = values.clamp_min(0)[:, None] * self.spread + self.penalty.clamp_min(1)
        return lambda gradient: (axes @ (axes.T @ gradient.double() / curvature)).float()

    def _by_class(self, weights: Tensor) -> Preconditioner:
        """Each class's own block of the Hessian, taken as diagonal about the class's own centre.

        The centre is the mean of the images that may or may not be of the class.
        """

        def part(chunk: tuple[Tensor, Tensor]) -> list[Tensor]:
            x, p = chunk[0], _chances(weights, chunk[0])
            doubt = (p * (1 - p)).clamp_min_(1e-9)
            return [linear(doubt, x.T), linear(doubt, x.square().T)]

        sums, squares = summed(part, self.chunks, self.device, "a step of the probe")
        centres = sums / sums[:, -1:]
        centres[:, -1] = 0
        curvature = ((squares - sums * centres).clamp_min(0) + self.penalty).float()
        curvature[:, -1] += 0.03  # an intercept has no penalty to keep its step within bounds
        centres = centres.float()

        def precondition(gradient: Tensor) -> Tensor:
            # What is added to every class changes no chance, so the search keeps clear of it.
            gradient = gradient - gradient.mean(0)
            step = (gradient - centres * gradient[:, -1:]) / curvature
            step[:, -1] -= (step * centres).sum(1)
            return step - step.mean(0)

        return precondition


def _chances(weights: Tensor, features: Tensor) -> Tensor:
    """By class and image, with a floor that keeps out subnormal numbers."""
    return linear(weights, features).log_softmax(0).clamp_min_(-20).exp_()
