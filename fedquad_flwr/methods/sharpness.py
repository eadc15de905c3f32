"""FedSAM: a gradient rule that seeks flat minima."""

from collections.abc import Callable

from torch import Tensor

from fedquad_flwr.methods.term import Term


class SharpnessAware(Term):
    """Take the gradient at the point that lies `weight` uphill, the paper's rho."""

    several_labels = True
    replayable = True

    def gradient(self, gradient: Tensor, gradient_at: Callable[[Tensor], Tensor]) -> Tensor:
        return gradient_at(gradient * (self.weight / (gradient.norm() + 1e-12)))
