"""The query of a run under `privacy.epsilon`. Its reply is one sum, which gets noise."""

from functools import partial

from fedquad_flwr.privacy.gaussian import GRID
from fedquad_flwr.queries.declaration import Combine, Field, Query
from fedquad_flwr.queries.messages import Task

# docs/differential-privacy.md says what each is, and `client/private` computes them.
STATISTICS = (
    *("count", "patches", "mean", "products", "head_gradient", "gradient"),
    *("lengths", "update", "local_layers", "centres", "confidence"),
)


def _asks_for(name: str, task: Task) -> bool:
    return task.details.get("statistic") == name


_bounded = partial(
    Field, combine=Combine.SUM, shape=("released",), sensitivity=GRID, norm=2, signed=True
)
_state = partial(Field, combine=Combine.EACH, optional=True, when=partial(_asks_for, "update"))

PRIVATE = Query("private", "a private sum", (
    *(_bounded(name, when=partial(_asks_for, name)) for name in STATISTICS),
    _state("state/*/ticket", shape=(), only="site"),
    _state("state/*", only="simulation"),
))  # fmt: skip

# All else that may be asked under an epsilon. These tell of sizes, test images and keys.
UNCHARGED = ("hello", "score", "personal", "store", "deal", "confirm", "reveal")


def may_be_asked(task: Task) -> bool:
    """Whether the query has a stated sensitivity, or needs none."""
    if task.cfg.privacy.epsilon is None:
        return task.kind != PRIVATE.kind
    if task.kind == PRIVATE.kind:
        return task.details.get("statistic") in STATISTICS
    return task.kind in UNCHARGED
