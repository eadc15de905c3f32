"""A site's steps in secure aggregation: deal, mask, confirm and reveal. It trusts no message."""

import secrets
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag

from fedquad_flwr.privacy import masks
from fedquad_flwr.privacy.keys import SiteKey, is_signed
from fedquad_flwr.privacy.ledger import Ledger
from fedquad_flwr.privacy.masks import SEED_BYTES, Dealt, Offer, Receipt, Share, Terms
from fedquad_flwr.privacy.pins import Refused, Roster, majority


class Question(NamedTuple):
    """What a site was asked, as three digests that it has made itself."""

    query: str  # tells a run's queries apart. Each is opened for one set of sites
    basis: str  # of the settings that decide which images the sites answer about
    content: str  # of all the settings and tensors that it received


class Participant:
    """`roster` is what the site has pinned."""

    def __init__(self, key: SiteKey, ledger: Ledger, roster: Roster, run: str) -> None:
        self.key, self.ledger, self.roster, self.run = key, ledger, roster, run
        [self.name] = (name for name, public in roster.items() if public == key.public)

    def deal(self) -> Dealt:
        """Fresh seeds for the next sum, shared so that any majority can recover either."""
        seeds = own, pair = secrets.token_bytes(SEED_BYTES), secrets.token_bytes(SEED_BYTES)
        public = masks.public_half(masks.mask_key(pair, self.run, self.name))
        offer = Offer(mask_key=public, commitment=masks.commitment(own, self.run, self.name))
        signature = self.key.sign(*offer.statement(self.run, self.roster))
        sharings = (masks.split(seed, majority(self.roster), len(self.roster)) for seed in seeds)
        shares = {
            holder: self.key.seal(first + second, self.roster[holder], "shares", public)
            for holder, (_, first), (_, second) in zip(sorted(self.roster), *sharings, strict=True)
        }
        self.ledger.keep_offer(self.run, public, own + pair)
        return Dealt(offer=offer.model_copy(update={"signature": signature}), shares=shares)

    def check(self, terms: Terms, fewest: int) -> None:
        """Refuse a sum unless all its keys are pinned sites', and it has the `fewest` or more."""
        if (terms.run, terms.roster) != (self.run, self.roster) or self.name not in terms.offers:
            raise Refused("the sum is not one that it can be in")
        for site, offer in terms.offers.items():
            statement = offer.statement(self.run, self.roster)
            if not is_signed(self.roster.get(site, ""), offer.signature, *statement):
                raise Refused(f"the sum has a key for {site!r} that no pinned site has signed")
        if len(terms.offers) < (least := max(fewest, majority(self.roster))):
            raise Refused(f"it takes part only in sums of {least} sites or more")

    def mask(self, vector: np.ndarray, terms: Terms, question: Question, fewest: int) -> Receipt:
        """Hide the int64 `vector`, in place."""
        self.check(terms, fewest)
        others, context = dict(terms.offers), terms.context(question.basis, question.content)
        seeds = self.ledger.spend(
            self.run, others.pop(self.name).mask_key,
            [offer.mask_key for offer in terms.offers.values()],
            context, question.query, terms.model_dump_json(),
        )  # fmt: skip
        masks.add_own_mask(vector, seeds[:SEED_BYTES], context, self.name, 1)
        key = masks.mask_key(seeds[SEED_BYTES:], self.run, self.name)
        masks.add_pair_masks(vector, key, context, self.name, others)
        receipt = Receipt(context=context, vector=masks.vector_digest(vector), fewest=fewest)
        return receipt.model_copy(update={"signature": self.key.sign(*receipt.statement)})

    def confirm(self, receipts: Mapping[str, Receipt]) -> str:
        """Sign that these are the survivors. It will never agree to others for this query."""
        context, _ = self._agree_to(receipts)
        return self.key.sign(*survivors_statement(context, receipts))

    def reveal(
        self,
        receipts: Mapping[str, Receipt],
        confirmations: Mapping[str, str],
        sealed: Mapping[str, str],
    ) -> dict[str, Share]:
        """For each site in the sum, this site's share of one of its two seeds.

        A dropout's seed is revealed only once a majority has confirmed the same survivors. Then no
        majority is left that could be told that it survived, and reveal its other seed.
        """
        context, terms = self._agree_to(receipts)
        if len(receipts) < len(terms.offers):
            said = survivors_statement(context, receipts)
            signed = sum(
                is_signed(self.roster[s], confirmations.get(s, ""), *said) for s in receipts
            )
            if signed < majority(self.roster):
                raise Refused("too few sites have confirmed who is in the sum")
        place, shares = sorted(self.roster).index(self.name) + 1, {}
        for site, offer in terms.offers.items():
            try:
                both = self.key.unseal(sealed[site], self.roster[site], "shares", offer.mask_key)
            except (KeyError, ValueError, InvalidTag):
                raise Refused(f"its shares from {site!r} are missing or forged") from None
            share = both[:SEED_BYTES] if site in receipts else both[SEED_BYTES:]
            shares[site] = (place, share.hex())
        return shares

    def _agree_to(self, receipts: Mapping[str, Receipt]) -> tuple[str, Terms]:
        if self.name not in receipts:
            raise Refused("it is not in the sum that it was asked to open")
        context = receipts[self.name].context
        query, stored = self.ledger.latest(self.run, context)
        terms = Terms.model_validate_json(stored)
        if terms.roster != self.roster:
            raise Refused("its pinned sites have changed since it masked")
        check_receipts(terms, context, receipts)
        self.ledger.open_for(self.run, query, sorted(receipts))
        return context, terms


def check_receipts(terms: Terms, context: str, receipts: Mapping[str, Receipt]) -> None:
    """Refuse unless all these sites have masked in this context, and they are enough for each."""
    for site, receipt in receipts.items():
        is_signed_by_it = site in terms.offers and receipt.is_from(terms.roster[site])
        if not is_signed_by_it or receipt.context != context:
            raise Refused(f"{site!r} has not masked for this sum")
    least = max([majority(terms.roster), *(receipt.fewest for receipt in receipts.values())])
    if len(receipts) < least:
        raise Refused(f"this sum may be opened only for {least} sites or more")


def survivors_statement(context: str, receipts: Mapping[str, Receipt]) -> tuple[object, ...]:
    return "survivors", context, sorted(receipts)
