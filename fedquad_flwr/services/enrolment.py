"""The two files that operators send each other: the invitation and SITE.pub. Neither is secret."""

import ipaddress
import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

from cryptography import x509
from pydantic import TypeAdapter

from fedquad_flwr.data.dataset import canonical
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.files import write_atomically
from fedquad_flwr.privacy import PUBLIC_KEY
from fedquad_flwr.services.certificates import node_key_as_pem

INVITATION = "invitation"
LARGEST_FILE = 2**20  # bytes
LONGEST_NAME = 60  # characters, so that SITE.pub is a file name that fits anywhere

T = TypeVar("T")


@dataclass(frozen=True)
class Invitation:
    """Where the server is, and the certificate by which a site knows it."""

    host: str
    port: int
    certificate: str

    def __post_init__(self) -> None:
        if checked_host(self.host) != self.host or not 0 < self.port < 2**16:
            raise ValueError("no such address")
        x509.load_pem_x509_certificate(self.certificate.encode("ascii"))

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class PublicSite:
    """A site's name, the key with which its SuperNode connects, and the key behind its masks."""

    name: str
    node_key: str
    masking_key: str

    def __post_init__(self) -> None:
        if checked_name(self.name) != self.name or not re.fullmatch(PUBLIC_KEY, self.masking_key):
            raise ValueError("not as `fedquad site init` writes it")
        node_key_as_pem(self.node_key)

    @property
    def node_digest(self) -> str:
        return sha256(node_key_as_pem(self.node_key)).hexdigest()


def read_invitation(path: Path) -> Invitation:
    return read_json(path, Invitation, "an invitation from `fedquad server init`")


def read_public_site(path: Path) -> PublicSite:
    return read_json(path, PublicSite, "a SITE.pub from `fedquad site init`")


def read_json(path: Path, kind: type[T], what: str) -> T:
    with path.open("rb") as file:
        content = file.read(LARGEST_FILE).removeprefix(b"\xef\xbb\xbf")
    try:
        return TypeAdapter(kind).validate_json(content, strict=True)
    except (ValueError, FedQuadError) as error:
        raise FedQuadError(f"{path} is not {what}, or is damaged") from error


def write_json(path: Path, value: object) -> None:
    write_atomically(path, json.dumps(value, default=asdict, indent=2, ensure_ascii=False) + "\n")


def checked_host(host: str) -> str:
    """A host name or an IP address, as a certificate spells it."""
    with suppress(ValueError):
        address = ipaddress.ip_address(host.strip("[]"))
        if address.is_unspecified or "%" in host:
            raise FedQuadError(f"--host {host} is not an address that sites can reach")
        return str(address)
    name = host.lower().removesuffix(".")
    if len(name) > 253 or not re.fullmatch(r"([\w-]{1,63}\.)*(?!\d+$)[\w-]{1,63}", name, re.ASCII):
        raise FedQuadError(
            f"--host must be a name such as fl.example.org or an IP address, not {host!r}"
        )
    return name


def checked_name(name: str) -> str:
    name = canonical(name)
    if not (
        0 < len(name) <= LONGEST_NAME
        and name.isprintable()
        and name == name.strip()
        and not re.search(r"^[.-]|[/\\]", name)
    ):
        raise FedQuadError(
            f"a site's name has 1 to {LONGEST_NAME} printable characters, with no slash, no space "
            f"at its ends, and no . or - at its start: {name!r} won't do"
        )
    return name
