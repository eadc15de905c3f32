"""A finished run's model file, brought to the sites that were away at its end."""

import logging
import time
from pathlib import Path
from typing import Any

import torch

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import some
from fedquad_flwr.deployment.registry import Registry
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.queries.catalogue import STORING
from fedquad_flwr.queries.exchange import Exchange
from fedquad_flwr.queries.messages import Link
from fedquad_flwr.queries.recipients import Nodes
from fedquad_flwr.runs.model_file import read_spec

log = logging.getLogger(__name__)


def send_model(
    cfg: Config, link: Link, path: Path, names: list[str], record: dict[str, Any] | None
) -> list[str]:
    """Have the named sites store the file, unchanged. Returns those that did.

    `record` is the registry's, if it was kept.
    """
    registry, spec = Registry(cfg, link), read_spec(path)  # refuses a damaged file
    registry.restore(spec, record)
    found = _wait_for(registry, names)
    nodes = Nodes(cfg, spec, link, registry.timeout, [(name, found.get(name)) for name in names])
    file = {"file": torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)}
    details = {"run": registry.run, "final": Path(str(cfg.output)).name}
    missing = Exchange(STORING, nodes, nodes.everyone, file, details).run().missing
    stored = [name for client, name in enumerate(names) if client not in missing]
    if not stored:
        reason = registry.left_out.get(names[0], missing[0])
        raise FedQuadError(f"the model reached none of {some(names)}: {reason}")
    for name in stored:
        log.info("site %r has the final model", name)
    return stored


def _wait_for(registry: Registry, names: list[str]) -> dict[str, int]:
    """The nodes of the named sites, once all are connected or `faults.connect_timeout` is up."""
    deadline = time.monotonic() + registry.cfg.faults.connect_timeout
    log.info("waiting for %s, to send the final model", some(names))
    while True:
        registry.admit()
        nodes = {s.name: s.node for s in registry.sites if s.name in names and s.node is not None}
        left = deadline - time.monotonic()
        if len(nodes) == len(names) or left < 0:
            return nodes
        time.sleep(min(1.0, left))
