"""However the network cuts replies up, each is read once, whole and in order."""

import socket

from hypothesis import given, settings
from hypothesis import strategies as st

from userlock._stores.redis.transport.stream import _SocketStream

# Some of the strings look like a number's reply, and some are longer than one read.
NUMBERS = st.integers(-2, 2**63)
STRINGS = st.sampled_from([b":1\r\n", b"12", b":1\r\n" * 17_000])
REPLIES = st.lists(NUMBERS | st.lists(NUMBERS | STRINGS, max_size=3), min_size=1, max_size=4)


def encoded(reply):
    """In the pieces between which a cut is most likely to mislead."""
    if isinstance(reply, int):
        digits = b"%d" % reply
        return [b":", digits[:-1], digits[-1:], b"\r", b"\n"]
    if isinstance(reply, bytes):
        return [b"$%d\r\n" % len(reply), reply, b"\r\n"]
    return [b"*%d\r\n" % len(reply), *[piece for item in reply for piece in encoded(item)]]


@settings(derandomize=True, database=None, max_examples=200, deadline=None)
@given(REPLIES, st.randoms(use_true_random=False))
def test_replies_that_come_in_pieces(replies, random):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        stream, found = _SocketStream(ours, of_greenlets=False), []
        for piece in [piece for reply in replies for piece in encoded(reply)]:
            theirs.sendall(piece)
            if random.random() < 0.3:
                found += stream.read() or []
        while (rest := stream.read()) is not None:
            found += rest
    assert found == replies
