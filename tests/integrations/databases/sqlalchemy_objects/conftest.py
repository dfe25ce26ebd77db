import pytest
from sqlalchemy import event, text
from sqlalchemy.orm import (
    Session,
)

from tests.support.actors import Task
from tests.support.banks import new_engine
from tests.support.players import Base, Item, Player
from userlock import UserLock
from userlock.integrations.sqlalchemy import Database


@pytest.fixture
def engine(tmp_path):
    engine = new_engine(f"sqlite:///{tmp_path}/game.db")
    with engine.connect() as connection:
        connection.execute(text("PRAGMA journal_mode = WAL"))
    Base.metadata.create_all(engine)
    Database(engine).create_tables()
    with Session(engine) as session, session.begin():
        session.add_all([Player(id=1, owned=[Item(id=1)]), Player(id=2)])
    yield engine
    engine.dispose()


@pytest.fixture(params=["the lock alone", "checked"])
def locks(request, engine):
    database = Database(engine) if request.param == "checked" else None
    with UserLock("memory://", region="KR", database=database) as locks:
        yield locks


@pytest.fixture
def session(engine):
    with Session(engine) as session:
        yield session


@pytest.fixture
def sql(engine):
    """Another request's statement."""

    def run(statement):
        with engine.begin() as connection:
            result = connection.execute(text(statement))
            return result.all() if result.returns_rows else None

    return lambda statement: Task(run, statement).result()


@pytest.fixture
def sent(engine):
    statements = []
    event.listen(engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    return statements
