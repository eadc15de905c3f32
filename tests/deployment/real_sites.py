"""Real servers and sites, started by the docs' own commands. Only the ports change, to free ones.

`Services` follows docs/deployment.md, and `Federation` follows docs/stock-supernodes.md.
"""

import http.client
import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
from relay import Relay

CHECKOUT = Path(__file__).resolve().parents[2]
PAGES = "".join((CHECKOUT / f"docs/{x}.md").read_text() for x in ("deployment", "stock-supernodes"))
COMMANDS = dict(re.findall(r"<!-- ([\w-]+) -->\n```bash\n(.*?)```", PAGES, re.DOTALL))
PROGRAMS = ("bash", "openssl", "ssh-keygen", "/usr/sbin/nginx")
FINGERPRINT = r"(?:[A-Z2-7]{4}-){4}[A-Z2-7]{4}"
PATIENCE = 300  # seconds; only a failure takes them


def missing_programs(*more):
    return [name for name in (*PROGRAMS, *more) if not shutil.which(name)]


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.1)


def changed_app(folder, client_app):
    """A copy of the checkout, with this text as its client_app.py."""
    for name in ("fedquad_flwr", "conf"):
        shutil.copytree(
            CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "server_app.py"):
        shutil.copy(CHECKOUT / name, folder)
    (folder / "client_app.py").write_text(client_app)
    return folder


def ask(authority, port, method, path):
    """The status, and whether it was the SuperLink that answered."""
    context = ssl.create_default_context(cafile=authority)
    with closing(http.client.HTTPSConnection("127.0.0.1", port, context=context)) as connection:
        connection.request(method, path, b"", {"Content-Type": "application/protobuf"})
        response = connection.getresponse()
        return response.status, b"<center>nginx</center>" not in response.read()


def ends_well(program):
    assert program.ended().process.returncode == 0, program.said
    return program.said


def listening(*programs):
    """The addresses on which these programs and their children listen."""
    found = set()
    for process in (each for program in programs for each in program.family()):
        with suppress(psutil.NoSuchProcess):
            sockets = process.net_connections()
            found |= {tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN}
    return found


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Program:
    def __init__(self, command, folder, env, log):
        self.log = log
        with log.open("wb") as out:
            self.process = subprocess.Popen(
                command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=out
            )

    @property
    def said(self):
        return re.sub(r"\x1b\[[\d;]*m", "", self.log.read_text(errors="replace"))

    @property
    def has_ended(self):
        return self.process.poll() is not None

    def says(self, words, times=1):
        def settled():
            return self.has_ended or self.said.count(words) >= times

        wait_for(settled, f"{words!r} in {self.log}")
        assert self.said.count(words) >= times, self.said

    def ended(self):
        self.process.wait(PATIENCE)
        return self

    def signal(self, number):
        """Send it to the command itself, whether or not the shell is still its parent."""
        next(each for each in self.family() if each.name() != "bash").send_signal(number)

    def family(self):
        if self.has_ended:
            return []
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def kill(self):
        for each in self.family():
            with suppress(psutil.NoSuchProcess):
                each.kill()
        self.process.wait()


class Machine:
    """A folder, a home and a shell's variables. `enter` leads into its network."""

    preamble = ""  # of each script

    def __init__(self, folder, ports, enter=(), **variables):
        folder.mkdir(parents=True)
        self.folder, self.ports, self.enter, self.programs = folder, ports, list(enter), []
        ours = ("FLWR_", "FEDQUAD_")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
        self.env = {k: v for k, v in self.env.items() if not k.lower().endswith("_proxy")}
        self.env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.env |= {"HOME": str(folder)} | {key: str(value) for key, value in variables.items()}

    def with_ports(self, text):
        return re.sub(r"\b(8000|8443|9094)\b", lambda found: str(self.ports[found[0]]), text)

    def start(self, step, script=None, **variables):
        script = self.preamble + (script or self.with_ports(COMMANDS[step]))
        log = self.folder / f"{len(self.programs)}-{step}.log"
        env = self.env | {key: str(value) for key, value in variables.items()}
        self.programs.append(Program([*self.enter, "bash", "-ec", script], self.folder, env, log))
        return self.programs[-1]

    def do(self, step, script=None, **variables):
        return ends_well(self.start(step, script, **variables))


class Federation(ExitStack):
    def __init__(self, home, address="127.0.0.1", enter=(), app=CHECKOUT):
        super().__init__()
        self.home, self.address, self.app, self.sites, self.nodes = home, address, app, {}, {}
        self.ports = dict(zip(("8000", "8443"), free_ports(2), strict=True))
        self.server = self._machine("server", enter, FEDQUAD=app, HOST=f"IP:{address}")
        self.output = self.server.folder / "runs/first"

    def open(self):
        self.server.do("server-setup", FEDQUAD=CHECKOUT)
        conf = self.server.folder / "nginx.conf"
        conf.write_text(self.server.with_ports(conf.read_text()))
        self.nginx = self.server.start("nginx")
        self.start_superlink()

    def start_superlink(self):
        self.superlink = self.server.start("superlink")
        self.superlink.says("Uvicorn running")

    def add_site(self, name, data, enter=(), register=True):
        site = self._machine(name, enter, SITE=name, DATA=data, SERVER=self.address)
        self.sites[name] = site
        shutil.copy(self.server.folder / "ca.crt", site.folder)
        site.do("key")
        if register:
            shutil.copy(site.folder / f"{name}.pub", self.server.folder)
            self.server.do("register", SITE=name)
        return site

    def connect(self, name, **variables):
        self.nodes[name] = self.sites[name].start("supernode", **variables)
        return self.nodes[name]

    def run(self, overrides):
        return self.server.start("run", OVERRIDES=f"{overrides} output=runs/first")

    def lines(self):
        return list(map(json.loads, (self.output / "metrics.jsonl").read_text().splitlines()))

    def summary(self):
        return json.loads((self.output / "summary.json").read_text())

    def models(self):
        folders = [self.sites[name].folder / "outputs/first" for name in self.summary()["sites"]]
        return {(each / "model.safetensors").read_bytes() for each in (self.output, *folders)}

    def _machine(self, name, enter, **variables):
        ports = self.ports | {"9094": free_ports(1)[0]}
        machine = Machine(self.home / name, ports, enter, **variables)
        machine.preamble = COMMANDS["everyone"]
        self.callback(lambda: [program.kill() for program in machine.programs])
        return machine


class Services(ExitStack):
    """`fedquad server` and `fedquad site`. Each machine is a folder with a home of its own."""

    def __init__(self, home, host="localhost", enter=()):
        super().__init__()
        self.home, self.port, self.sites, self.nodes = home, free_ports(1)[0], {}, {}
        self.server = self._machine("server", enter, HOST=host)
        self.folder = self.server.folder / "server"
        self.server.do("server-init")

    def through_a_relay(self):
        """Invite the sites to a port that leads to the server's, and that a test can cut."""
        self.relay = self.enter_context(closing(Relay(self.port)))
        invitation = self.folder / "invitation"
        detour = json.loads(invitation.read_text()) | {"port": self.relay.port}
        invitation.write_text(json.dumps(detour))

    def start_server(self):
        self.supervisor = self.server.start("server-start")
        return self.supervisor

    def add_site(self, name, data, enter=(), admit=True):
        site = self.sites[name] = self._machine(name, enter, SITE=name, DATA=data)
        shutil.copy(self.folder / "invitation", site.folder)
        site.do("site-init")
        shutil.copy(site.folder / f"site/{name}.pub", self.server.folder)
        if admit:
            self.server.do("server-admit", SITE=name)
        return site

    def connect(self, name, **variables):
        self.nodes[name] = self.sites[name].start("site-start", **variables)
        return self.nodes[name]

    def open(self, root, names):
        """Start the server, and a site for each of these folders of `root`."""
        for name in names:
            self.add_site(name, root / name)
        self.start_server()
        for name in names:
            self.connect(name)
        for name in names:
            self.supervisor.says(f"site {name!r} is connected")

    def train(self, overrides):
        return self.server.start("train", f"exec fedquad server train server {overrides}")

    def flwr(self, arguments):
        return self.server.do("flwr", f"{COMMANDS['everyone']}flwr {arguments}")

    def newest_run(self):
        return json.loads(self.flwr("list sites --format json"))["runs"][0]

    def reconnect(self, name):
        self.connect(name).says("Connected to the server")

    def models(self, output):
        """The distinct final models, of the server and of all the run's sites."""
        run = self.server.folder / output
        names = json.loads((run / "summary.json").read_text())["sites"]
        folders = [self.sites[name].folder / "site/outputs" / run.name for name in names]
        return {(each / "model.safetensors").read_bytes() for each in (run, *folders)}

    def _machine(self, name, enter, **variables):
        machine = Machine(self.home / name, {"8443": self.port}, enter, **variables)
        self.callback(lambda: [program.kill() for program in machine.programs])
        return machine
