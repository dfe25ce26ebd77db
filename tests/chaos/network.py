"""Relays between each worker and each server, and on a cluster's bus. Faults act on these."""

import asyncio
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

IDLE_AFTER = 0.05


@dataclass(eq=False)
class _Link:
    source: str | int  # a worker's host, or on the bus a node's port
    port: int  # of the server
    ends: tuple
    last_used: float = 0
    is_silent: bool = False


class Network:
    """`cut` has (source, port) pairs. As with TCP, what was sent meanwhile arrives late.

    The relays end with the process, which runs one piece.
    """

    def __init__(self):
        self.cut = set()
        self._links, self._listeners = set(), []
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def relay(self, host, port):
        """A worker reaches the server at `port` through the same port of its own `host`."""
        self._call(self._listen((host, port), port, port, lambda _: host))

    def relay_bus(self, announced_port, port):
        def sender_of(message):  # its header has the sender's own port here
            return int.from_bytes(message[10:12])

        self._call(self._listen(("127.0.0.1", announced_port), port, port + 10_000, sender_of))

    def silence_idle(self):
        """The workers' idle connections swallow everything from now on, as behind a firewall."""

        async def silence():
            idle_since = time.monotonic() - IDLE_AFTER
            for link in self._links:
                link.is_silent = isinstance(link.source, str) and link.last_used < idle_since

        self._call(silence())

    def close_silenced(self):
        async def close():
            for end in [end for link in self._links if link.is_silent for end in link.ends]:
                end.close()

        self._call(close())

    def _call(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _listen(self, address, port, target_port, source_of):
        async def connect(from_client, to_client):
            with suppress(OSError):
                # Read first. A hang-up before the first command would not look like a dead server.
                greeting = await from_client.read(65536)
                from_server, to_server = await asyncio.open_connection("127.0.0.1", target_port)
                self._links.add(link := _Link(source_of(greeting), port, (to_client, to_server)))
                await asyncio.gather(
                    self._pump(link, from_client, to_server, greeting),
                    self._pump(link, from_server, to_client),
                )
            to_client.close()

        self._listeners.append(await asyncio.start_server(connect, *address))

    async def _pump(self, link, source, sink, data=b""):
        try:
            while data := data or await source.read(65536):
                link.last_used = time.monotonic()
                while (link.source, link.port) in self.cut:
                    await asyncio.sleep(0.05)
                if not link.is_silent and not sink.is_closing():
                    sink.write(data)
                data = b""
        finally:
            self._links.discard(link)
            sink.close()
