"""Players and their items on SQLAlchemy."""

from sqlalchemy import JSON, ForeignKey, Integer, String
from sqlalchemy.ext.mutable import MutableDict
from sqlalchemy.orm import (
    DeclarativeBase,
    mapped_column,
    relationship,
)


class Base(DeclarativeBase):
    pass


class Player(Base):
    __tablename__ = "players"
    id = mapped_column(Integer, primary_key=True)
    gold = mapped_column(Integer, default=100)
    name = mapped_column(String, default="Ann")
    notes = mapped_column(MutableDict.as_mutable(JSON), default=dict)
    bag = mapped_column(JSON, default=dict)
    items = relationship("Item", lazy="raise", viewonly=True, order_by="Item.id")
    owned = relationship("Item", back_populates="owner", order_by="Item.id")


class Item(Base):
    __tablename__ = "items"
    id = mapped_column(Integer, primary_key=True)
    player_id = mapped_column(ForeignKey("players.id"))
    price = mapped_column(Integer, default=1)
    owner = relationship(Player, back_populates="owned")
    version = mapped_column(Integer, nullable=False)
    __mapper_args__ = {"version_id_col": version}  # noqa: RUF012


def spend(sql):
    sql("UPDATE players SET gold = gold - 30")
