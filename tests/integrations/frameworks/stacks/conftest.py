import pytest
from sqlalchemy import NullPool, create_engine, text

from tests.support.databases import MySql, Postgres


@pytest.fixture(scope="session")
def shared_mysql():
    with MySql() as server:
        yield server


@pytest.fixture
def mysql(shared_mysql):
    """A server that has the empty database `game`."""
    with create_engine(shared_mysql.url, poolclass=NullPool).begin() as connection:
        connection.execute(text("DROP DATABASE IF EXISTS game"))
        connection.execute(text("CREATE DATABASE game"))
    return shared_mysql


@pytest.fixture
def postgres():
    with Postgres() as server:
        yield server
