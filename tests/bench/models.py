"""The tables of the studies that use a database."""

from sqlalchemy import BigInteger, Text
from sqlalchemy.orm import DeclarativeBase, mapped_column

USERS = 10_000


class Base(DeclarativeBase):
    pass


class Player(Base):
    __tablename__ = "players"
    id = mapped_column(BigInteger, primary_key=True, autoincrement=False)
    token = mapped_column(Text, unique=True)


class Wallet(Base):
    __tablename__ = "wallets"
    id = mapped_column(BigInteger, primary_key=True, autoincrement=False)
    gold = mapped_column(BigInteger)
