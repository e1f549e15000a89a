"""Column types and indexes that behave the same on SQLite and PostgreSQL."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    DateTime,
    Dialect,
    Double,
    Enum,
    Index,
    LargeBinary,
    MetaData,
    Text,
    text,
)
from sqlalchemy.orm import DeclarativeBase
from sqlalchemy.types import TypeDecorator


class Timestamp(TypeDecorator[datetime]):
    """Always in UTC, although SQLite keeps no time zone."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class AnyText(TypeDecorator[str]):
    """Text from outside, kept as bytes because PostgreSQL's text refuses NUL."""

    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> bytes | None:
        return None if value is None else value.encode()

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> str | None:
        return None if value is None else value.decode()


def _values(members: type[StrEnum]) -> list[str]:
    return [member.value for member in members]


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "%(table_name)s_pk",
            "ix": "%(table_name)s_by_%(column_0_N_name)s",
            "uq": "%(table_name)s_unique_%(column_0_N_name)s",
            "fk": "%(table_name)s_%(column_0_name)s_fk",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        # Byte order, so that lists sort alike whatever the server's locale.
        str: Text().with_variant(Text(collation="C"), "postgresql"),
        int: BigInteger,
        float: Double,
        datetime: Timestamp,
        StrEnum: Enum(StrEnum, native_enum=False, length=32, values_callable=_values),
        list[str]: JSON,
        dict[str, str]: JSON,
        dict[str, Any]: JSON,
    }

    def is_routine(self, columns: set[str]) -> bool:
        """Whether an update of just these columns is bookkeeping that no process need hear of."""
        return not columns


def index_where(name: str, condition: str, *columns: str, unique: bool = False) -> Index:
    where = text(condition)
    return Index(name, *columns, unique=unique, sqlite_where=where, postgresql_where=where)


def unique_where(name: str, column: str, condition: str) -> Index:
    return index_where(name, condition, column, unique=True)
