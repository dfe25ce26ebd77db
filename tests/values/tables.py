"""A dataclass that an ORM maps."""

from sqlalchemy import orm


class Table(orm.MappedAsDataclass, orm.DeclarativeBase):
    pass


class Player(Table):
    __tablename__ = "player"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    gold: orm.Mapped[int]
