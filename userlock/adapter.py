"""What every adapter is made of, for adapting a framework or a SQL library of your own."""

from ._api.turn import Turn
from ._errors import BadKey
from ._handlers.rule import Rule
from ._handlers.rules import Rules
from ._leases.freshness import on_arguments
from ._leases.units import UnitOfWork
from ._sql.connection import BaseConnection
from ._sql.database import BaseDatabase
from ._sql.keys import Transport
from ._sql.run import Run
from ._sql.session import BaseSession
from ._sql.transaction import Transaction

__all__ = [
    "BadKey",
    "BaseConnection",
    "BaseDatabase",
    "BaseSession",
    "Rule",
    "Rules",
    "Run",
    "Transaction",
    "Transport",
    "Turn",
    "UnitOfWork",
    "on_arguments",
]
