"""Which sites take part, and on which node each is to be found now."""

import logging
import math
import secrets
import time
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np

from fedquad_flwr.config.limits import MAX_CLASSES, MAX_SITES, check_count
from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import canonical, some, sorted_names
from fedquad_flwr.data.images.pixel_range import Range, agreed_range
from fedquad_flwr.data.splits.calibration_images import choose_share, share_is_open
from fedquad_flwr.data.splits.tested_sites import check_names, is_named
from fedquad_flwr.deployment.admission import admitted_sites
from fedquad_flwr.deployment.secure_sum import Group, SecureSum
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.fingerprint import fingerprint
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.participation import share_of
from fedquad_flwr.privacy.pins import majority
from fedquad_flwr.queries.catalogue import MOMENTS
from fedquad_flwr.queries.exchange import Exchange
from fedquad_flwr.queries.greeting import GREETING
from fedquad_flwr.queries.messages import Link
from fedquad_flwr.queries.recipients import Nodes

log = logging.getLogger(__name__)

ROUND_TIMEOUT = 3600.0  # when `faults.round_timeout` doesn't say
ASK_AGAIN_AFTER = 120.0  # seconds, for a node that could not join

Hello = dict[str, Any]


@dataclass
class Member:
    """What the server knows of a site."""

    name: str
    registered: bool  # the name is the one that the SuperLink has for its key
    train_images: int
    test_images: int
    device: str
    precision: str
    machine: str
    cores: int
    min_class_count: int
    node: int | None = None
    data: str | None = None  # a digest of its images and labels
    validation_images: int = 0  # its val split, and those that `eval.validation` holds out
    reserved_images: int = 0  # for validation or held out, that it can calibrate on
    key: str | None = None  # the public one, for masks
    single_updates: bool = False  # whether it lets an aggregator see its update
    unlabelled_images: int = 0  # among its training images

    @property
    def has_labels(self) -> bool:
        return self.train_images > self.unlabelled_images


class Registry:
    """A site's place in `sites` is its client id, for the whole run."""

    def __init__(self, cfg: Config, link: Link) -> None:
        self.cfg, self.link = cfg, link
        self.timeout = cfg.faults.round_timeout or ROUND_TIMEOUT
        self.run = secrets.token_hex(8)  # by which sites know a resumed run again
        self.sites: list[Member] = []
        self.spec: ModelSpec | None = None
        self.left_out: dict[str, str] = {}  # those who could not join, and why
        self._ask_again: dict[int, float] = {}
        self.weights: str | None = None  # the SHA-256 of the weights that sites must hold
        self._admitted = admitted_sites()
        self._group = Group(self.run, {}, [])
        self.cover: dict[str, Any] | None = None  # see `RemoteClients.greet`

    @property
    def group(self) -> Group:
        """The sites that a sum is shared among.

        Under `fedquad server` they are all who are admitted, connected or not, since sites refuse
        any change to the list. Otherwise the list grows as sites join.
        """
        roster = self._admitted or {site.name: site.key for site in self.sites if site.key}
        if (self.run, roster) != (self._group.run, self._group.roster):
            check_count(len(roster), MAX_SITES, "sites")
            self._group = Group(self.run, roster, [])
        self._group.names = [site.name for site in self.sites]
        return self._group

    def assemble(self) -> tuple[tuple[str, ...], int, int, np.ndarray | None, Range | None, str]:
        """Wait for the sites. Returns their classes, size, channels, moments, range and target."""
        if self.cfg.clients == 1:
            raise FedQuadError(
                "clients=1: real sites send only into sums of two or more. One site can train by "
                "itself, with `fedquad train data=custom data.path=DIR clients=1`"
            )
        wanted = self.cfg.clients or majority(self._admitted)
        hoped, seconds = self.cfg.clients or len(self._admitted), self.cfg.faults.connect_timeout
        nodes = _wait_for_nodes(self.link, max(wanted, hoped), seconds, at_least=wanted)
        found, asked = list[Hello](), dict[int, str]()
        while nodes:  # more may connect while the first read their images
            found += self._greet(nodes)
            asked |= nodes
            nodes = {node: name for node, name in self.link.nodes().items() if node not in asked}
        self._require(wanted, found)
        training = self._training(found)
        size, channels = (max(each[key] for each in training) for key in ("size", "channels"))
        agreed = list(agreed_range(each["range"] for each in training))
        data = replace(self.cfg.data, size=size, channels=channels, range=agreed or None)
        if agreed:  # a range that was measured leaves DICOM images their own windows
            data.windows = self.cfg.data.own_windows
        target = "several" if any(each["target"] == "several" for each in found) else "one"
        if (target, data.labels) == ("several", "auto"):
            data.labels = target
        self.cfg = replace(self.cfg, data=data)
        others = [
            each["node"]
            for each in found
            if (each["size"], each["channels"], each["target"]) != (size, channels, target)
            or each["range"] not in ([], agreed)
        ]
        found = [each for each in found if each["node"] not in others]
        found += self._greet({node: asked[node] for node in others})
        self._require(wanted, found)

        by_name: dict[str, Hello] = {}
        for each in found:
            if by_name.setdefault(each["name"], each) is not each:
                raise FedQuadError(f"two sites are named {each['name']!r}: give each its own name")
        found = [by_name[name] for name in sorted_names(by_name)]
        if len({each["key"] for each in found}) < len(found):
            raise FedQuadError("two sites have one key: give each its own folder, or `output`")
        self.sites = list(map(_member, found))
        self._admit_those_present()
        if share_is_open(replace(self.cfg, data=replace(data, name="custom"))):
            self._settle_calibration([each["spare_images"] for each in found])
        classes = sorted_names(name for each in found for name in each["classes"])
        check_count(len(classes), MAX_CLASSES, "classes")
        range_ = None if data.rules == 1 else tuple(agreed)
        moments = self._moments() if self.cfg.privacy.epsilon is None else None
        return classes, size, channels, moments, range_, target

    def reassemble(self, spec: ModelSpec, record: dict[str, Any]) -> None:
        """To resume, a quorum of the sites will do."""
        self.restore(spec, record)
        seconds = self.cfg.faults.connect_timeout
        quorum = math.ceil(share_of(self.cfg.faults.quorum, len(self.sites)))
        _wait_for_nodes(self.link, len(self.sites), seconds, at_least=quorum)
        self.admit(any_site=True)
        self._admit_those_present()

    def restore(self, spec: ModelSpec, record: dict[str, Any] | None) -> None:
        """The sites of a `record`, all away until `admit` finds them."""
        self.spec = spec
        if record:
            self.run, self.cover = record["run"], record.get("cover")
            self.sites = [replace(Member(**each), node=None) for each in record["sites"]]

    def admit(self, any_site: bool = False) -> None:
        """Note who is away, and greet the nodes that are new: late sites and restarted ones.

        Unless `any_site` may come, one that was admitted after the run began waits for the next.
        """
        nodes, now = self.link.nodes(), time.monotonic()
        for site in self.sites:
            if site.node is not None and site.node not in nodes:
                site.node = None
                log.warning("site %r is away", site.name)
        # A node that was refused, and has been restarted since, is asked at once.
        self._ask_again = {n: at for n, at in self._ask_again.items() if n in nodes and now < at}
        new = nodes.keys() - self._ask_again.keys() - {site.node for site in self.sites}
        found = self._greet({node: nodes[node] for node in new})
        for details in sorted(found, key=lambda each: each["name"]):
            site = _member(details)
            if any_site or not self._admitted or site.name in self._admitted:
                self._seat(site)
            else:
                log.warning("site %r was admitted after this run began, and waits", site.name)
                self._refuse(details["node"], site.name, "it was admitted after the run began")

    def role(self, name: str) -> dict[str, bool]:
        """A task's details for a site, which may not know itself by the name that we have."""
        named = self.cfg.data.test_sites
        return {"tested": is_named(name, named)} if name and named else {}

    def record(self) -> dict[str, Any]:
        assert self.spec
        sites = list(map(asdict, self.sites))
        return {"run": self.run, "spec": asdict(self.spec), "sites": sites, "cover": self.cover}

    def _admit_those_present(self) -> None:
        """A stock SuperNode beside those of `fedquad site` was registered, but never admitted."""
        if self._admitted:
            present = {s.name: s.key for s in self.sites if s.key and s.node is not None}
            self._admitted = present | self._admitted

    def _training(self, found: list[Hello]) -> list[Hello]:
        """Those that aren't in `data.test_sites`. They must be enough to open a sum."""
        named, training = self.cfg.data.test_sites, [each for each in found if each["train_images"]]
        roster = self._admitted | {each["name"]: each["key"] for each in found}
        check_names(named, sorted_names([*roster, *self.left_out]))
        if named and len(training) < majority(roster):
            raise FedQuadError(
                f"data.test_sites leaves {len(training)} of the {len(roster)} sites to train, and "
                f"opening a sum takes {majority(roster)}"
            )
        without = [each["name"] for each in training if not _member(each).has_labels]
        if without and (count := len(training) - len(without)) < majority(roster):
            raise FedQuadError(
                f"only {count} of the {len(roster)} sites have labels, and opening a sum by class "
                f"takes {majority(roster)}. These have none: {some(without)}"
            )
        return training

    def _moments(self) -> np.ndarray:
        """The training pixels' count, sum and sum of squares in each channel."""
        nodes = Nodes(
            self.cfg, None, self.link, self.timeout, [(s.name, s.node) for s in self.sites]
        )
        roles = {c: self.role(s.name) for c, s in enumerate(self.sites) if s.has_labels}
        exchange = Exchange(MOMENTS, nodes, dict.fromkeys(roles, 0), own_details=roles)
        SecureSum(exchange, self.group, {}).run()
        moments = exchange.sums["moments"].numpy().astype(object)  # whose products cannot overflow
        for count, total, squares in moments.T:
            if not (
                count > 0 and total >= 0 and total**2 <= count * squares <= 255 * count * total
            ):
                raise FedQuadError(
                    f"{MOMENTS.title}: a site has sent sums that no pixels can have, and the masks "
                    "hide which"
                )
        return moments

    def _settle_calibration(self, spare: list[int]) -> None:
        """Choose whether the sites hold out a tenth, which would be `spare` images at each."""
        sizes = np.array([site.train_images for site in self.sites])
        reserved = sum(site.reserved_images for site in self.sites)
        share = choose_share(self.cfg, sizes, reserved, sum(spare), at_sites=True)
        self.cfg = replace(self.cfg, eval=replace(self.cfg.eval, calibration_share=share))
        for site, images in zip(self.sites, spare, strict=True) if share else ():
            site.train_images -= images
            site.reserved_images += images

    def _seat(self, site: Member) -> None:
        names = [each.name for each in self.sites]
        if any(each.key == site.key and each.name != site.name for each in self.sites):
            assert site.node is not None
            log.warning("site %r cannot join: it has the key of another site", site.name)
            self._refuse(site.node, site.name, "it has the key of another site")
            return
        if site.name not in names:
            self.sites.append(site)
            log.info("site %r joins", site.name)
            return
        place = names.index(site.name)
        before = self.sites[place]
        if before.registered and (before.node is not None or not site.registered):
            assert site.node is not None
            log.warning("node %d cannot join: the name %r is taken", site.node, site.name)
            self._refuse(site.node, f"node {site.node}", f"the name {site.name!r} is taken")
            return
        if before.node is not None:  # it has died, and the SuperLink has yet to notice
            self._ask_again[before.node] = math.inf
        if before.device == site.device and self.cfg.runtime.precision == "auto":
            site.precision = before.precision
        self.sites[place] = site
        log.info("site %r is back", site.name)
        if site.train_images != before.train_images:
            sizes = (site.train_images, before.train_images)
            log.warning(
                "site %r has joined anew with %d training images, not %d", site.name, *sizes
            )

    def _greet(self, nodes: dict[int, str]) -> list[Hello]:
        labelled = [(canonical(name) or f"node {node}", node) for node, name in nodes.items()]
        asked = Nodes(self.cfg, self.spec, self.link, self.timeout, labelled)
        roles, details = dict(enumerate(map(self.role, nodes.values()))), {"weights": self.weights}
        greeting = Exchange(GREETING, asked, asked.everyone, {}, details, own_details=roles).run()
        found = []
        for client, (label, node) in enumerate(labelled):
            if not (said := greeting.each.get(client)):
                self._refuse(node, label, greeting.missing[client])
                continue
            name = canonical(nodes[node] or said["name"])
            if reason := self._objection(name, said):
                log.warning("site %r cannot join: %s", name, reason)
                self._refuse(node, label, reason)
                continue
            if said["code"] != fingerprint():
                log.warning(
                    "site %r runs its own FedQuad, whose code differs from the server's", name
                )
            self.left_out.pop(label, None)
            found.append(said | {"name": name, "registered": bool(nodes[node]), "node": node})
        return found

    def _objection(self, name: str, said: Hello) -> str | None:
        if self._admitted.get(name, said["key"]) != said["key"]:
            return "its key is not the one that was admitted"
        if is_named(name, self.cfg.data.test_sites) == bool(said["train_images"]):
            return "its greeting is malformed (train_images)"  # a test site alone has none
        return None

    def _refuse(self, node: int, label: str, reason: str) -> None:
        self.left_out[label] = reason
        self._ask_again[node] = time.monotonic() + ASK_AGAIN_AFTER

    def _require(self, wanted: int, found: list[Hello]) -> None:
        if len(found) < wanted:
            reasons = "; ".join(f"{name!r}: {why}" for name, why in [*self.left_out.items()][:5])
            raise FedQuadError(f"only {len(found)} of {wanted} sites can join ({reasons})")


def _wait_for_nodes(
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


def _member(details: dict[str, Any]) -> Member:
    return Member(**{each.name: details[each.name] for each in fields(Member)})
