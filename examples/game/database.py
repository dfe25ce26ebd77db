"""A region's SQLite file, and the ORM sessions on it.

SQLite waits for another writer without yielding, which stops every greenlet, that writer included.
So no greenlet may yield between its first write and its commit.
"""

import gevent
from models import Base, Character, Letter
from sqlalchemy import create_engine, event
from sqlalchemy.orm import Session, sessionmaker

_LATENCY = 0.05

# Without autoflush, nothing is written until commit(), which then runs to its end without yielding.
new_session = sessionmaker(autoflush=False)


@event.listens_for(new_session, "before_commit")
def _simulate_latency(db):
    """A database across a network lets other greenlets run between the reads and the writes."""
    gevent.sleep(_LATENCY)


def open_region(path):
    """Gives the engine. A new file gets two characters."""
    engine = create_engine(f"sqlite:///{path}")
    Base.metadata.create_all(engine)
    with Session(engine) as db, db.begin():
        if db.get(Character, 1) is None:
            db.add_all(Character(id=each, gold=100, mail=[Letter(gold=50)]) for each in (1, 2))
    return engine
