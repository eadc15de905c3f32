"""`python -m fedquad_flwr.services.superlink DIR` is the SuperLink of a server's folder.

It keeps its state in memory, which is faster than a database. What must outlast it, the admitted
sites and the unfinished runs, is in the folder, and the supervisor tells each new SuperLink.
"""

import sys
from pathlib import Path

from fedquad_flwr.flower.superlink import run_superlink
from fedquad_flwr.services.gate import Gate
from fedquad_flwr.services.server_folder import ServerFolder


def main(folder: ServerFolder) -> None:
    arguments = [
        "--host=127.0.0.1",
        f"--port={folder.settings().inner_port}",
        f"--ssl-ca-certfile={folder.authority}",
        f"--ssl-certfile={folder.path / 'server.crt'}",
        f"--ssl-keyfile={folder.path / 'server.key'}",
        "--enable-supernode-auth",
        "--disable-runtime-dependency-installation",
    ]
    run_superlink(arguments, lambda app: Gate(app, folder))


if __name__ == "__main__":
    main(ServerFolder(Path(sys.argv[1])))
