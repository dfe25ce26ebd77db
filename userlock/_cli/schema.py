"""`userlock schema`: the statements that create the tables for checked commits and once."""

from .._sql.dialects import DIALECTS
from .._sql.tables import schema_for


def schema(dialect: str) -> int:
    for statement in schema_for(DIALECTS[dialect]).values():
        print(f"{statement};")
    return 0
