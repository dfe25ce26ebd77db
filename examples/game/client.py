"""Double-taps at a freshly started server, and prints what each tap got."""

import argparse
import socket

import wire
from game_pb2 import KR, Buy, ClaimMail, Gift, Login, Packet, Reply, ShowProfile


class Device:
    def __init__(self, port, character_id, region=KR):
        self._connection = socket.create_connection(("127.0.0.1", port))
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._stream = self._connection.makefile("rb")
        self._region, self.token = region, ""
        self.token = self.tap(login=Login(character_id=character_id))[0].token

    def tap(self, times=1, **command):
        """Send the same packet so many times, before any reply."""
        for _ in range(times):
            wire.send(self._connection, Packet(region=self._region, token=self.token, **command))
        return [wire.receive(self._stream, Reply) for _ in range(times)]


def show(action, replies):
    print(f"{action}:", ", ".join(reply.error or "ok" for reply in replies))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    port = parser.parse_args().port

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
