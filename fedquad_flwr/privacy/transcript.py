"""An opened sum that a site can check for itself, so that it need not take the server's word."""

import numpy as np

from fedquad_flwr.privacy.masks import Hex, Message, Receipt, Terms, remove_masks, vector_digest
from fedquad_flwr.privacy.participant import check_receipts
from fedquad_flwr.privacy.pins import Refused, Roster


class Transcript(Message):
    """All that the server has of a sum. It shows a site no more than it shows the server."""

    terms: Terms
    content: str  # that of the sites' `Question`
    receipts: dict[str, Receipt]
    vectors: dict[str, str]  # masked, in hex
    seeds: dict[str, Hex]

    def total(self, roster: Roster, basis: str) -> np.ndarray:
        """Refuses unless sites of the `roster` have sent these vectors, on this `basis`."""
        terms, context = self.terms, self.terms.context(basis, self.content)
        if any(roster.get(site) != terms.roster.get(site) for site in self.receipts):
            raise Refused("the sum is of sites that it has not pinned")
        check_receipts(terms, context, self.receipts)
        total = np.zeros(terms.length, np.int64)
        for site, receipt in self.receipts.items():
            vector = np.frombuffer(bytes.fromhex(self.vectors[site]), "<i8")
            if vector_digest(vector) != receipt.vector:
                raise Refused(f"{site!r} has not sent this vector")
            total += vector
        seeds = {site: bytes.fromhex(seed) for site, seed in self.seeds.items()}
        remove_masks(total, terms, context, list(self.receipts), seeds)
        return total
