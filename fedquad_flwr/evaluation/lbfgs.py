"""L-BFGS with a preconditioner, which torch.optim's lacks."""

from collections import deque
from collections.abc import Callable

from torch import Tensor

MEMORY = 20
MAX_STEPS = 1000
RETRIES = 20

Preconditioner = Callable[[Tensor], Tensor]


def minimise(
    objective: Callable[[Tensor], tuple[float, Tensor]],
    precondition_at: Callable[[Tensor], Preconditioner],
    point: Tensor,
    tolerance: float,
    progress: Callable[[int, float], None],
) -> Tensor:
    """Descend a convex `objective`, which gives a value and its gradient.

    `precondition_at` approximates the inverse Hessian at a point. The search ends when the next
    step promises less than `tolerance` times the value. `progress` is told each step's number, and
    the share of the value that it promises.
    """
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=MEMORY)
    value, gradient = objective(point)
    for count in range(MAX_STEPS):
        if count == 0 or (count >= 4 and count.bit_count() == 1):  # the curvature settles
            precondition = precondition_at(point)
        step = -_inverse_hessian_times(gradient, history, precondition)
        slope = _dot(step, gradient)
        if not -slope > tolerance * value:
            break
        progress(count + 1, -slope / value)
        for _ in range(RETRIES):
            new_value, new_gradient = objective(point + step)
            if new_value <= value + 1e-4 * slope:
                break
            # To the lowest point of the parabola through what is known, within reason.
            shrink = min(max(0.1, -slope / (2 * (new_value - value - slope))), 0.5)
            step, slope = step * shrink, slope * shrink
        else:
            break  # what is left to gain is below rounding
        change = new_gradient - gradient
        if (curvature := _dot(step, change)) > 0:
            history.append((step, change, curvature))
        point, value, gradient = point + step, new_value, new_gradient
    return point


def _inverse_hessian_times(
    vector: Tensor, history: deque[tuple[Tensor, Tensor, float]], precondition: Preconditioner
) -> Tensor:
    """The two-loop recursion."""
    weights = []
    for step, change, curvature in reversed(history):
        weights.append(_dot(step, vector) / curvature)
        vector = vector.sub(change, alpha=weights[-1])
    vector = precondition(vector)
    if history:
        _, change, curvature = history[-1]
        vector = vector * (curvature / _dot(change, precondition(change)))
    for step, change, curvature in history:
        vector = vector.add(step, alpha=weights.pop() - _dot(change, vector) / curvature)
    return vector


def _dot(a: Tensor, b: Tensor) -> float:
    return float((a * b).sum())
