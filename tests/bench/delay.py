"""A process that stands for a long network: it holds each of a server's replies back so long."""

import json
import select
import socket
import sys
import time
from collections import deque
from contextlib import suppress


def relay(port, delay):
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    print(listener.getsockname()[1], flush=True)
    epoll, ends, held = select.epoll(), {}, deque()
    epoll.register(listener, select.EPOLLIN)

    def accept():
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for source, sink in ((client, server), (server, client)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            epoll.register(source, select.EPOLLIN)
            ends[source.fileno()] = (source, sink, source is server)

    def pass_on(source, sink, is_reply):
        data = b""
        with suppress(OSError):
            if (data := source.recv(65536)) and is_reply:
                held.append((time.monotonic() + delay, sink, data))
            elif data:
                sink.sendall(data)
        if not data:
            for each in (source, sink):
                del ends[each.fileno()]
                each.close()

    while True:
        # epoll's own timeout counts in whole milliseconds, which is too coarse.
        select.select([epoll], [], [], max(held[0][0] - time.monotonic(), 0) if held else None)
        ready = [descriptor for descriptor, _ in epoll.poll(0)]
        for descriptor in ready:
            if descriptor in ends:
                pass_on(*ends[descriptor])
        if listener.fileno() in ready:
            accept()
        while held and held[0][0] <= time.monotonic():
            _, sink, data = held.popleft()
            with suppress(OSError):
                sink.sendall(data)


if __name__ == "__main__":
    relay(*map(json.loads, sys.argv[1:]))
