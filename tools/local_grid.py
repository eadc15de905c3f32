"""A deployment in one process, through Flower's interfaces and the documented settings alone.

It names nothing inside the package, so it runs any commit that is first on `sys.path`.
"""

from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from flwr.app import Context, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity


class LocalGrid:
    """Flower's Grid. Each folder in `images` is a site, which keeps its files under `outputs`."""

    def __init__(self, images: Path, outputs: Path) -> None:
        self.sites = dict(enumerate(sorted(images.iterdir()), start=10))
        self.outputs = outputs
        self._replies: dict[str, Message] = {}
        self._ids = count()

    def run(self, overrides: str) -> None:
        """What `flwr run` does with this override string."""
        from server_app import app

        with patch.multiple(TaskIdentity, _task_id=1, _run_id=1, _node_id=1):
            app(self, Context(1, 1, {}, RecordDict(), {"overrides": overrides}))

    def get_nodes(self) -> list[SimpleNamespace]:
        return [SimpleNamespace(node_id=node, name=site.name) for node, site in self.sites.items()]

    def push_messages(self, messages: list[Message]) -> list[str]:
        return [self._deliver(message) for message in messages]

    def pull_messages(self, ids: list[str]) -> list[Message]:
        return [self._replies.pop(each) for each in ids if each in self._replies]

    def _deliver(self, message: Message) -> str:
        from client_app import app

        id_ = message.metadata.__dict__["_message_id"] = str(
            next(self._ids)
        )  # as Flower's grids do
        node = message.metadata.dst_node_id
        site = self.sites[node]
        config = {"data-path": str(site), "output": str(self.outputs / site.name)}
        self._replies[id_] = app(message, Context(1, node, config, RecordDict(), {}))
        return id_
