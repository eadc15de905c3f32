"""Secure aggregation's messages and arithmetic. docs/secure-sums.md explains the protocol.

It is that of Bonawitz et al. (2017). A site adds two kinds of mask to its whole numbers, modulo
2^64: one for each other site, which that site subtracts, and one of its own. To open the sum, the
server needs the seed of each survivor's own mask, and the seed of each dropout's mask key.
"""

import hashlib
from collections.abc import Mapping, Sequence
from math import prod
from typing import Annotated

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from pydantic import BaseModel, ConfigDict, NonNegativeInt, StringConstraints

from fedquad_flwr.privacy.keys import agree, derive, digest, is_signed
from fedquad_flwr.privacy.pins import Refused, Roster

SEED_BYTES = 16  # what one Shamir sharing holds
BLOCK = 1 << 15  # numbers of a mask that are made at once, so that they stay in the CPU's cache

Hex = Annotated[str, StringConstraints(pattern=r"^([0-9a-f]{2})+$", max_length=256)]
Hex32 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Share = tuple[int, str]  # its place in the sharing, and its bytes in hex


class Message(BaseModel):
    """It travels as JSON, and is checked when it is read."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Offer(Message):
    """A site's public values for one sum. They are made ahead, and never used again."""

    mask_key: Hex32  # an X25519 key, from which its masks with the other sites come
    commitment: Hex32  # a hash of the seed of its own mask
    signature: Hex = "00"

    def statement(self, run: str, roster: Roster) -> tuple[object, ...]:
        return "offer", run, roster, self.mask_key, self.commitment


class Dealt(Message):
    """An offer, with a sealed share of its two seeds for each pinned site."""

    offer: Offer
    shares: dict[str, Hex]


class Terms(Message):
    """What the server asks of one sum. All who mask must have been told the same."""

    run: str
    roster: Roster
    offers: dict[str, Offer]  # of the sites that are asked
    fields: dict[str, tuple[NonNegativeInt, ...]]  # the shapes of the tensors in the vector
    # Where noise is sized by them, each site's images. A site signs no terms with a wrong count.
    images: dict[str, NonNegativeInt] = {}

    @property
    def length(self) -> int:
        return sum(map(prod, self.fields.values()))

    def context(self, basis: str, content: str) -> str:
        """What every mask is bound to. The arguments are those of a `Question`."""
        return digest("context", basis, content, self.model_dump(), list(self.fields))


class Receipt(Message):
    """A site's signed word that it has masked this vector in this context."""

    context: Hex32
    vector: Hex32
    fewest: NonNegativeInt  # the sites that must be in the sum, or nobody helps to open it
    signature: Hex = "00"

    @property
    def statement(self) -> tuple[object, ...]:
        return "receipt", self.context, self.vector, self.fewest

    def is_from(self, public: str) -> bool:
        return is_signed(public, self.signature, *self.statement)


def vector_digest(vector: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(vector).data).hexdigest()


def mask_key(seed: bytes, run: str, site: str) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(derive(seed, "mask key", run, site))


def public_half(key: X25519PrivateKey) -> str:
    return key.public_key().public_bytes_raw().hex()


def commitment(seed: bytes, run: str, site: str) -> str:
    return derive(seed, "commitment", run, site).hex()


def split(seed: bytes, needed: int, holders: int) -> list[tuple[int, bytes]]:
    return Shamir.split(needed, holders, seed)  # type: ignore[call-arg]


def combine(shares: Sequence[Share]) -> bytes:
    pairs = [(place, bytes.fromhex(share)) for place, share in shares]
    return Shamir.combine(pairs)  # type: ignore[call-arg]


def add_own_mask(vector: np.ndarray, seed: bytes, context: str, site: str, sign: int) -> None:
    _add_stream(vector, derive(seed, "own mask", context, site), sign)


def add_pair_masks(
    vector: np.ndarray, key: X25519PrivateKey, context: str, site: str, others: Mapping[str, Offer]
) -> None:
    """Of two sites, the first by name adds their mask, and the second subtracts it."""
    for other, offer in others.items():
        shared = agree(key, offer.mask_key, "pair mask", context, sorted([site, other]))
        _add_stream(vector, shared, 1 if site < other else -1)


def remove_masks(
    total: np.ndarray, terms: Terms, context: str, survivors: Sequence[str], seeds: dict[str, bytes]
) -> None:
    """Turn the `total` of the survivors' masked vectors into that of their plain ones.

    Each seed is checked against its site's offer, so a wrong share cannot give a wrong sum.
    """
    delivered = {site: terms.offers[site] for site in survivors}
    for site, offer in terms.offers.items():
        seed = seeds[site]
        if site in delivered and commitment(seed, terms.run, site) == offer.commitment:
            add_own_mask(total, seed, context, site, -1)
        elif site not in delivered and (
            public_half(key := mask_key(seed, terms.run, site)) == offer.mask_key
        ):
            add_pair_masks(total, key, context, site, delivered)  # as the dropout would have
        else:
            raise Refused(f"the shares of {site!r} do not fit together")


def _add_stream(vector: np.ndarray, key: bytes, sign: int) -> None:
    """ChaCha20's key stream, as 64-bit numbers. Each key is used once, so the nonce can be 0."""
    stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor()
    zeros, buffer = memoryview(bytes(8 * BLOCK)), bytearray(8 * BLOCK)
    mask, apply = np.frombuffer(buffer, "<i8"), np.add if sign > 0 else np.subtract
    for start in range(0, len(vector), BLOCK):
        part = vector[start : start + BLOCK]
        stream.update_into(zeros[: part.nbytes], buffer)
        apply(part, mask[: len(part)], out=part)
