import socket
import threading
from contextlib import suppress


class Proxy:
    """A network between a lock and its server that fails on demand."""

    def __init__(self, server):
        self._server_address = ("127.0.0.1", server.port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = self._listener.getsockname()
        self.url = f"redis://127.0.0.1:{self.address[1]}/0"
        self.connections = self.round_trips = 0
        self.partitioned = False
        self.delayed = []
        self._faults = []
        self._sockets = []
        self._threads = []
        self._closed = False
        self._spawn(self._accept)

    def drop_reply(self, *, hang_up=True):
        """The next script runs, but its reply is lost."""
        self._faults.append(("drop reply", hang_up, b"EVAL"))

    def delay_request(self, *, hang_up=True, containing=b"EVAL"):
        """The next script stays in the network until `deliver`."""
        self._faults.append(("delay", hang_up, containing))

    def deliver(self):
        """Run the delayed script now, and wait until it has run."""
        with socket.create_connection(self._server_address) as late:
            late.sendall(self.delayed.pop(0))
            reply = late.recv(4096)
            assert not reply.startswith(b"-"), reply

    def cut_connections(self):
        for each in self._sockets[:]:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._closed = True
        socket.create_connection(self.address).close()
        self._threads[0].join()
        self.cut_connections()
        for thread in self._threads:
            thread.join()
        for each in (self._listener, *self._sockets):
            each.close()

    def _spawn(self, target, *arguments):
        thread = threading.Thread(target=target, args=arguments, daemon=True)
        self._threads.append(thread)
        thread.start()

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            self._sockets.append(client)
            if self._closed:
                return
            self.connections += 1
            server = socket.create_connection(self._server_address)
            self._sockets.append(server)
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            reply_faults = []
            self._spawn(self._relay, client, server, self._requests(client, reply_faults))
            self._spawn(self._relay, server, client, self._replies(server, reply_faults))

    def _relay(self, source, sink, chunks):
        with suppress(OSError):
            for chunk in chunks:
                if not self.partitioned:
                    sink.sendall(chunk)
        for each in (source, sink):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _requests(self, client, reply_faults):
        while data := client.recv(65536):
            self.round_trips += b"INFO" not in data  # a new connection's greeting
            is_due = self._faults and self._faults[0][2] in data
            fault, hang_up, _ = self._faults.pop(0) if is_due else (None, False, b"")
            if fault == "delay":
                self.delayed.append(data)
                if hang_up:
                    return
                continue
            if fault == "drop reply":
                reply_faults.append(hang_up)
            yield data

    def _replies(self, server, reply_faults):
        while data := server.recv(65536):
            if not reply_faults:
                yield data
            elif reply_faults.pop():
                return
