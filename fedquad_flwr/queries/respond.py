"""The only way out of a client."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from fedquad_flwr.privacy.threshold import Threshold
from fedquad_flwr.queries.catalogue import QUERIES
from fedquad_flwr.queries.messages import BadReply, Reply, Task
from fedquad_flwr.tensors import Tensors


class Answer(NamedTuple):
    """What one client has computed, under the names of its query's fields."""

    values: Tensors
    covered: Callable[[Threshold], Tensors] | None = None  # computes the thresholded fields
    state: Tensors = {}  # noqa: RUF012
    images: int = 0


Release = Callable[[Answer], Answer]  # gives the answer with all its fields in `values`


class Sender(Protocol):
    """A real site, or a process of a simulation."""

    at_site: bool

    def threshold(self, task: Task) -> Threshold: ...

    def explain(self, error: Exception) -> str:
        """The error in words that the server may get."""


def respond(task: Task, sender: Sender, compute: Callable[[Task, Release], Reply]) -> Reply:
    """The reply that `compute` makes, if all that is in it may leave. Otherwise an error.

    `compute` passes each client's answer through the function that it is given. That applies the
    threshold, and a field that the threshold covers gets into the reply in no other way.
    """

    def release(answer: Answer) -> Answer:
        if not answer.covered:
            return answer
        found = answer.covered(threshold)
        released.update(found)
        return Answer(answer.values | found, None, answer.state, answer.images)

    try:
        fields, released = QUERIES[task.kind].asked_for(task, sender.at_site), set[str]()
        threshold = sender.threshold(task)
        reply = compute(task, release)
        for key in (*reply.details, *reply.tensors):
            field = next((field for field in fields if field.matches(key)), None)
            if field is None:
                raise BadReply("it would have sent a field that is not declared")
            if field.thresholded and key.removeprefix("update/") not in released:
                raise BadReply(f"it would have sent {field.name} without the threshold")
        return reply
    except Exception as error:
        return Reply(error=sender.explain(error))
