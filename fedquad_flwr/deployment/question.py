"""A task as three digests, to which a site binds its masks and its ledger."""

from dataclasses import asdict

from fedquad_flwr.config.keys import CIRCUMSTANCES, HARDWARE, LOCATIONS, flat
from fedquad_flwr.privacy.keys import digest
from fedquad_flwr.privacy.masks import vector_digest
from fedquad_flwr.privacy.participant import Question
from fedquad_flwr.queries.catalogue import QUERIES
from fedquad_flwr.queries.messages import Task
from fedquad_flwr.queries.private import PRIVATE
from fedquad_flwr.tensors import Tensors, under

_OWN = CIRCUMSTANCES | HARDWARE | LOCATIONS  # settings in which sites may differ
_OWN_DETAILS = {"sum", "tested"}  # the first is bound otherwise; see `SiteHost.is_tested`
_CHOOSING_IMAGES = ("seed", "data.", "privacy.", "eval.validation", "eval.calibrat")


def question_of(task: Task) -> Question:
    """Masks cancel only between sites whose questions are the same.

    So the server can't give the others settings under which they add nothing to one site's answer.
    """
    weights = _digest_of(under("weights", task.tensors))
    rest = {k: t for k, t in task.tensors.items() if not k.startswith(("weights/", "state/"))}
    details = {name: value for name, value in task.details.items() if name not in _OWN_DETAILS}
    spec = task.spec and asdict(task.spec)
    content = digest(_settings(task), spec, task.round, details, weights, _digest_of(rest))
    return Question(_query(task, weights), basis_of(task, task.kind), content)


def basis_of(task: Task, kind: str) -> str:
    """For a query of this kind in the task's run. It stays the same when the run is resumed."""
    settings = {k: v for k, v in _settings(task).items() if k.startswith(_CHOOSING_IMAGES)}
    spec = task.spec
    shape = spec and (spec.classes, spec.size, spec.channels, spec.range, spec.windows)
    return digest(task.details["run"], kind, settings, shape)


def _query(task: Task, weights: str) -> str:
    """A round's query is one query whatever is sent with it. Others go by their model."""
    if task.kind == PRIVATE.kind:
        named = (task.details.get(key) for key in ("statistic", "number", "noise", "rate"))
        return digest(task.kind, task.cfg.privacy.unit, *named)
    if QUERIES[task.kind].each_round:
        return digest(task.kind, task.round)
    if task.kind in ("moments", "cover"):
        return digest(task.kind)
    if task.kind == "read_out" and task.spec and task.spec.frozen:  # no round moves its features
        return digest(task.kind)
    return digest(task.kind, weights, bool(task.details.get("validation")))


def _settings(task: Task) -> dict[str, object]:
    return {key: value for key, value in flat(task.cfg).items() if key not in _OWN}


def _digest_of(tensors: Tensors) -> str:
    return digest({
        name: (str(each.dtype), each.shape, vector_digest(each.numpy()))
        for name, each in tensors.items()
    })  # fmt: skip
