"""What a server keeps: its address, its certificates and the sites that it has admitted."""

import socket
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from fedquad_flwr.config.limits import MAX_SITES
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.privacy.keys import fingerprint
from fedquad_flwr.runs.submissions import Submissions
from fedquad_flwr.services.certificates import issue_certificates
from fedquad_flwr.services.enrolment import (
    INVITATION,
    Invitation,
    PublicSite,
    checked_host,
    checked_name,
    read_json,
    write_json,
)
from fedquad_flwr.services.folders import is_running, make_private

DEFAULT_PORT = 8443


@dataclass
class ServerSettings:
    hosts: list[str]  # all that sites have been invited to, with the newest last
    port: int  # of nginx, for the sites
    inner_port: int  # of the SuperLink, on 127.0.0.1


class ServerFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.authority = self.path / "ca.crt"
        self.admitted = self.path / "admitted.json"  # each site's masking key, for the ServerApp
        self.submissions = Submissions(self.path / "submissions")
        self._settings, self._sites = self.path / "server.json", self.path / "sites.json"

    def init(self, host: str, port: int | None) -> Invitation:
        """On a server that exists, this changes only the address. Earlier hosts stay valid."""
        host = checked_host(host)
        if port is not None and not 0 < port < 2**16:
            raise FedQuadError(f"--port must be between 1 and 65535, not {port}")
        known = self._settings.exists()
        before = self.settings() if known else ServerSettings([], DEFAULT_PORT, free_port())
        hosts = [*(each for each in before.hosts if each != host), host]
        settings = ServerSettings(hosts, port or before.port, before.inner_port)
        changed = host not in before.hosts or settings.port != before.port
        if known and changed and is_running(self.path, "server"):
            raise FedQuadError(
                f"the server of {self.path} is running: stop it to change its address"
            )
        make_private(self.path)
        if changed or not (self.path / "server.crt").exists():
            issue_certificates(self.path, hosts)
        invitation = Invitation(host, settings.port, self.authority.read_text())
        write_json(self.path / INVITATION, invitation)
        self.save(settings)
        return invitation

    def settings(self) -> ServerSettings:
        if not self._settings.exists():
            raise FedQuadError(f"{self.path} holds no server: `fedquad server init` makes one")
        return read_json(self._settings, ServerSettings, "a server's settings")

    def save(self, settings: ServerSettings) -> None:
        write_json(self._settings, settings)

    def sites(self) -> list[PublicSite]:
        if not self._sites.exists():
            return []
        return read_json(self._sites, list[PublicSite], "a server's list of sites")

    def fingerprint(self) -> str:
        return fingerprint({site.name: site.masking_key for site in self.sites()})

    def admit(self, new: list[PublicSite], replace: bool) -> None:
        """Admits all of them, or none."""
        with self._editing():
            sites = {site.name: site for site in self.sites()}
            for site in new:
                if sites.get(site.name, site) != site and not replace:
                    raise FedQuadError(
                        f"a site named {site.name!r} is admitted with other keys. If its operator "
                        "confirms that these are its new ones, add --replace"
                    )
                for other in sites.values():
                    same = other.node_digest == site.node_digest
                    if (same or other.masking_key == site.masking_key) and other.name != site.name:
                        raise FedQuadError(
                            f"{site.name!r} has a key of the admitted site {other.name!r}: "
                            "each site needs a folder from its own `fedquad site init`"
                        )
                sites[site.name] = site
            if len(sites) > MAX_SITES:
                raise FedQuadError(f"a server admits at most {MAX_SITES} sites")
            self._write(list(sites.values()))

    def remove(self, name: str) -> None:
        with self._editing():
            name, sites = checked_name(name), self.sites()
            if name not in (names := [site.name for site in sites]):
                admitted = ", ".join(names) or "none"
                raise FedQuadError(f"no site is named {name!r}. Admitted: {admitted}")
            self._write([site for site in sites if site.name != name])

    def publish_sites(self) -> None:
        """Bring the ServerApp's list up to date, should a crash have come between two writes."""
        with self._editing():
            self._write(self.sites())

    def _write(self, sites: list[PublicSite]) -> None:
        write_json(self.admitted, {site.name: site.masking_key for site in sites})
        write_json(self._sites, sites)

    def _editing(self) -> FileLock:
        self.settings()
        return FileLock(self.path / ".sites.lock")


def free_port(wanted: int = 0) -> int:
    """A port of 127.0.0.1 on which nothing listens: the `wanted` one, if it is free."""
    try:
        with socket.create_server(("127.0.0.1", wanted)) as probe:
            return int(probe.getsockname()[1])
    except OSError:
        if not wanted:
            raise
        return free_port()
