"""nginx, the only program of a server that other machines can reach."""

import os
import shutil
import socket
from pathlib import Path

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.files import write_atomically
from fedquad_flwr.services.server_folder import ServerSettings

CONF = Path(__file__).with_name("nginx.conf")
SYSTEM_PROGRAMS = ["/usr/sbin", "/usr/local/sbin"]  # often not on the PATH of an ordinary account

PROXY_PASS = "proxy_pass https://superlink;"
# While the SuperLink is down, another account could listen on its port.
VERIFIED = """
            proxy_ssl_verify on;
            proxy_ssl_name localhost;
            proxy_ssl_trusted_certificate ca.crt;"""


def prepare_nginx(folder: Path, settings: ServerSettings) -> list[str]:
    """Write the folder's nginx.conf. Returns the command that starts nginx."""
    places = os.pathsep.join([os.environ.get("PATH", os.defpath), *SYSTEM_PROGRAMS])
    if not (program := shutil.which("nginx", path=places)):
        raise FedQuadError("the server needs nginx, which is not installed: `apt install nginx`")
    port, has_ipv6 = settings.port, socket.has_dualstack_ipv6()
    try:
        family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
        socket.create_server(("", port), family=family, dualstack_ipv6=has_ipv6).close()
    except OSError as error:
        raise FedQuadError(
            f"cannot listen on port {port} ({os.strerror(error.errno or 0)}): free it, or choose "
            "another with `fedquad server init --port` and send the sites the new invitation"
        ) from error
    changes = {
        "server 127.0.0.1:8000;": f"server 127.0.0.1:{settings.inner_port};",
        "listen 8443 ssl;": f"listen {port} ssl;" + has_ipv6 * f" listen [::]:{port} ssl;",
        "keepalive_timeout 3s;": "keepalive_timeout 60s;",  # ours hangs up after 75
        "default 0;": 'default 0;\n        "~^GET /admitted/[0-9a-f]{64}\\z" 1;',
        "error_log stderr;": "error_log stderr crit;",  # no line for each request in a restart
        PROXY_PASS: PROXY_PASS + VERIFIED,
    }
    text = CONF.read_text()
    for before, after in changes.items():
        text = text.replace(before, after)
    write_atomically(folder / CONF.name, f"# Written anew at each start, so don't edit it.\n{text}")
    return [program, "-p", str(folder), "-c", CONF.name]
