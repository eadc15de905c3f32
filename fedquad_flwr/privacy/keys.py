"""A site's lasting identity, with which it signs and seals. `cryptography` has the primitives."""

import base64
import hashlib
import json
import os
import secrets
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from filelock import FileLock

from fedquad_flwr.errors import FedQuadError

KEY_FILE = "site.key"
_NONCE = bytes(12)  # each seal has a key of its own


def digest(*parts: Any) -> str:
    """Of plain values. As JSON, no two different lists of parts have the same bytes."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def derive(secret: bytes, *purpose: Any) -> bytes:
    """32 bytes that say nothing about `secret`, or about those for any other purpose."""
    return HKDF(SHA256(), 32, None, digest("fedquad", *purpose).encode()).derive(secret)


def agree(own: X25519PrivateKey, other: str, *purpose: Any) -> bytes:
    """The key that only the holders of these two X25519 keys can derive."""
    return derive(own.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(other))), *purpose)


class SiteKey:
    """`public` is what other sites pin."""

    def __init__(self, seed: bytes) -> None:
        self._seed = seed
        self._signing = Ed25519PrivateKey.from_private_bytes(derive(seed, "signing"))
        self._sealing = X25519PrivateKey.from_private_bytes(derive(seed, "sealing"))
        pair = (self._signing.public_key(), self._sealing.public_key())
        self.public = "".join(each.public_bytes_raw().hex() for each in pair)

    @classmethod
    def at(cls, path: Path) -> Self:
        """The key in this file. If there is none it is made, for this account's eyes alone."""
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with FileLock(path.with_name(f".{path.name}.lock")):
                if not path.exists():
                    _write_secret(path, secrets.token_hex(32))
        try:
            seed = bytes.fromhex(path.read_text())
        except ValueError:
            seed = b""
        if len(seed) != 32:
            raise FedQuadError(f"{path} is damaged: restore it, or delete it to get a new key")
        return cls(seed)

    def sign(self, *statement: Any) -> str:
        return self._signing.sign(digest("fedquad", *statement).encode()).hex()

    def seal(self, content: bytes, reader: str, *purpose: Any) -> str:
        """For the site whose public key is `reader`, which can also tell who sealed it.

        A key that is used once goes into the seal, so even this site can't open it again.
        """
        once, theirs = X25519PrivateKey.generate(), reader[64:]
        head = once.public_key().public_bytes_raw()
        shared = agree(once, theirs, "seal") + agree(self._sealing, theirs, "seal")
        cipher = ChaCha20Poly1305(derive(shared, head.hex(), self.public, reader, purpose))
        return (head + cipher.encrypt(_NONCE, content, None)).hex()

    def unseal(self, sealed: str, writer: str, *purpose: Any) -> bytes:
        """Raises InvalidTag unless `writer` sealed it for this site and this purpose."""
        head, body = sealed[:64], bytes.fromhex(sealed[64:])
        shared = agree(self._sealing, head, "seal") + agree(self._sealing, writer[64:], "seal")
        cipher = ChaCha20Poly1305(derive(shared, head, writer, self.public, purpose))
        return cipher.decrypt(_NONCE, body, None)

    def secret(self, *purpose: Any) -> bytes:
        return derive(self._seed, "secret", *purpose)


def is_signed(public: str, signature: str, *statement: Any) -> bool:
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public[:64]))
        key.verify(bytes.fromhex(signature), digest("fedquad", *statement).encode())
    except (InvalidSignature, ValueError):
        return False
    return True


def fingerprint(sites: Mapping[str, str]) -> str:
    """Twenty letters and digits for a list of names and public keys, to be read out by phone."""
    return _fingerprint(digest(dict(sites)))


@lru_cache(8)
def _fingerprint(whole: str) -> str:
    """A slow hash makes it far harder to search for two lists whose 100 bits are the same."""
    slow = Scrypt(b"fedquad fingerprint", 15, 2**14, 8, 1).derive(whole.encode())
    text = base64.b32encode(slow).decode()
    return "-".join(text[start : start + 4] for start in range(0, 20, 4))


def _write_secret(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(f"{text}\n")
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
