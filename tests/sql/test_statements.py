"""What a statement's text says of it."""

import hashlib

import pytest

from userlock._sql.dialects import MYSQL, POSTGRESQL, SQLITE
from userlock._sql.statements import Kind, Lifetime, parse
from userlock._sql.versions import row_id

EVERYWHERE = {
    Kind.READ: [
        "select updated_at, is_deleted FROM inserts",
        " /* a\ncomment */ -- and\n (SELECT 1) UNION (SELECT 2)",
        "WITH a AS (SELECT 1) SELECT * FROM a",
        "SHOW transaction_isolation",
        "SELECT 1 FROM log WHERE action = 'delete' OR note = 'it''s; for update'",
        "WITH a AS (SELECT 'update') SELECT log.delete, 1 AS update FROM a /* insert */ -- merge",
        "WITH a AS (SELECT %(update)s, :delete) SELECT replace(b, 'c', 'd') FROM a",
        "EXPLAIN UPDATE a SET b = 1",
        "COPY (SELECT a FROM b) TO STDOUT",
        "COPY a (b, c) TO STDOUT",
    ],
    Kind.WRITE: [
        "insert into a values (1)",
        "REPLACE INTO a VALUES (1)",
        "WITH a AS (DELETE FROM b RETURNING id) SELECT * FROM a",
        "WITH a AS (SELECT 1) UPDATE b SET c = 1",
        "WITH a AS (SELECT 1) REPLACE INTO b SELECT * FROM a",
        "SELECT gold FROM wallets FOR UPDATE",
        "SELECT gold FROM wallets FOR NO KEY UPDATE",
        "EXPLAIN ANALYZE UPDATE a SET b = 1",
        "SET LOCAL a = 1; UPDATE a SET b = 1",
        "SELECT ';'; UPDATE a SET b = 1",
        "COPY a (b, c) FROM STDIN",
        "COPY (DELETE FROM a RETURNING b) TO STDOUT",
        "EXECUTE prepared",
    ],
    Kind.PROCEDURE: ["CALL pay(7)"],
    Kind.SCRIPT: ["UPDATE a SET b = 1; COMMIT", "BEGIN; SELECT pay(1); END"],
    Kind.SETTING: [
        "SET TRANSACTION READ ONLY",
        "SAVEPOINT a",
        "rollback to savepoint a",
        "DROP TEMPORARY TABLE a",
        "-- nothing",
    ],
    Kind.SCHEMA: [
        "CREATE INDEX CONCURRENTLY a ON b (c)",
        "CREATE TABLE a (b INTEGER REFERENCES c ON DELETE CASCADE);",
        "CREATE TRIGGER t AFTER INSERT ON a BEGIN DELETE FROM b; END",
        "VACUUM",
    ],
    Kind.BEGIN: ["BEGIN IMMEDIATE", "start transaction"],
    Kind.COMMIT: ["commit;"],
    Kind.ROLLBACK: ["ROLLBACK"],
}
EXAMPLES = [
    *[
        (dialect, each, kind)
        for dialect in (POSTGRESQL, MYSQL, SQLITE)
        for kind, texts in EVERYWHERE.items()
        for each in texts
    ],
    (
        POSTGRESQL,
        r"""WITH a AS (SELECT E'\' delete', $x$; update $$ $x$, "insert") TABLE a""",
        Kind.READ,
    ),
    (POSTGRESQL, "SELECT '\\'; UPDATE a SET b = ''", Kind.WRITE),
    (POSTGRESQL, "SELECT a #> b FROM c FOR UPDATE", Kind.WRITE),
    (POSTGRESQL, "SELECT 1 /* a /* b */ FOR UPDATE */", Kind.READ),
    (POSTGRESQL, "DO $$ BEGIN UPDATE a SET b = 1; END $$", Kind.PROCEDURE),
    (POSTGRESQL, "TRUNCATE a", Kind.WRITE),
    (POSTGRESQL, "LOCK TABLE a; UPDATE a SET b = 1", Kind.WRITE),
    (MYSQL, "SELECT 'it\\'s for update', `a for update` # for update", Kind.READ),
    (MYSQL, "SELECT 1--1 FOR UPDATE", Kind.WRITE),
    (MYSQL, "/*!50000 REPLACE INTO a */ SELECT 1", Kind.WRITE),
    (MYSQL, "TRUNCATE a", Kind.SCRIPT),
    (MYSQL, "CREATE TABLE b (c INTEGER); DELETE FROM a", Kind.SCRIPT),
    (MYSQL, "SET @@session.autocommit = ON", Kind.COMMIT),
    (MYSQL, "SET autocommit = 0", Kind.SETTING),
    (SQLITE, "WITH a AS (SELECT [delete], `update`) SELECT 1", Kind.READ),
]


@pytest.mark.parametrize(("dialect", "statement", "kind"), EXAMPLES)
def test_kinds(dialect, statement, kind):
    assert parse(statement, dialect).kind is kind


@pytest.mark.parametrize(
    ("dialect", "statement", "functions"),
    [
        (POSTGRESQL, "SELECT count(*), CAST(a AS NUMERIC(5, 2)) FROM b WHERE c IN (1)", ""),
        (POSTGRESQL, "WITH t(a, b) AS (VALUES (1, 2)) SELECT a::varchar(3), 'pay(1)' FROM t", ""),
        (
            POSTGRESQL,
            'SELECT pay (1), shop.count(2), "Refund"(3), pg_catalog.now()',
            "PAY COUNT REFUND",
        ),
        (POSTGRESQL, "SELECT coalesce(pay(1), 0) AS paid", "PAY"),
        (POSTGRESQL, "SELECT * FROM pay(1) AS (gold int)", "PAY"),
        (POSTGRESQL, "DECLARE c CURSOR FOR SELECT pay(1)", "PAY"),
        (MYSQL, "SET @paid = `pay`(1)", "PAY"),
        (MYSQL, "DO pay(1)", "PAY"),
    ],
)
def test_functions_that_may_write(dialect, statement, functions):
    assert parse(statement, dialect).functions == set(functions.split())


@pytest.mark.parametrize(
    ("statement", "lifetime"),
    [
        ("SELECT max(a) FROM b", Lifetime.NONE),
        ("SELECT a FROM b FOR SHARE", Lifetime.TRANSACTION),
        ("SET LOCAL a = 1", Lifetime.TRANSACTION),
        ("SAVEPOINT a", Lifetime.TRANSACTION),
        ("SET search_path = a", Lifetime.CONNECTION),
        ("SELECT pg_advisory_lock(1)", Lifetime.CONNECTION),
        ("SELECT a INTO TEMP b FROM c", Lifetime.CONNECTION),
        ("DECLARE c CURSOR FOR SELECT 1", Lifetime.CONNECTION),
    ],
)
def test_what_a_statement_leaves_behind(statement, lifetime):
    assert parse(statement, POSTGRESQL).state is lifetime


def test_the_ids_of_format_1():
    assert row_id("K:KR:1") == hashlib.sha256(b"K:KR:1").hexdigest()
    assert row_id("K:KR:1", "é") == hashlib.sha256(b"K:KR:1\xff\xc3\xa9").hexdigest()
