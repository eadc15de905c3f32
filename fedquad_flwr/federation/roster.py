"""Which sites take part, and on which node each is to be found now."""

import logging
import math
import time
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np

from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import sorted_names
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.federation.messages import Link, Task
from fedquad_flwr.federation.selection import share_of
from fedquad_flwr.models.spec import ModelSpec

log = logging.getLogger(__name__)

FEWEST_SITES = 2  # when `clients` doesn't say
ASK_AGAIN_AFTER = 120.0  # seconds, for a node that could not join


@dataclass
class Site:
    name: str
    train_images: int
    test_images: int
    device: str
    precision: str
    machine: str
    cores: int
    min_class_count: int
    node: int | None = None


class Roster:
    """A site's place in `sites` is its client id, for the whole run."""

    def __init__(self, cfg: Config, link: Link, timeout: float) -> None:
        self.link, self.timeout = link, timeout
        # The default data set's shape is no guide to the sites' images.
        digits = cfg.data.name == "digits" and (cfg.data.size, cfg.data.channels) == (8, 1)
        self.cfg = replace(cfg, data=replace(cfg.data, size=None, channels=None)) if digits else cfg
        self.sites: list[Site] = []
        self.spec: ModelSpec | None = None
        self._refused: dict[int, float] = {}

    def assemble(self) -> tuple[tuple[str, ...], int, int, np.ndarray]:
        """Wait for the sites. Returns their classes, image size, channels and pixel moments."""
        nodes = link_nodes(
            self.link, self.cfg.clients or FEWEST_SITES, self.cfg.faults.connect_timeout
        )
        found = self._greet(nodes, strictly=True)
        size, channels = (max(each[key] for each in found) for key in ("size", "channels"))
        if any((each["size"], each["channels"]) != (size, channels) for each in found):
            self.cfg = replace(self.cfg, data=replace(self.cfg.data, size=size, channels=channels))
            found = self._greet(nodes, strictly=True)
        by_name = {each["name"]: each for each in found}
        if len(by_name) < len(found):
            raise FedQuadError("two sites have the same name: give each its own site-name")
        self.sites = [_site(by_name[name]) for name in sorted_names(by_name)]
        classes = sorted_names(name for each in found for name in each["classes"])
        return classes, size, channels, np.sum([each["moments"] for each in found], axis=0)

    def reassemble(self, spec: ModelSpec, stored: list[dict[str, Any]]) -> None:
        """To resume, a quorum of the sites will do."""
        self.spec, self.sites = spec, [replace(Site(**each), node=None) for each in stored]
        quorum = math.ceil(share_of(self.cfg.faults.quorum, len(self.sites)))
        link_nodes(self.link, len(self.sites), self.cfg.faults.connect_timeout, at_least=quorum)
        self.admit()

    def admit(self) -> None:
        """Note who is away, and greet the nodes that are new: late sites and restarted ones."""
        nodes = self.link.nodes()
        for site in self.sites:
            site.node = site.node if site.node in nodes else None
        known = {site.node for site in self.sites}
        known |= {node for node, when in self._refused.items() if time.monotonic() < when}
        places = {site.name: place for place, site in enumerate(self.sites)}
        for details in self._greet({node: nodes[node] for node in nodes.keys() - known}):
            site = _site(details)
            if site.name not in places:
                places[site.name] = len(self.sites)
                self.sites.append(site)
                log.info("site %r joins", site.name)
                continue
            before = self.sites[places[site.name]]
            if before.node:  # its old node has died, and the SuperLink has yet to notice
                self._refused[before.node] = math.inf
            if before.device == site.device:
                site.precision = before.precision
            self.sites[places[site.name]] = site
            log.info("site %r is back", site.name)

    def record(self) -> dict[str, Any]:
        assert self.spec
        return {"spec": asdict(self.spec), "sites": [asdict(site) for site in self.sites]}

    def _greet(self, nodes: dict[int, str], strictly: bool = False) -> list[dict[str, Any]]:
        tasks = [Task("hello", self.cfg, self.spec, node=node) for node in nodes]
        found = []
        for task, reply in self.link.exchange(tasks, self.timeout):
            node, details = int(task.node or 0), reply.details
            if reply.error is None:
                name = nodes[node] or details["name"] or f"site-{details['id']}"
                found.append(details | {"name": sorted_names([name])[0], "node": node})
                continue
            problem = f"site {nodes[node] or node!r} cannot join: {reply.error}"
            if strictly:
                raise FedQuadError(problem)
            log.warning("%s", problem)
            self._refused[node] = time.monotonic() + ASK_AGAIN_AFTER
        return found


def link_nodes(
    link: Link, wanted: int, seconds: float, at_least: int | None = None
) -> dict[int, str]:
    """Wait until `wanted` nodes are connected. When the time is up, `at_least` will do."""
    deadline, announced = time.monotonic() + seconds, None
    while len(nodes := link.nodes()) < wanted:
        left = deadline - time.monotonic()
        if left < 0:
            if len(nodes) >= (at_least or wanted):
                break
            raise FedQuadError(
                f"only {len(nodes)} of {wanted} nodes connected within {seconds:g} s "
                "(faults.connect_timeout)"
            )
        if len(nodes) != announced:
            announced = len(nodes)
            log.info(
                "waiting for %d nodes, %d connected; giving up in %.0f s", wanted, announced, left
            )
        time.sleep(min(1.0, left))
    return nodes


def _site(details: dict[str, Any]) -> Site:
    return Site(**{each.name: details[each.name] for each in fields(Site)})
