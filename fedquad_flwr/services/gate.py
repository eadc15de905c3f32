"""What stands before the SuperLink's routes. Flower itself asks operators for no credentials."""

import asyncio
import json
import os
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from fedquad_flwr.services.server_folder import ServerFolder

SOCKETS = Path("/proc/net/tcp")
ESTABLISHED = "01"

Address = tuple[str, int]
App = Callable[[Any, Any, Any], Awaitable[None]]  # as ASGI defines it


class Gate:
    """Lets only the server's own account submit runs, and tells a site whether it is admitted.

    The sites' routes stay open, since the SuperLink checks a site's signature on each request.
    """

    def __init__(self, app: App, folder: ServerFolder) -> None:
        self.app, self.folder = app, folder
        self._trusted: dict[int, Address] = {}

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or scope["path"].startswith("/v1/fleet/"):
            await self.app(scope, receive, send)
        elif scope["path"].startswith("/admitted/"):
            digests = [site.node_digest for site in self.folder.sites()]
            admitted = scope["path"].removeprefix("/admitted/") in digests
            await _answer(send, 200, {"admitted": admitted, "time": time.time()})
        elif await self._is_ours(scope["client"], scope["server"]):
            await self.app(scope, receive, send)
        else:
            await _answer(
                send, 403, {"detail": "only the account that runs this server may use it"}
            )

    async def _is_ours(self, client: Address, server: Address) -> bool:
        # Uvicorn makes one `client` object for each connection. A later connection from the same
        # port has an equal object but not the same one, and so is looked up again.
        if self._trusted.get(client[1]) is not client:
            if await asyncio.to_thread(account_of, client, server) != os.geteuid():
                return False
            self._trusted[client[1]] = client
        return True


def account_of(client: Address, server: Address) -> int | None:
    """The user id at the client's end of an open connection within this machine."""
    ends = [
        f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
        for host, port in (client, server)
    ]
    for row in map(str.split, SOCKETS.read_text().splitlines()):
        # Linux lists a socket that its owner has closed as root's.
        if row[1:4] == [*ends, ESTABLISHED]:
            return int(row[7])
    return None


async def _answer(send: Any, status: int, content: dict[str, Any]) -> None:
    headers = [(b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps(content).encode()})
