"""The game's tables. Each region has its own, so ids overlap, as auto-increment keys do."""

from sqlalchemy import ForeignKey
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship


class Base(DeclarativeBase):
    pass


class Character(Base):
    __tablename__ = "characters"
    id: Mapped[int] = mapped_column(primary_key=True)
    gold: Mapped[int]
    latest_token: Mapped[str | None]
    items: Mapped[list["Item"]] = relationship(order_by="Item.id")
    mail: Mapped[list["Letter"]] = relationship(cascade="all, delete-orphan")


class Token(Base):
    __tablename__ = "tokens"
    value: Mapped[str] = mapped_column(primary_key=True)
    character_id: Mapped[int] = mapped_column(ForeignKey("characters.id"))


class Item(Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True)
    character_id: Mapped[int] = mapped_column(ForeignKey("characters.id"))
    name: Mapped[str]


class Letter(Base):
    __tablename__ = "mail"
    id: Mapped[int] = mapped_column(primary_key=True)
    character_id: Mapped[int] = mapped_column(ForeignKey("characters.id"))
    gold: Mapped[int]
