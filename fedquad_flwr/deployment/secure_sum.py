"""The server's end of secure aggregation. It passes the sites' messages on, and opens their sum."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.privacy import masks
from fedquad_flwr.privacy.keys import is_signed
from fedquad_flwr.privacy.masks import Dealt, Hex, Receipt, Terms
from fedquad_flwr.privacy.pins import Refused, Roster, majority
from fedquad_flwr.privacy.transcript import Transcript
from fedquad_flwr.queries.declaration import Query
from fedquad_flwr.queries.exchange import Exchange
from fedquad_flwr.queries.masking import CONFIRMING, DEALING, REVEALING, as_masked, open_part
from fedquad_flwr.queries.messages import BadReply, Reply, Task
from fedquad_flwr.queries.validation import validate
from fedquad_flwr.queries.vectors import Layout, from_vector, layout_of, without_unsent
from fedquad_flwr.tensors import Tensors

MOST_UNFORESEEN = 1 << 28  # numbers that a site may ask to add to a sum

_NAMES, _SHARES = TypeAdapter(list[str]), TypeAdapter(dict[str, tuple[NonNegativeInt, Hex]])
_SHAPES = TypeAdapter(dict[str, tuple[NonNegativeInt, ...]])


@dataclass
class Group:
    """A run's sites, and what they have dealt for their next sum."""

    run: str
    roster: Roster
    names: list[str]  # by client
    offers: dict[str, Dealt] = field(default_factory=dict)


class _Again(Exception):
    """The sites must be asked again. Nothing has been opened."""


class _Masked(NamedTuple):
    reply: Reply  # without its vector
    receipt: Receipt


class SecureSum:
    """Carries out an `Exchange` so that the server sees only the total of what is summed.

    `open_shapes` has the shapes that the query's declaration leaves open, as far as they are
    known. It gains those that sites ask for. With `keep`, there is a `transcript` afterwards.
    """

    def __init__(
        self, exchange: Exchange, group: Group, open_shapes: Layout, keep: bool = False
    ) -> None:
        self.exchange, self.group, self.open_shapes, self.keep = exchange, group, open_shapes, keep
        self.cfg, self.round, self.timeout = exchange.cfg, exchange.round, exchange.timeout
        self.common, self.needed = exchange.common, majority(group.roster)
        self.asked = list(exchange.images)
        self.resized: list[int] = []  # sites whose number of images isn't what they joined with
        self._plain = {"run": group.run, "roster": json.dumps(group.roster)}
        self._decoded = replace(exchange.task, details=exchange.task.details | {"encoded": False})

    def run(self) -> Tensors:
        """The sites' mean. Each new attempt asks fewer sites, or has a place for more fields."""
        for _ in range(len(self.asked) + 2):
            self._begin()
            try:
                return self.exchange.carry(self)
            except _Again:
                continue
        raise FedQuadError(f"{self.exchange.occasion}: the sites don't agree on what to add up")

    def plan(self) -> Iterator[Task]:
        details = self._plain | {"sum": self.terms.model_dump_json()}
        return self.exchange.plan(self.asked, details)

    def fold(self, task: Task, reply: Reply) -> None:
        [client] = task.clients
        try:
            if reply.error is not None:
                raise BadReply(reply.error)
            self._take(client, reply)
        except BadReply as error:
            self.exchange.missing[client] = str(error)
        except ValidationError:
            self.exchange.missing[client] = "its reply is malformed"

    def finish(self) -> Tensors:
        self._keep_to_earlier_sum()
        if self._ask_again:
            raise _Again
        arrived = self._arrived()
        self._require(list(arrived))
        receipts = {self._name(client): each.receipt for client, each in arrived.items()}
        if len(arrived) < max(receipt.fewest for receipt in receipts.values()):
            self.asked = list(arrived)  # one of them counted on a site that has dropped out
            raise _Again
        [context] = {receipt.context for receipt in receipts.values()}
        total, seeds = self._totals[context], self._recover_seeds(list(arrived), receipts)
        try:
            masks.remove_masks(total, self.terms, context, list(receipts), seeds)
            opened = without_unsent(from_vector(total, self.terms.fields))
            self.exchange.take_sum(self._decoded, opened, list(arrived))
        except (Refused, BadReply) as error:
            raise FedQuadError(
                f"{self.exchange.occasion}: a site has sent wrong values, and the masks hide "
                f"which: {error}"
            ) from error
        for client, each in arrived.items():
            self.exchange.take_rest(each.reply, [client])
        if self.keep:
            self.transcript = Transcript(
                terms=self.terms, content=next(iter(arrived.values())).reply.details["content"],
                receipts=receipts, vectors={name: self._vectors[name] for name in receipts},
                seeds={name: seed.hex() for name, seed in seeds.items()},
            )  # fmt: skip
        return self.exchange.finish()

    def _begin(self) -> None:
        """Most sites have sent their offer with their last reply. The others are asked for one."""
        group, missing, query = self.group, self.exchange.missing, self.exchange.query
        self._require(self.asked)
        lacking = [client for client in self.asked if self._name(client) not in group.offers]
        for client, said in self._ask(DEALING, lacking, {}).items():
            try:
                self._keep_offer(client, said["offer"])
            except (BadReply, ValidationError):
                missing[client] = "its keys are malformed"
        self.asked = [client for client in self.asked if self._name(client) in group.offers]
        self._require(self.asked)
        self._dealt = {name: group.offers.pop(name) for name in map(self._name, self.asked)}
        self.terms = Terms(
            run=group.run, roster=group.roster,
            offers={name: each.offer for name, each in self._dealt.items()},
            fields=layout_of(query, self._decoded, self.open_shapes),
            images={self._name(c): self.exchange.images[c] for c in self.asked if query.noised},
        )  # fmt: skip
        self._masked: dict[int, _Masked] = {}
        self._totals: dict[str, np.ndarray] = {}  # by context, of which there should be one
        self._vectors: dict[str, str] = {}
        self._opened_for: dict[int, list[str]] = {}  # of all who answered; mostly empty
        self._ask_again = False

    def _take(self, client: int, reply: Reply) -> None:
        exchange, said, name = self.exchange, reply.details, self._name(client)
        has_masked = "receipt" in said
        query = as_masked(exchange.query, with_answer=has_masked)
        validate(query, exchange.task, True, said | reply.tensors, exchange.images[client])
        self._keep_offer(client, said["offer"])
        opened_for = _NAMES.validate_json(said.get("opened_for", "[]"))
        if "lacks" in said:
            self._widen(_SHAPES.validate_json(said["lacks"]))
        elif has_masked:
            if said.get("outcomes", joined := [exchange.images[client]]) != joined:
                self.resized.append(client)
                raise BadReply(f"it no longer has the {joined[0]} images that it joined with")
            receipt = Receipt.model_validate_json(said["receipt"])
            vector = reply.tensors["masked"].numpy()
            is_whole = (len(vector), masks.vector_digest(vector)) == (
                self.terms.length,
                receipt.vector,
            )
            is_signed_by_it = receipt.is_from(self.group.roster[name])
            if not (is_whole and is_signed_by_it and receipt.fewest <= len(self.asked)):
                raise BadReply("its masked reply is not what it has signed")
            if receipt.context not in self._totals:
                self._totals[receipt.context] = np.zeros(len(vector), np.int64)
            self._totals[receipt.context] += vector
            exchange.bytes["up"] += vector.nbytes
            if self.keep:
                self._vectors[name] = vector.tobytes().hex()
            rest = {key: each for key, each in reply.tensors.items() if key != "masked"}
            self._masked[client] = _Masked(Reply(said, rest), receipt)
        elif opened_for in ([], sorted(self.terms.offers)):
            raise BadReply("its reply is malformed")
        self._opened_for[client] = opened_for

    def _widen(self, shapes: Layout) -> None:
        """A user's term may report at one site what it reported nowhere else."""
        if not shapes or shapes.keys() & self.terms.fields.keys():
            raise BadReply("what it would add up has other shapes than the server expects")
        if sum(map(prod, shapes.values())) > MOST_UNFORESEEN:
            raise BadReply(f"it would add up more than {MOST_UNFORESEEN:,} unforeseen numbers")
        blank = {key: torch.zeros(()).expand(shape) for key, shape in shapes.items()}
        validate(open_part(self.exchange.query), self._decoded, True, blank, None)
        self.open_shapes |= shapes
        self._ask_again = True

    def _keep_offer(self, client: int, text: str) -> None:
        dealt, group, name = Dealt.model_validate_json(text), self.group, self._name(client)
        statement = dealt.offer.statement(group.run, group.roster)
        is_whole = dealt.shares.keys() == group.roster.keys()
        if not (is_whole and is_signed(group.roster[name], dealt.offer.signature, *statement)):
            raise BadReply("its keys are malformed")
        group.offers[name] = dealt

    def _keep_to_earlier_sum(self) -> None:
        """If this query was asked before the run stopped, it can be opened only for those sites."""
        said = {self._name(client): sites for client, sites in self._opened_for.items()}
        earlier = [sites for sites in said.values() if sites]
        if self._ask_again:
            self.asked = [client for client in self.asked if client in self._opened_for]
        if not earlier:
            return
        for sites in sorted(earlier):
            if all(said.get(name) in ([], sites) for name in sites):
                if sites != sorted(self.terms.offers):
                    others = [c for c in self._opened_for if self._name(c) not in sites]
                    self.exchange.missing |= dict.fromkeys(others, "the sum was begun without it")
                    self.asked = [c for c in self.asked if self._name(c) in sites]
                    self._ask_again = True
                return
        raise FedQuadError(
            f"{self.exchange.occasion}: the sum was begun before the run stopped, and sites open "
            f"it only for the same sites: {', '.join(map(repr, min(earlier)))} must all take part"
        )

    def _arrived(self) -> dict[int, _Masked]:
        """Masks cancel only within one context, so the most common one counts."""
        counts = Counter(each.receipt.context for each in self._masked.values())
        usual = max(counts, key=counts.__getitem__, default=None)
        for client, each in self._masked.items():
            if each.receipt.context != usual:
                self.exchange.missing[client] = "it understood the task otherwise than the others"
        return {c: each for c, each in self._masked.items() if each.receipt.context == usual}

    def _recover_seeds(
        self, survivors: list[int], receipts: dict[str, Receipt]
    ) -> dict[str, bytes]:
        details = {"receipts": json.dumps({name: r.model_dump() for name, r in receipts.items()})}
        signatures, why = {}, dict[int, str]()
        if len(receipts) < len(self.terms.offers):
            confirmed = self._ask(CONFIRMING, survivors, details, why)
            signatures = {
                self._name(client): said["signature"] for client, said in confirmed.items()
            }
            survivors = list(confirmed)
            self._require_helpers(len(survivors), why)
        details["signatures"] = json.dumps(signatures)
        sealed = {
            client: {"sealed": json.dumps({
                owner: dealt.shares[self._name(client)] for owner, dealt in self._dealt.items()
            })}
            for client in survivors
        }  # fmt: skip
        revealed = []
        for client, said in self._ask(REVEALING, survivors, details, why, sealed).items():
            if shares := self._shares(client, said["shares"]):
                revealed.append(shares)
            else:
                why[client] = "its shares are malformed"
        self._require_helpers(len(revealed), why)
        return {
            owner: masks.combine([shares[owner] for shares in revealed[: self.needed]])
            for owner in self._dealt
        }

    def _shares(self, client: int, text: str) -> dict[str, masks.Share] | None:
        try:
            shares = _SHARES.validate_json(text)
        except ValidationError:
            return None
        form = (sorted(self.group.roster).index(self._name(client)) + 1, 2 * masks.SEED_BYTES)
        forms = {owner: (place, len(share)) for owner, (place, share) in shares.items()}
        return shares if forms == dict.fromkeys(self._dealt, form) else None

    def _ask(
        self,
        query: Query,
        clients: list[int],
        details: dict[str, Any],
        why: dict[int, str] | None = None,
        own: dict[int, dict[str, Any]] | None = None,
    ) -> dict[int, dict[str, Any]]:
        """One of the protocol's small steps. The reasons of those who fail go into `why`."""
        if not clients:
            return {}
        step = Exchange(
            query, self.exchange.recipients, dict.fromkeys(clients, 0), {}, self._plain | details,
            round=self.round, own_details=own or {},
        ).run()  # fmt: skip
        (self.exchange.missing if why is None else why).update(step.missing)
        return step.each

    def _require(self, clients: list[int]) -> None:
        self.exchange.require(clients, self.needed, self._rule)

    def _require_helpers(self, count: int, why: dict[int, str]) -> None:
        if count < self.needed:
            client, reason = next(iter(why.items()))
            raise FedQuadError(
                f"{self.exchange.occasion}: only {count} sites helped to unmask the sum, and "
                f"{self._rule} ({self.exchange.recipients.name(client)}: {reason})"
            )

    @property
    def _rule(self) -> str:
        return f"opening a sum takes {self.needed} of the {len(self.group.roster)} sites"

    def _name(self, client: int) -> str:
        return self.group.names[client]
