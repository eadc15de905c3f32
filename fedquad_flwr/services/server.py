"""`fedquad server start`: keeps the SuperLink and nginx running, and gives the SuperLink work."""

import logging
import os
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

from fedquad_flwr.deployment.admission import ADMITTED
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.flower.control import Control, KeyWasRemoved, NoAnswer
from fedquad_flwr.runs.submissions import VARIABLE
from fedquad_flwr.services.certificates import node_key_as_pem
from fedquad_flwr.services.connection import register_connection
from fedquad_flwr.services.enrolment import INVITATION, read_invitation
from fedquad_flwr.services.folders import only_start
from fedquad_flwr.services.gate import SOCKETS
from fedquad_flwr.services.nginx import prepare_nginx
from fedquad_flwr.services.programs import Program, python_module
from fedquad_flwr.services.server_folder import ServerFolder, free_port

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
LONGEST_SILENCE = 120.0  # seconds, after which a SuperLink that doesn't answer is restarted


def serve(folder: ServerFolder) -> None:
    """Runs until the process is told to stop."""
    settings = folder.settings()
    if not SOCKETS.exists():
        raise FedQuadError("the server needs Linux, to tell which account connects to it")
    with only_start(folder.path, "server"), ExitStack() as stack:
        settings = replace(settings, inner_port=free_port(settings.inner_port))
        supervisor = Supervisor(folder, prepare_nginx(folder.path, settings), settings.inner_port)
        folder.save(settings)
        folder.publish_sites()
        try:
            register_connection(folder.authority, settings.inner_port, take_name=False)
        except (FedQuadError, OSError) as error:
            log.warning("`flwr` may not find this server: %s", error)
        os.environ["FLWR_HOME"] = str(folder.path / ".flwr")  # where Flower unpacks each run's app
        os.environ[ADMITTED] = str(folder.admitted)
        os.environ[VARIABLE] = str(folder.submissions.folder)
        stack.callback(supervisor.stop)
        while True:
            supervisor.step()
            time.sleep(POLL_SECONDS)


class Supervisor:
    def __init__(self, folder: ServerFolder, nginx: list[str], inner_port: int) -> None:
        self.folder, self.control = folder, Control(folder.authority, inner_port)
        self.address = read_invitation(folder.path / INVITATION).address
        # It gets no grace: it has nothing to save, and would report its runs as failed.
        command = python_module("fedquad_flwr.services.superlink", folder.path)
        self.superlink = Program("The SuperLink", command, grace=0)
        self.nginx = Program("nginx", nginx, grace=2)
        self.answered_at: float | None = None
        self.online: set[str] = set()

    def step(self) -> None:
        if self.superlink.is_due():
            if self.superlink.has_run and self.answered_at is None:
                raise FedQuadError("the SuperLink did not start: its own lines above say why")
            self.superlink.start()
            self.answered_at = self.answered_at and time.monotonic()
        try:
            self._register_sites()
            self._tend_runs()
        except NoAnswer:
            if self.answered_at and time.monotonic() - self.answered_at > LONGEST_SILENCE:
                log.warning("The SuperLink does not answer, and will be started again")
                self.superlink.stop()
            return
        except KeyWasRemoved:
            log.info("Restarting the SuperLink, which cannot take back a key that it has removed")
            self.superlink.stop()
            return
        self.answered_at = time.monotonic()
        if self.nginx.is_due():
            self.nginx.start()
            log.info("The server is up at %s. Admitted: %s", self.address, self._admitted())

    def stop(self) -> None:
        try:
            with suppress(NoAnswer):  # a run that was just stopped must not go on at the next start
                self._tend_runs(submit=False)
        finally:
            self.superlink.stop()
            self.nginx.stop()

    def _admitted(self) -> str:
        names = ", ".join(site.name for site in self.folder.sites())
        return f"{names} (fingerprint {self.folder.fingerprint()})" if names else "no site yet"

    def _register_sites(self) -> None:
        """Make the SuperLink's nodes those of the admitted sites."""
        wanted = {(site.name, node_key_as_pem(site.node_key)) for site in self.folder.sites()}
        nodes = self.control.nodes()
        for node in nodes:
            if (node.name, node.key) not in wanted:
                log.warning("site %r is shut out, since its key is not admitted", node.name)
                self.control.unregister(node.id)
        for name, key in wanted - {(node.name, node.key) for node in nodes}:
            self.control.register(name, key)
        online = {node.name for node in nodes if node.online}
        for name in sorted(online ^ self.online):
            log.info("site %r %s", name, "is connected" if name in online else "has gone")
        self.online = online

    def _tend_runs(self, submit: bool = True) -> None:
        """Submit what the SuperLink doesn't know: a new run, or one that a restart cut off."""
        submissions = self.folder.submissions
        names = submissions.names()  # first, so that the run of each is in the list below
        runs = self.control.runs() if names else {}
        for name in names:
            run, cancelled = runs.get(name), submissions.is_cancelled(name)
            if run.has_ended if run else cancelled:
                submissions.forget(name)
            elif run and cancelled:
                self.control.stop(run.id)
            elif not run and submit:
                log.info("Starting run %d", self.control.submit(name))
