"""A worker's reply, put together as its clients finish."""

import threading
from collections.abc import Callable
from contextlib import nullcontext

from fedquad_flwr.client.streams import after_all_streams
from fedquad_flwr.queries.catalogue import EACH, QUERIES
from fedquad_flwr.queries.messages import BadReply, Reply, Task
from fedquad_flwr.queries.respond import Answer
from fedquad_flwr.queries.sums import WeightedSum, check_finite
from fedquad_flwr.tensors import Tensors, moved, nest, size_in_bytes

WAITING_BYTES = 128 << 20


class PartialSum:
    """A group replies with its fixed-point sum, and a lone client with its plain update.

    Where the server needs each update, a group's reply has a lone client's under `apart/CLIENT`.
    Answers on a GPU wait to be added together, since reading one would stall every stream.
    """

    def __init__(self, task: Task, explain: Callable[[Exception], str]) -> None:
        self._on_gpu, self._explain = task.cfg.runtime.device == "cuda", explain
        self._sum, self._tensors = WeightedSum(task.details["planned"]), Tensors()
        self._outcomes: dict[int, int | str] = dict.fromkeys(task.clients, "it did not train")
        self._waiting: dict[int, Answer] = {}
        self._bytes, self._lock = 0, threading.Lock()
        self._apart = len(task.clients) > 1 and task.details.get("apart", False)
        self._only_counts = all(field.combine is EACH for field in QUERIES[task.kind].fields)

    def add(self, client: int, answer: Answer) -> None:
        with self._lock:
            self._waiting[client] = answer
            self._bytes += size_in_bytes(answer.values) + size_in_bytes(answer.state)
            if not self._on_gpu or self._bytes > WAITING_BYTES:
                self._settle()

    def refuse(self, client: int, error: Exception) -> None:
        self._outcomes[client] = self._explain(error)

    def reply(self) -> Reply:
        self._settle()
        details = {"outcomes": list(self._outcomes.values())}
        return Reply(details, self._tensors | nest("update", self._sum.partial()))

    def _settle(self) -> None:
        waiting, self._waiting, self._bytes = self._waiting, {}, 0
        with after_all_streams() if self._on_gpu else nullcontext():
            self._take(waiting)

    def _take(self, waiting: dict[int, Answer]) -> None:
        pairs = [(answer.values, answer.images) for answer in waiting.values()]
        summed = len(pairs) > 1 and not self._apart and self._sum.add_at_once(pairs)
        for client, (update, _, state, images) in waiting.items():
            try:
                own = {} if summed else self._add_one(moved(update, "cpu"), images)
            except BadReply as error:
                self.refuse(client, error)
            else:
                own |= nest(f"state/{client}", moved(state, "cpu"))
                self._tensors |= nest(f"apart/{client}", own) if self._apart else own
                self._outcomes[client] = images

    def _add_one(self, update: Tensors, images: int) -> Tensors:
        """Returns what must be sent as it is."""
        if self._only_counts:
            return update
        if len(self._outcomes) > 1 and not self._apart:
            self._sum.add(update, images)
            return {}
        check_finite({name: t for name, t in update.items() if not name.startswith("encoded/")})
        return nest("update", update)
