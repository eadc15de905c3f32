"""A deployment in this process: our ServerApp and ClientApp, with a grid in between."""

import copy
import json
from dataclasses import dataclass, field
from itertools import count
from types import SimpleNamespace

from flwr.app import Message

from fedquad_flwr.flower.client import serve
from fedquad_flwr.flower.records import decode_reply, decode_task, encode_reply
from fedquad_flwr.flower.server import _settle
from fedquad_flwr.flower.transport import Transport
from fedquad_flwr.runs.driver import drive


@dataclass
class Node:
    node_id: int
    name: str  # as registered
    config: dict
    online: bool = True
    hangs: bool = False
    tamper: object = None  # changes a reply in place, given its task, before it is masked
    garble: object = None  # the same, on its way to the server
    inbox: list = field(default_factory=list)


class NearSites:
    def __init__(self, home):
        self.home, self.nodes, self.replies, self.traffic = home, {}, {}, []
        self.computed = []  # as `traffic`, but before the masks
        self.output, self.before_round = home / "run", {}
        self._ids = count(10)

    def connect(self, folder, registered=True, key=None, **config):
        config = {"data-path": str(folder), "output": str(self.home / folder.name)} | {
            name.replace("_", "-"): value for name, value in config.items()
        }
        node = Node(next(self._ids), folder.name if registered else "", config)
        self.nodes[key or folder.name] = node
        return node

    def connect_all(self, root, **config):
        for folder in sorted(root.iterdir(), reverse=True):
            self.connect(folder, **config)
        return self

    def run(self, overrides=""):
        return self.start(f"output={self.output} {overrides}")

    def resume(self, overrides=""):
        return self.start(f"resume={self.output} {overrides}")

    def start(self, overrides):
        cfg = _settle(overrides, self, simulated=False)
        return drive(cfg, Transport(self, None))

    def lines(self):
        return list(map(json.loads, (self.output / "metrics.jsonl").read_text().splitlines()))

    def model(self, site=None):
        return (
            (self.home / site / "run" if site else self.output) / "model.safetensors"
        ).read_bytes()

    # Flower's Grid

    def get_nodes(self):
        if (self.output / "metrics.jsonl").exists():
            self.before_round.pop(len(self.lines()) + 1, lambda: None)()
        return [node for node in self.nodes.values() if node.online]

    def push_messages(self, messages):
        return list(map(self._push, messages))

    def _push(self, message):
        message.metadata.__dict__["_message_id"] = str(next(self._ids))
        [node] = (n for n in self.nodes.values() if n.node_id == message.metadata.dst_node_id)
        node.inbox.append(message)
        return message.metadata.message_id

    def pull_messages(self, ids):
        for node in self.nodes.values():
            while node.inbox and not node.hangs:
                message = node.inbox.pop(0)
                self.replies[message.metadata.message_id] = self._serve(node, message)
        return [self.replies.pop(each) for each in ids if each in self.replies]

    def _serve(self, node, message):
        self.serving = node
        answer = serve(message, SimpleNamespace(node_config=node.config))
        if answer.has_error() or not message.content:
            return answer
        task, reply = decode_task(message.content), decode_reply(answer.content)
        self.traffic.append((node, task, reply))
        if node.garble:
            node.garble(task, reply)
        return Message(encode_reply(reply), reply_to=message)

    def spying_on(self, protect):
        """A stand-in for `SiteHost.protect`, which sees each answer before it is masked."""

        def spied(host, task, answer):
            def seen(threshold):
                node, reply = self.serving, answer(threshold)
                if node.tamper:
                    node.tamper(task, reply)
                self.computed.append((node, task, copy.deepcopy(reply)))
                return reply

            return protect(host, task, seen)

        return spied
