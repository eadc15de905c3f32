"""The server's TLS certificates, and the key by which the SuperLink knows a site.

The certificates don't expire. Sites trust this one authority and no other, and its key lies
beside the server's, so an end date would protect nothing and would one day stop the federation.
"""

import ipaddress
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as keys
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedquad_flwr.config.limits import MAX_SITES
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.files import write_atomically
from fedquad_flwr.services.folders import write_secret

LONG_AGO = datetime(1970, 1, 1, tzinfo=UTC)  # so that a wrong clock is reported as a clock
NEVER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)  # RFC 5280, section 4.1.2.5
AUTHORITY = "FedQuad CA"
SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, False, False, False)


def issue_certificates(folder: Path, hosts: list[str]) -> None:
    """Write server.crt for these hosts. An authority that is there stays, since sites trust it."""
    if (folder / "ca.crt").exists() and not (folder / "ca.key").exists():
        raise FedQuadError(f"{folder / 'ca.key'} is missing: restore it from a backup")
    authority, server = _private_key(folder / "ca.key"), _private_key(folder / "server.key")
    if not (folder / "ca.crt").exists():
        own = _certificate(AUTHORITY, authority, authority, SIGNS_CERTIFICATES)
        write_atomically(folder / "ca.crt", own)
    names = x509.SubjectAlternativeName(map(_host_name, {*hosts, "localhost", "127.0.0.1"}))
    serves = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    issued = _certificate("SuperLink", server, authority, names, serves)
    write_atomically(folder / "server.crt", issued)


def node_key(path: Path) -> str:
    """The public line of a SuperNode's key, which is made if it isn't there."""
    public = _private_key(path, keys.PrivateFormat.OpenSSH).public_key()
    return public.public_bytes(keys.Encoding.OpenSSH, keys.PublicFormat.OpenSSH).decode()


@lru_cache(2 * MAX_SITES)  # the server reads its list of sites at every request for admission
def node_key_as_pem(line: str) -> bytes:
    """The form in which the SuperLink keeps a key. Raises ValueError for any but an ECDSA key."""
    with suppress(UnsupportedAlgorithm):
        if isinstance(key := keys.load_ssh_public_key(line.encode()), ec.EllipticCurvePublicKey):
            return key.public_bytes(keys.Encoding.PEM, keys.PublicFormat.SubjectPublicKeyInfo)
    raise ValueError("not an ECDSA key")


def _private_key(
    path: Path, form: keys.PrivateFormat = keys.PrivateFormat.PKCS8
) -> ec.EllipticCurvePrivateKey:
    if not path.exists():
        new = ec.generate_private_key(ec.SECP256R1())
        write_secret(path, new.private_bytes(keys.Encoding.PEM, form, keys.NoEncryption()))
    is_ssh = form == keys.PrivateFormat.OpenSSH
    load = keys.load_ssh_private_key if is_ssh else keys.load_pem_private_key
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := load(path.read_bytes(), None), ec.EllipticCurvePrivateKey):
            return key
    raise FedQuadError(f"{path} is damaged: restore it from a backup")


def _certificate(
    name: str,
    key: ec.EllipticCurvePrivateKey,
    authority: ec.EllipticCurvePrivateKey,
    *extensions: x509.ExtensionType,
) -> bytes:
    subject, issuer = (
        x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, each)]) for each in (name, AUTHORITY)
    )
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), LONG_AGO, NEVER
    )
    for extension in (
        x509.BasicConstraints(ca=key is authority, path_length=None),
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()),
        *extensions,
    ):
        critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, critical)
    return builder.sign(authority, hashes.SHA256()).public_bytes(keys.Encoding.PEM)


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
