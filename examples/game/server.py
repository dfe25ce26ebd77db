"""A game server: every packet passes authentication, the login check, the lock and a commit."""

from gevent import monkey

monkey.patch_all()

# ruff: noqa: E402 - the patch comes first
import argparse
import logging
import signal
import tempfile
from functools import partial
from pathlib import Path

import gevent
import wire
from database import new_session, open_region
from game_pb2 import Login, Packet, Region, Reply
from gevent.lock import Semaphore
from gevent.pool import Group, Pool
from gevent.server import StreamServer
from handlers import HANDLERS, Session, session
from models import Token

from userlock import AnswerLost, KeyReused, LockLost, UserLock
from userlock.integrations.sqlalchemy import Database
from userlock.pipeline import LockBehavior, Pipeline

# A protobuf enum is an int. By its name, the key reads KR:1 and not 1:1.
REGIONS = {Region.Value(name): name for name in ("KR", "US")}


def authenticate(command, call_next):
    me = session.get()
    if not isinstance(command, Login):
        token = me.db.get(Token, me.token)
        if token is None:
            return Reply(error="not logged in")
        me.character_id = token.character_id
    return call_next(command)


def check_login(command, call_next):
    """Before the lock, so that an old device's packets can't hold up the new one's."""
    me = session.get()
    if me.character_id is not None and me.character.latest_token != me.token:
        return Reply(error="logged in elsewhere")
    return call_next(command)


def commit(command, call_next):
    """After the lock, so that the next holder reads what this one wrote."""
    reply = call_next(command)
    try:
        session.get().db.commit()
    except LockLost:  # the lock has failed, and another request committed first
        return Reply(error="try again")
    return reply


def user_of(command):
    me = session.get()
    return None if me.character_id is None else (me.region, me.character_id)


def build_locks(url, engines):
    """With a database, a commit that would lose an update is refused, even if the lock fails."""
    database = Database(lambda user: engines[user.region])
    for engine in engines.values():
        database.create_tables(engine)
    return UserLock(url, database=database)


def build_pipeline(locks):
    behaviors = [authenticate, check_login]
    if locks is not None:
        refuse = lambda command, error: Reply(error="try again")  # noqa: E731
        behaviors.append(LockBehavior(locks, user=user_of, on_refusal=refuse))
    pipeline = Pipeline([*behaviors, commit])
    for kind, handler in HANDLERS.items():
        pipeline.handler(kind)(handler)
    return pipeline


def answer(pipeline, engines, packet):
    name, region = packet.WhichOneof("command"), REGIONS.get(packet.region)
    if name is None or region is None:
        return Reply(error="bad packet")
    try:
        with new_session(bind=engines[region]) as db:
            session.set(Session(region, db, packet.token, packet.serial))
            return pipeline.send(getattr(packet, name))
    except AnswerLost:  # the first packet was committed, but its reply was not kept
        return Reply(error="already done")
    except KeyReused:
        return Reply(error="serial reused")
    except Exception:
        logging.exception("%s failed", name)
        return Reply(error="internal error")


def serve(pipeline, engines, running, connection, address):
    """Each packet gets a greenlet, so two taps really run at once."""
    writing, greenlets = Semaphore(), Pool(32)

    def reply_to(packet):
        reply = answer(pipeline, engines, packet)
        with writing:
            wire.send(connection, reply)

    with connection.makefile("rb") as stream:
        while (packet := wire.receive(stream, Packet)) is not None:
            running.add(greenlets.spawn(reply_to, packet))
    greenlets.join()


def shut_down(locks, running):
    """Waiting packets are told to try again, and running ones finish and release their locks."""
    if locks is not None:
        locks.close()
    running.join(timeout=5)  # for the last replies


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
        engines = {name: open_region(folder / f"{name}.db") for name in REGIONS.values()}
        locks = None if arguments.no_lock else build_locks(arguments.url, engines)
        running = Group()
        handle = partial(serve, build_pipeline(locks), engines, running)
        server = StreamServer(("127.0.0.1", arguments.port), handle)
        gevent.signal_handler(signal.SIGTERM, server.close)  # which ends serve_forever()
        server.start()
        print("Listening on port", server.server_port, flush=True)
        server.serve_forever()
        shut_down(locks, running)


if __name__ == "__main__":
    main()
