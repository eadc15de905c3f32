"""`fedquad site init` and `fedquad site start`."""

import logging
import re
import time
from contextlib import ExitStack
from pathlib import Path

from fedquad_flwr.deployment.node_config import SITE_FILE
from fedquad_flwr.deployment.site_file import read_site_file, set_fingerprint, write_site_file
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.files import write_atomically
from fedquad_flwr.privacy.keys import KEY_FILE, SiteKey, fingerprint
from fedquad_flwr.privacy.pins import pinned
from fedquad_flwr.services.certificates import node_key
from fedquad_flwr.services.diagnosis import why_not_connected
from fedquad_flwr.services.enrolment import (
    INVITATION,
    PublicSite,
    checked_name,
    read_invitation,
    write_json,
)
from fedquad_flwr.services.folders import is_running, make_private, only_start
from fedquad_flwr.services.programs import Program, python_module

log = logging.getLogger(__name__)

NODE_KEY, AUTHORITY = "node.key", "server-ca.crt"
POLL_SECONDS = 0.5
CHECK_WAITING, CHECK_CONNECTED = 2.0, 10.0  # seconds between checks of the connection
REPEAT_AFTER = 600.0  # seconds, after which a fault that lasts is logged again
GRACE = 8.0  # seconds in which the SuperNode tells the server that it leaves


def init_site(folder: Path, name: str, invitation_file: Path, data: Path) -> Path:
    """Returns the path of SITE.pub. A site that exists keeps its keys and its settings."""
    name, invitation = checked_name(name), read_invitation(invitation_file)
    if not (data := data.expanduser()).exists():
        raise FedQuadError(f"--data {data} does not exist")
    if known := (folder / SITE_FILE).exists():
        settings = read_site_file(folder)
        if settings.name != name or settings.data_path.resolve() != data.resolve():
            raise FedQuadError(
                f"{folder} holds the site {settings.name!r}, with the data {settings.data_path}: "
                f"choose another folder, or edit its {SITE_FILE}"
            )
        if is_running(folder, "site") and read_invitation(folder / INVITATION) != invitation:
            raise FedQuadError(f"the site of {folder} is running: stop it to change its server")
    make_private(folder, data)
    if not known:
        write_site_file(folder, name, data)
    write_json(folder / INVITATION, invitation)
    write_json(path := folder / f"{name}.pub", _public(folder, name))
    return path


def pin_sites(folder: Path, typed: str) -> str:
    """Agree to the sites that have this fingerprint. Returns it, spelled as the logs spell it."""
    letters = re.sub(r"[\s-]", "", typed).upper()
    if not re.fullmatch("[A-Z2-7]{20}", letters):
        raise FedQuadError(
            f"{typed!r} is no fingerprint: one has five groups of four, of A to Z and 2 to 7"
        )
    set_fingerprint(folder, text := "-".join(re.findall("....", letters)))
    return text


def serve_site(folder: Path) -> None:
    """Runs until the process is told to stop. It waits out whatever keeps it from the server."""
    folder = folder.resolve()
    settings = read_site_file(folder)
    for path in (folder / NODE_KEY, folder / KEY_FILE, settings.data_path):
        if not path.exists():
            raise FedQuadError(f"{path} is missing")
    invitation, site = read_invitation(folder / INVITATION), _public(folder, settings.name or "")
    with only_start(folder, "site"), ExitStack() as stack:
        write_atomically(folder / AUTHORITY, invitation.certificate)
        arguments = (
            f"--superlink={invitation.address}",
            f"--root-certificates={folder / AUTHORITY}",
            f"--key={folder / NODE_KEY}",
        )
        command = python_module("fedquad_flwr.flower.supernode", folder, *arguments)
        supernode = Program("The SuperNode", command, GRACE)
        stack.callback(supernode.stop)
        _log_pins(folder)
        status = _Status(f"Site {site.name!r} has reached {invitation.address}, and is admitted")
        next_check, fault = 0.0, None
        while True:
            if time.monotonic() >= next_check or (supernode.is_due() and not fault):
                status.show(fault := why_not_connected(invitation, site))
                next_check = time.monotonic() + (CHECK_WAITING if fault else CHECK_CONNECTED)
                if not fault and supernode.is_due():
                    supernode.start()
            time.sleep(POLL_SECONDS)


class _Status:
    """Logs whether the site can connect: at each change, and now and then while it can't."""

    def __init__(self, when_connected: str) -> None:
        self._when_connected, self._gist, self._said_at = when_connected, "", 0.0

    def show(self, fault: str | None) -> None:
        line = f"Cannot connect, and will keep trying: {fault}" if fault else self._when_connected
        gist = re.sub(r"\d", "", line)  # a clock's error, for one, differs a little each time
        if gist != self._gist or (fault and time.monotonic() - self._said_at > REPEAT_AFTER):
            log.log(logging.WARNING if fault else logging.INFO, "%s", line)
            self._gist, self._said_at = gist, time.monotonic()


def _log_pins(folder: Path) -> None:
    if roster := pinned(folder):
        log.info("Pinned: %s (fingerprint %s)", ", ".join(sorted(roster)), fingerprint(roster))


def _public(folder: Path, name: str) -> PublicSite:
    masking = SiteKey.at(folder / KEY_FILE).public
    return PublicSite(checked_name(name), node_key(folder / NODE_KEY), masking)
