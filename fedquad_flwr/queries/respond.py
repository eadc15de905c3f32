"""The only way out of a client."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from fedquad_flwr.privacy.threshold import Threshold
from fedquad_flwr.queries.catalogue import QUERIES
from fedquad_flwr.queries.messages import BadReply, Reply, Task
from fedquad_flwr.queries.private import may_be_asked
from fedquad_flwr.tensors import Tensors


class Answer(NamedTuple):
    """What one client has computed, under the names of its query's fields."""

    values: Tensors
    covered: Callable[[Threshold], Tensors] | None = None  # computes the thresholded fields
    state: Tensors = {}  # noqa: RUF012
    images: int = 0


class Release:
    """Applies a task's threshold. A field that it covers gets into a reply in no other way."""

    def __init__(self, threshold: Threshold) -> None:
        self.threshold, self.released = threshold, set[str]()

    def __call__(self, answer: Answer) -> Answer:
        """The answer with all its fields in `values`."""
        if not answer.covered:
            return answer
        found = answer.covered(self.threshold)
        self.released.update(found)
        return Answer(answer.values | found, None, answer.state, answer.images)


class Sender(Protocol):
    """A real site, or a process of a simulation."""

    at_site: bool

    def protect(self, task: Task, answer: Callable[[Threshold], Reply]) -> Reply:
        """Call `answer` with the task's threshold. A real site then masks what is summed."""

    def explain(self, error: Exception) -> str:
        """The error in words that the server may get."""


def respond(task: Task, sender: Sender, compute: Callable[[Task, Release], Reply]) -> Reply:
    """The reply that `compute` makes, if all that is in it may leave. Otherwise an error.

    `compute` passes each client's answer through the `Release` that it is given.
    """

    def answer(threshold: Threshold) -> Reply:
        fields, release = QUERIES[task.kind].asked_for(task, sender.at_site), Release(threshold)
        reply = compute(task, release)
        for key in (*reply.details, *reply.tensors):
            field = next((field for field in fields if field.matches(key)), None)
            if field is None:
                raise BadReply("it would have sent a field that is not declared")
            if field.thresholded and key.removeprefix("update/") not in release.released:
                raise BadReply(f"it would have sent {field.name} without the threshold")
        return reply

    try:
        if not may_be_asked(task):
            raise BadReply("under privacy.epsilon, and only then, all sums are clipped and noised")
        return sender.protect(task, answer)
    except Exception as error:
        return Reply(error=sender.explain(error))
