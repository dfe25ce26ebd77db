"""What a statement's text says of it."""

import hashlib

import pytest

from userlock._sql.statements import Kind, kind_of
from userlock._sql.versions import row_id

EXAMPLES = {
    Kind.READ: [
        "select updated_at, is_deleted FROM inserts",
        " /* a\ncomment */ -- and\n (SELECT 1) UNION (SELECT 2)",
        "WITH a AS (SELECT 1) SELECT * FROM a",
        "SHOW transaction_isolation",
    ],
    Kind.WRITE: [
        "insert into a values (1)",
        "REPLACE INTO a VALUES (1)",
        "CALL pay(7)",
        "/*!50000 REPLACE INTO a */ SELECT 1",
        "WITH a AS (DELETE FROM b RETURNING id) SELECT * FROM a",
        "SELECT gold FROM wallets FOR UPDATE",
        "EXPLAIN ANALYZE UPDATE a SET b = 1",
        "SET LOCAL a = 1; UPDATE a SET b = 1",
        "LOCK TABLE a; UPDATE a SET b = 1",
        "CREATE TABLE b (c INTEGER); DELETE FROM a",
        "",
    ],
    Kind.SETTING: [
        "SET TRANSACTION READ ONLY",
        "SAVEPOINT a",
        "rollback to savepoint a",
        "DROP TEMPORARY TABLE a",
    ],
    Kind.SCHEMA: [
        "CREATE INDEX CONCURRENTLY a ON b (c)",
        "CREATE TABLE a (b INTEGER REFERENCES c ON DELETE CASCADE);",
        "VACUUM",
    ],
    Kind.BEGIN: ["BEGIN IMMEDIATE", "start transaction"],
    Kind.COMMIT: ["commit;"],
    Kind.ROLLBACK: ["ROLLBACK"],
}


@pytest.mark.parametrize(
    ("statement", "kind"), [(each, kind) for kind, texts in EXAMPLES.items() for each in texts]
)
def test_kinds(statement, kind):
    assert kind_of(statement) is kind


def test_the_ids_of_format_1():
    assert row_id("K:KR:1") == hashlib.sha256(b"K:KR:1").hexdigest()
    assert row_id("K:KR:1", "é") == hashlib.sha256(b"K:KR:1\xff\xc3\xa9").hexdigest()
