"""Loses a reply and double-taps at a freshly started server, and prints what each tap got."""

import argparse
import itertools
import socket

import wire
from game_pb2 import KR, US, Buy, ClaimMail, Gift, Login, Packet, Reply, ShowProfile


class Device:
    def __init__(self, port, character_id, region=KR):
        self._port, self._region = port, region
        self.token, self.serials = "", itertools.count(1)
        self.loses_next_reply = False
        self._connect()
        self.token = self.tap(login=Login(character_id=character_id))[0].token

    def tap(self, times=1, **command):
        """Send the command so many times, before any reply. Each tap has a serial of its own."""
        packets = [
            Packet(region=self._region, token=self.token, serial=next(self.serials), **command)
            for _ in range(times)
        ]
        try:
            return self._exchange(packets)
        except (ConnectionError, TimeoutError):
            # The server may have acted already. It tells a resent packet by its serial.
            self._stream.close()
            self._connection.close()
            self._connect()
            return self._exchange(packets)

    def _connect(self):
        self._connection = socket.create_connection(("127.0.0.1", self._port), timeout=10)
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._stream = self._connection.makefile("rb")

    def _exchange(self, packets):
        for packet in packets:
            wire.send(self._connection, packet)
        replies = [wire.receive(self._stream, Reply) for _ in packets]
        if None in replies or self.loses_next_reply:
            self.loses_next_reply = False
            raise ConnectionError("a reply was lost")
        return replies


def show(action, replies):
    print(f"{action}:", ", ".join(reply.error or "ok" for reply in replies))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    port = parser.parse_args().port

    laptop = Device(port, character_id=1, region=US)
    laptop.loses_next_reply = True
    (reply,) = laptop.tap(buy=Buy(item="potion"))
    (profile,) = laptop.tap(show_profile=ShowProfile())
    outcome = reply.error or f"{reply.gold} gold left"
    print(f"buy a potion, lose the reply and resend: {outcome}, and {list(profile.items)}")

    phone = Device(port, character_id=1)
    show("buy a sword for all 100 gold, twice", phone.tap(2, buy=Buy(item="sword")))
    show("claim 50 gold from the mail, twice", phone.tap(2, claim_mail=ClaimMail()))
    show("give 50 gold away, twice", phone.tap(2, gift=Gift(recipient_id=2, gold=50)))

    tablet = Device(port, character_id=1)
    show("buy from the phone after a login elsewhere", phone.tap(buy=Buy(item="potion")))
    (profile,) = tablet.tap(show_profile=ShowProfile())
    print(f"in the end: {profile.gold} gold, and {list(profile.items)}")


if __name__ == "__main__":
    main()
