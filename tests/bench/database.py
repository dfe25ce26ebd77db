"""What a request costs on PostgreSQL: with each protection, and beside the release before."""

import statistics
import time
from contextlib import ExitStack, contextmanager

from sqlalchemy import create_engine, text

from tests.support import until
from tests.support.databases import Postgres
from tests.support.history import RELEASE_0_2, unpack
from tests.support.manual import ROOT
from userlock.integrations.sqlalchemy import Database

from . import wallet, web
from .chart import rounded
from .models import USERS, Base
from .workloads import interleaved, on_one_core, program, side_by_side

WAITERS = 50


@contextmanager
def wallets():
    """Gives the database's URL, and a way to ask it for one value."""
    with Postgres() as postgres:
        engine = create_engine(postgres.url, isolation_level="AUTOCOMMIT")
        with engine.connect() as connection:
            Base.metadata.create_all(connection)
            Database.metadata.create_all(connection)
            users = f"FROM generate_series(0, {USERS - 1}) n"
            connection.execute(text(f"INSERT INTO wallets SELECT n, 0 {users}"))
            connection.execute(text(f"INSERT INTO players SELECT n, n {users}"))
            connection.execute(text("ANALYZE wallets, players"))
            yield postgres.url, lambda query: connection.execute(text(query)).scalar()
        engine.dispose()


def in_ms(seconds, base):
    return f"{rounded(seconds * 1000)} ({seconds / base:.2f}\u00d7)"


def whole_requests(server):
    with wallets() as (url, _):
        columns = [
            side_by_side({way: program("web", framework, way, server.url, url) for way in web.WAYS})
            for framework in ("Flask", "Django")
        ]
    yield "| A whole request | Flask: ms | Django: ms |\n|---|---|---|"
    for way in web.WAYS:
        cells = [in_ms(times[way], times[web.LOCK_ALONE]) for times in columns]
        yield f"| {way} | {' | '.join(cells)} |"


def beside_0_2(server):
    folders = {"now": ROOT, "0.2": unpack(RELEASE_0_2, server.folder / "0.2")}

    def both(*words):
        return {name: program(*words, folder=folder) for name, folder in folders.items()}

    def batch(*words):
        times = {}
        for name, each in both("wallet", "batch", *words).items():
            with each as job:
                times[name] = job.hear()
        return times

    with on_one_core(server):
        hold = side_by_side(both("roles", "alone", "userlock", server.url, {}), seconds=0.1)
    rows = {"A hold, in a program without an ORM": hold}
    with wallets() as (url, ask):
        words = (wallet.LOCK_ALONE, server.url, url)
        everybody = f"{USERS:,} users in one transaction"
        rows[f"{everybody}, each loaded in its hold"] = batch(*words, "credit_each")
        rows[f"{everybody}, all loaded first"] = batch(*words, "credit_everybody")
        assert ask("SELECT min(gold) FROM wallets") == 4
        request = side_by_side(both("wallet", "alone", *words))
        rows["A request that loads its row in the hold"] = request
    yield "| With the lock alone | 0.2: ms | Now: ms |\n|---|---|---|"
    for what, times in sorted(rows.items(), key=lambda row: row[1]["0.2"]):
        yield f"| {what} | {rounded(times['0.2'] * 1000)} | {in_ms(times['now'], times['0.2'])} |"


def one_hot_user(server, url):
    def measure(way):
        started = time.monotonic()
        for rival in rivals[way]:
            rival.tell(0.4)
        served = sum(rival.hear() for rival in rivals[way])
        return (time.monotonic() - started) / served

    with ExitStack() as stack:
        rivals = {
            way: [
                stack.enter_context(program("wallet", "rivals", way, server.url, url, 4))
                for _ in range(2)
            ]
            for way in wallet.WAYS
        }
        samples = interleaved(wallet.WAYS, 6, measure)
    # The first round opens the connections.
    return {way: statistics.median(times[1:]) for way, times in samples.items()}


def connections_of_waiters(way, server, url, ask):
    ours = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'bench'"
    until(lambda: ask(ours) == 0)
    server.client.flushall()
    with program("wallet", "waiters", way, server.url, url, WAITERS) as waiters:
        waiters.hear()
        in_redis = lambda: server.client.zcard("{GlobalUserLock:KR:0}:queue")  # noqa: E731
        until(lambda: WAITERS in (in_redis(), ask(f"{ours} AND wait_event_type = 'Lock'")))
        return ask(ours) - 1  # the holder's


def checked_commits(server):
    with wallets() as (url, ask):
        callers = {way: program("wallet", "alone", way, server.url, url) for way in wallet.WAYS}
        columns = [side_by_side(callers, rounds=10), one_hot_user(server, url)]
        yield f"| | One caller: ms | One hot user: ms | Database connections of {WAITERS} waiters |"
        yield "|---|---|---|---|"
        for way in wallet.WAYS:
            cells = [in_ms(times[way], times[wallet.LOCK_ALONE]) for times in columns]
            cells.append(str(connections_of_waiters(way, server, url, ask)))
            yield f"| {way} | {' | '.join(cells)} |"


def once(server):
    fill = (
        "WITH added AS (INSERT INTO userlock_receipts SELECT encode(sha256(int4send(n)), 'hex'), "
        "n, '', 't{}', 4000000000 FROM generate_series(1, 1000000) n RETURNING 1) "
        "SELECT count(*) FROM added"
    )
    kinds = ("none", "new", "used")
    with wallets() as (few, _), wallets() as (many, ask):
        assert ask(fill) == 10**6
        urls = {"Only its own": few, "A million more": many}
        callers = {
            (name, kind): program("wallet", "keyed", wallet.CHECKED, server.url, url, kind)
            for name, url in urls.items()
            for kind in kinds
        }
        times = side_by_side(callers, rounds=10)
    yield "| Receipts in the table | Without a key: ms | With a new key: ms | A replay: ms |"
    yield "|---|---|---|---|"
    for name in urls:
        yield f"| {name} | {' | '.join(rounded(times[name, kind] * 1000) for kind in kinds)} |"
