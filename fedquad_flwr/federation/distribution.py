"""A finished run's model file, brought to the sites that were away at its end."""

import logging
import time
from pathlib import Path
from typing import Any

import torch

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import some
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.federation.messages import Link, Task
from fedquad_flwr.federation.roster import Roster
from fedquad_flwr.models.spec import ModelSpec

log = logging.getLogger(__name__)


def distribute(
    cfg: Config,
    link: Link,
    spec: ModelSpec,
    record: dict[str, Any] | None,
    names: list[str],
    content: bytes,
) -> list[str]:
    """Have the named sites store the file `content`. Returns those that did.

    `record` is the roster's, if it was kept. It needs no quorum, since nothing is computed.
    """
    roster = Roster(cfg, link)
    roster.restore(spec, record)
    nodes = _wait_for(roster, names)
    details = {"run": roster.run, "final": Path(str(cfg.output)).name}
    file = {"file": torch.frombuffer(bytearray(content), dtype=torch.uint8)}
    tasks = (Task("store", cfg, spec, 0, [], details, file, node) for node in nodes)
    reasons = {name: roster.left_out.get(name, "not connected") for name in names}
    for task, reply in link.exchange(tasks, roster.timeout):
        name = nodes[int(task.node or 0)]
        if reply.details.get("stored") is True:
            del reasons[name]
            log.info("site %r has the final model", name)
        else:
            reasons[name] = reply.error or "it cannot store it; the site's log says why"
    for name, reason in reasons.items():
        log.warning("site %r still lacks the final model: %s", name, reason)
    if reasons and len(reasons) == len(names):
        raise FedQuadError(f"the model reached none of {some(names)}: {reasons[names[0]]}")
    return [name for name in names if name not in reasons]


def _wait_for(roster: Roster, names: list[str]) -> dict[int, str]:
    """The nodes of the named sites, once all are connected or `faults.connect_timeout` is up."""
    deadline = time.monotonic() + roster.cfg.faults.connect_timeout
    log.info("waiting for %s, to send the final model", some(names))
    while True:
        roster.admit()
        nodes = {s.node: s.name for s in roster.sites if s.name in names and s.node is not None}
        left = deadline - time.monotonic()
        if len(nodes) == len(names) or left < 0:
            return nodes
        time.sleep(min(1.0, left))
