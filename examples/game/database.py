"""One SQLite file for each region. Their ids overlap, as auto-increment keys do."""

import sqlite3

import gevent

_SCHEMA = """
CREATE TABLE characters (id INTEGER PRIMARY KEY, gold, latest_login);
CREATE TABLE logins (token PRIMARY KEY, character_id);
CREATE TABLE items (character_id, name);
CREATE TABLE mail (id INTEGER PRIMARY KEY, character_id, gold);
INSERT INTO characters (id, gold) VALUES (1, 100), (2, 100);
INSERT INTO mail (character_id, gold) VALUES (1, 50), (2, 50);
"""
_LATENCY = 0.05


class Database:
    def __init__(self, path):
        is_new = not path.exists()
        self._connection = sqlite3.connect(path)
        if is_new:
            self._connection.executescript(_SCHEMA)

    def read(self, query, *parameters):
        rows = self._connection.execute(query, parameters).fetchall()
        gevent.sleep(_LATENCY)  # a database across a network lets other greenlets run here
        return rows

    def write(self, *statements):
        """Each is (query, *parameters), and all commit together."""
        with self._connection:
            for query, *parameters in statements:
                self._connection.execute(query, parameters)
