import socket
import threading
from contextlib import suppress
from dataclasses import dataclass


@dataclass(eq=False)
class _Link:
    client: socket.socket
    server: socket.socket
    hangs_up_on_reply: bool = False
    # TCP loses nothing in the middle, so a link that has lost anything stays silent.
    drops_requests: bool = False
    drops_replies: bool = False


class Proxy:
    """A network between a lock and its server that fails on demand."""

    def __init__(self, server):
        self.server = server  # for new connections, as a name that may lead elsewhere
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = self._listener.getsockname()
        self.url = f"redis://127.0.0.1:{self.address[1]}/0"
        self.connections = self.greetings = 0
        self.round_trips = 0  # other than those of a greeting or a watch
        self.partitioned = False
        self.delayed = []
        self.hangs_up_on = ()  # any request with one of these in it
        self.rewrite_reply = lambda reply: reply
        self._faults = []
        self._links = []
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
        with socket.create_connection(self.server.address) as late:
            late.sendall(self.delayed.pop(0))
            reply = late.recv(4096)
            assert not reply.startswith(b"-"), reply

    def forget_connections(self):
        """As a load balancer does with idle ones: without a word to either end."""
        for link in self._links[:]:
            link.drops_requests = link.drops_replies = True

    def cut_connections(self):
        for link in self._links[:]:
            self._cut(link)

    def close(self):
        self._closed = True
        socket.create_connection(self.address).close()
        self._threads[0].join()
        self.cut_connections()
        for thread in self._threads:
            thread.join()
        self._listener.close()
        for link in self._links:
            link.client.close()
            link.server.close()

    def _cut(self, link):
        for each in (link.client, link.server):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _spawn(self, target, *arguments):
        thread = threading.Thread(target=target, args=arguments, daemon=True)
        self._threads.append(thread)
        thread.start()

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            if self._closed:
                client.close()
                return
            self.connections += 1
            try:
                link = _Link(client, socket.create_connection(self.server.address))
            except ConnectionError:  # the server is restarting
                client.close()
                continue
            self._links.append(link)
            for each in (link.client, link.server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._spawn(self._relay, link, self._pass_requests)
            self._spawn(self._relay, link, self._pass_replies)

    def _relay(self, link, pass_on):
        with suppress(OSError):
            pass_on(link)
        self._cut(link)

    def _pass_requests(self, link):
        while data := link.client.recv(65536):
            is_greeting = b"}:grace" in data or b"\r\nSLOTS" in data
            is_greeting |= b"INFO" in data and b"EVAL" not in data
            is_watch = b"gone:watch" in data
            self.greetings += is_greeting
            self.round_trips += not is_greeting and not is_watch
            if any(each in data for each in self.hangs_up_on):
                return
            is_due = self._faults and self._faults[0][2] in data and not link.drops_requests
            is_due = is_due and not is_greeting
            fault, hang_up, _ = self._faults.pop(0) if is_due else (None, False, b"")
            if fault == "delay":
                self.delayed.append(data)
                if hang_up:
                    return
            if fault == "drop reply":
                link.drops_replies, link.hangs_up_on_reply = True, hang_up
            link.drops_requests |= self.partitioned or fault == "delay"
            if not link.drops_requests:
                link.server.sendall(data)

    def _pass_replies(self, link):
        while (data := link.server.recv(65536)) and not link.hangs_up_on_reply:
            link.drops_replies |= self.partitioned
            if not link.drops_replies:
                link.client.sendall(self.rewrite_reply(data))
