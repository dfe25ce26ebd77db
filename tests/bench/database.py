"""What checked commits cost on PostgreSQL, beside the database's own locks."""

import statistics
from collections import defaultdict
from contextlib import ExitStack, contextmanager

from sqlalchemy import create_engine, text

from tests.support import until
from tests.support.actors import Program
from tests.support.banks import Base
from tests.support.databases import Postgres
from tests.support.manual import ROOT
from userlock.integrations.sqlalchemy import Database

from .chart import rounded
from .wallet import WAYS

ROUNDS = 5
WAITERS = 50


@contextmanager
def process(*words):
    program = Program("tests.bench.wallet", *words, patched=False, folder=ROOT)
    try:
        yield program
    finally:
        program.kill()


@contextmanager
def wallets():
    """Gives the database's URL, and a way to ask it for one value."""
    with Postgres() as postgres:
        engine = create_engine(postgres.url, isolation_level="AUTOCOMMIT")
        with engine.connect() as connection:
            Base.metadata.create_all(connection)
            Database.metadata.create_all(connection)
            connection.execute(text("INSERT INTO wallets SELECT generate_series(0, 199), 0"))
            yield postgres.url, lambda query: connection.execute(text(query)).scalar()
        engine.dispose()


def one_caller(*way):
    with process("alone", *way, 1.5) as caller:
        return caller.hear() * 1e6


def one_hot_user(*way, seconds=2):
    with ExitStack() as stack:
        rivals = [stack.enter_context(process("rivals", *way, 4, seconds)) for _ in range(2)]
        for _ in range(2):
            assert [rival.hear() for rival in rivals] == ["ready"] * 2
            for rival in rivals:
                rival.tell()
        return seconds / sum(rival.hear() for rival in rivals) * 1e6


def connections_of_waiters(server, ask, *way):
    ours = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'bench'"
    until(lambda: ask(ours) == 0)
    with process("waiters", *way, WAITERS) as program:
        program.hear()
        in_redis = lambda: server.client.zcard("{GlobalUserLock:KR:0}:queue")  # noqa: E731
        until(lambda: WAITERS in (in_redis(), ask(f"{ours} AND wait_event_type = 'Lock'")))
        return ask(ours) - 1  # the holder's


def checked_commits(server):
    samples = defaultdict(list)
    with wallets() as (url, ask):
        for number in range(ROUNDS):
            for way in [*WAYS[number % 4 :], *WAYS[: number % 4]]:
                for workload in (one_caller, one_hot_user):
                    server.client.flushall()
                    samples[way, workload].append(workload(way, server.url, url))
        yield f"| | One caller: µs | One hot user: µs | Connections of {WAITERS} waiters |"
        yield "|---|---|---|---|"
        for way in WAYS:
            cells = []
            for workload in (one_caller, one_hot_user):
                median, base = (statistics.median(samples[w, workload]) for w in (way, WAYS[0]))
                cells.append(f"{rounded(median)} ({median / base:.2f}\u00d7)")
            server.client.flushall()
            cells.append(str(connections_of_waiters(server, ask, way, server.url, url)))
            yield f"| {way[0].upper()}{way[1:]} | {' | '.join(cells)} |"


def once(server):
    fill = (
        "WITH added AS (INSERT INTO userlock_receipts SELECT encode(sha256(int4send(n)), 'hex'), "
        "n, '', 't{}', 4000000000 FROM generate_series(1, 1000000) n RETURNING 1) "
        "SELECT count(*) FROM added"
    )
    yield "| Receipts in the table | Without a key: µs | With a new key: µs | A replay: µs |"
    yield "|---|---|---|---|"
    samples = defaultdict(list)
    with wallets() as (few, _), wallets() as (many, ask):
        assert ask(fill) == 10**6
        for _ in range(ROUNDS):
            for name, url in (("Only its own", few), ("A million more", many)):
                with process("keyed", None, server.url, url, 1) as caller:
                    samples[name].append(caller.hear())
    for name, rounds in samples.items():
        cells = [rounded(statistics.median(r[kind] for r in rounds) * 1e6) for kind in rounds[0]]
        yield f"| {name} | {' | '.join(cells)} |"
