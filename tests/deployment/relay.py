"""A network between the sites and the server, which a test can cut."""

import asyncio
import math
import threading
from contextlib import suppress


class Relay:
    """Passes connections to `self.port` on to the server's `port`."""

    def __init__(self, port):
        self.target, self.state, self.writers = port, "up", []
        self.breaks_after = math.inf  # bytes, at which it becomes "broken" by itself
        self.loop = asyncio.new_event_loop()
        self.server = self.loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1"))
        self.port = self.server.sockets[0].getsockname()[1]
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def become(self, state):
        """While "broken" it cuts each connection, and while "silent" it loses every byte."""
        self.state = state
        if state != "silent":
            for writer in self.writers.copy():
                self.loop.call_soon_threadsafe(writer.transport.abort)

    def close(self):
        self.become("broken")
        self.loop.call_soon_threadsafe(self.server.close)

    async def _serve(self, from_site, to_site):
        with suppress(OSError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self.target)
            self.writers += [to_site, to_server]
            await asyncio.gather(self._copy(from_site, to_server), self._copy(from_server, to_site))
        to_site.close()

    async def _copy(self, reader, writer):
        with suppress(OSError):
            while (chunk := await reader.read(2**16)) and self.state != "broken":
                self.breaks_after -= len(chunk)
                if self.breaks_after < 0:
                    self.breaks_after = math.inf
                    self.become("broken")
                if self.state == "up":
                    writer.write(chunk)
                    await writer.drain()
        if self.state != "silent":
            writer.close()
