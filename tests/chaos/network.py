"""Relays between each worker and each server, which a partition stalls."""

import asyncio
import threading
from contextlib import suppress


class Network:
    """`cut` has (host, port) pairs. As with TCP, what was sent meanwhile arrives late."""

    def __init__(self, hosts, ports):
        self.cut = set()
        self._routes = [(host, port) for host in hosts for port in ports]
        self._ready, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(),), daemon=True)

    def __enter__(self):
        self._thread.start()
        assert self._ready.wait(20)
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._thread.join()

    async def _serve(self):
        listeners = [await asyncio.start_server(self._connect, *route) for route in self._routes]
        self._ready.set()
        await asyncio.to_thread(self._closed.wait)
        for listener in listeners:
            listener.close()

    async def _connect(self, from_worker, to_worker):
        route = to_worker.get_extra_info("sockname")
        with suppress(OSError, asyncio.CancelledError):
            # Read first. A hang-up before the first command would not look like a dead server.
            greeting = await from_worker.read(65536)
            from_server, to_server = await asyncio.open_connection("127.0.0.1", route[1])
            await asyncio.gather(
                self._pump(route, from_worker, to_server, greeting),
                self._pump(route, from_server, to_worker),
            )
        to_worker.close()

    async def _pump(self, route, source, sink, data=b""):
        try:
            while data := data or await source.read(65536):
                while route in self.cut:
                    await asyncio.sleep(0.01)
                sink.write(data)
                data = b""
        finally:
            sink.close()
