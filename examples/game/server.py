"""A game server: every packet passes authentication, the login check and the lock."""

from gevent import monkey

monkey.patch_all()

# ruff: noqa: E402 - the patch comes first
import argparse
import logging
import tempfile
from functools import partial
from pathlib import Path

import wire
from database import Database
from game_pb2 import Login, Packet, Region, Reply
from gevent.lock import Semaphore
from gevent.pool import Pool
from gevent.server import StreamServer
from handlers import HANDLERS, Session, session

from userlock import UserLock
from userlock.pipeline import LockBehavior, Pipeline


def authenticate(command, call_next):
    me = session.get()
    if not isinstance(command, Login):
        rows = me.db.read("SELECT character_id FROM logins WHERE token = ?", me.token)
        if not rows:
            return Reply(error="not logged in")
        me.character_id = rows[0][0]
    return call_next(command)


def check_login(command, call_next):
    """Before the lock, so that an old device's packets can't hold up the new one's."""
    me = session.get()
    query = "SELECT 1 FROM characters WHERE id = ? AND latest_login = ?"
    if me.character_id is not None and not me.db.read(query, me.character_id, me.token):
        return Reply(error="logged in elsewhere")
    return call_next(command)


def user_of(command):
    me = session.get()
    return None if me.character_id is None else (me.region, me.character_id)


def build_pipeline(locks):
    behaviors = [authenticate, check_login]
    if locks is not None:
        refuse = lambda command, error: Reply(error="try again")  # noqa: E731
        behaviors.append(LockBehavior(locks, user=user_of, on_refusal=refuse))
    pipeline = Pipeline(behaviors)
    for kind, handler in HANDLERS.items():
        pipeline.handler(kind)(handler)
    return pipeline


def answer(pipeline, databases, packet):
    name = packet.WhichOneof("command")
    if name is None or packet.region not in databases:
        return Reply(error="bad packet")
    # A protobuf enum is an int. By its name, the key reads KR:1 and not 1:1.
    session.set(Session(Region.Name(packet.region), databases[packet.region], packet.token))
    try:
        return pipeline.send(getattr(packet, name))
    except Exception:
        logging.exception("%s failed", name)
        return Reply(error="internal error")


def serve(pipeline, databases, connection, address):
    """Each packet gets a greenlet, so two taps really run at once."""
    writing, greenlets = Semaphore(), Pool(32)

    def reply_to(packet):
        reply = answer(pipeline, databases, packet)
        with writing:
            wire.send(connection, reply)

    with connection.makefile("rb") as stream:
        while (packet := wire.receive(stream, Packet)) is not None:
            greenlets.spawn(reply_to, packet)
    greenlets.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    lock = parser.add_mutually_exclusive_group(required=True)
    lock.add_argument("--url", help="of Redis, or memory://")
    lock.add_argument("--no-lock", action="store_true", help="to see what goes wrong")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--data", type=Path, help="a folder for the databases")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.data or Path(scratch)
        databases = {Region.Value(name): Database(folder / f"{name}.db") for name in ("KR", "US")}
        pipeline = build_pipeline(None if arguments.no_lock else UserLock(arguments.url))
        server = StreamServer(("127.0.0.1", arguments.port), partial(serve, pipeline, databases))
        server.start()
        print("Listening on port", server.server_port, flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
