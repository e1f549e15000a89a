"""What queries share: the forms of names in requests, paging, and fetching many rows."""

import base64
from collections import namedtuple
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetPydanticSchema
from pydantic_core import core_schema
from sqlalchemy import ColumnElement, Select, bindparam, case, literal, true, tuple_
from sqlalchemy.orm import InstrumentedAttribute

from broker.errors import Problem
from broker.model import (
    INSTANCE_ID_PATTERN,
    MINION_ID_PATTERN,
    NAME_PATTERN,
    PROJECT_PATTERN,
    Principal,
)
from broker.store.transaction import Snapshot

type Query = Select[*tuple[Any, ...]]

MAX_REVISION = 2**63 - 1
# A page of what guests wrote ends with the item that takes it past this.
PAGE_BYTES = 2**20


def shaped(pattern: str, words: str, example: str) -> GetPydanticSchema:
    """Text that must match a pattern. Anything else is refused in words."""
    text = core_schema.str_schema(
        pattern=f"^{pattern}$", metadata={"pydantic_js_updates": {"examples": [example]}}
    )
    schema = core_schema.custom_error_schema(
        text, "form", custom_error_message=f"It must be {words}"
    )
    return GetPydanticSchema(lambda *_: schema.copy())


_VM_NAME = "up to 63 lower-case letters, digits and dashes, starting with a letter"

Project = Annotated[str, shaped(PROJECT_PATTERN, "a project's id, such as acme-prod", "acme-prod")]
Name = Annotated[str, shaped(NAME_PATTERN, _VM_NAME, "web-1")]
InstanceId = Annotated[str, shaped(INSTANCE_ID_PATTERN, "up to 20 digits", "8123456789012345678")]
Handle = Annotated[
    str,
    shaped(f"({NAME_PATTERN}|{INSTANCE_ID_PATTERN})", f"an instance id, or {_VM_NAME}", "web-1"),
]
MinionId = Annotated[
    str,
    shaped(
        MINION_ID_PATTERN,
        "up to 253 letters, digits, dots, dashes and underscores, starting with a letter or digit",
        "web-1.europe-west1-c.c.acme-prod.internal",
    ),
]
Text = Annotated[
    str, shaped(r"[^\x00-\x1f\x7f]{1,256}", "one line of 1 to 256 characters", "acme-prod")
]
Note = Annotated[
    str,
    shaped(r"[^\x00-\x08\x0b\x0c\x0e-\x1f\x7f]*", "text with no control characters", "Ticket 4711"),
    Field(max_length=2000),
]
Label = Annotated[
    str,
    shaped(r"[^=\x00-\x20]{1,63}=[^=\x00-\x20]{0,63}", "KEY=VALUE, with no spaces", "role=web"),
]
Revision = Annotated[int, Field(ge=0, le=MAX_REVISION, examples=[42])]
Time = Annotated[
    str, Field(json_schema_extra={"format": "date-time"}, examples=["2027-01-02T10:00:00.123456Z"])
]
Fingerprint = Annotated[
    str,
    shaped(
        "[0-9a-f]{2}(:[0-9a-f]{2}){31}",
        "32 pairs of hex digits with colons between, as `salt-key -f` prints it",
        ":".join(["5c", "1f"] * 16),
    ),
    BeforeValidator(lambda typed: typed.strip().lower() if isinstance(typed, str) else typed),
]


class Request(BaseModel):
    # A misspelt filter would otherwise widen the answer without a word.
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Noted(Request):
    note: Note | None = None
    """Why. It is kept in the event."""


class Paging(Request):
    limit: int | None = Field(None, ge=1, le=100_000)
    """Without it, the whole list."""
    cursor: str | None = Field(None, max_length=2048)
    """The last page's `next`."""
    paged: bool = False
    """Let the broker end the page, at 1,000 items or about 1 MiB of what guests published."""

    def page(self, query: Query, *order: InstrumentedAttribute[str]) -> Query:
        """One row more than the page holds, which tells whether there is a next."""
        query = _first_rows(query, self.limit and self.limit + 1, *order)
        if self.cursor is not None:
            position = list(map(literal, self._position(len(order))))
            query = query.where(tuple_(*order) > tuple_(*position))
            # Implied, but only this lets an index seek when the last column is another table's.
            query = query.where(tuple_(*order[:-1]) >= tuple_(*position[:-1]))
        return query

    def cut[T](self, rows: Sequence[T]) -> tuple[Sequence[T], bool]:
        return rows[: self.limit], self.limit is not None and len(rows) > self.limit

    def _position(self, columns: int) -> list[str]:
        try:
            position = base64.urlsafe_b64decode(self.cursor or "").decode().split("/")
        except ValueError:
            position = []
        if len(position) != columns or not "".join(position).isprintable():
            raise Problem(422, "invalid_cursor", "`cursor` must be the `next` of an earlier page.")
        return position


def first(condition: ColumnElement[bool]) -> ColumnElement[str]:
    """A column to select and order by, which puts the rows that match first. Cursors hold text."""
    return case((condition, "0"), else_="1").label("rank")


def cursor_at(row: object, *order: InstrumentedAttribute[str]) -> str:
    position = (getattr(row, column.key) for column in order)
    return base64.urlsafe_b64encode("/".join(position).encode()).decode()


def records(db: Snapshot, query: Query, **parameters: object) -> list[Any]:
    """Rows that read like the mapped class, several times faster than it or a `Row` does."""
    result = db.connection.execute(query, parameters)
    return list(map(_record_type(*result.keys())._make, result.all()))


@cache
def _record_type(*fields: str) -> Any:
    return namedtuple("Record", fields)


def seen_by(who: Principal, project: InstrumentedAttribute[str]) -> ColumnElement[bool]:
    return true() if who.projects is None else project.in_(who.projects)


def chunks[T](items: Sequence[T], size: int = 500) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def rows_for(
    db: Snapshot, query: Query, ref: InstrumentedAttribute[str], refs: Sequence[str]
) -> Iterator[Any]:
    """The query's rows for these VMs, fetched in chunks, since a statement takes few parameters."""
    for some in chunks(refs):
        yield from db.connection.execute(_among(query, ref), {"among": some}).all()


# Building a statement takes longer than running a simple one, so these keep what they build.


@lru_cache
def _among(query: Query, ref: InstrumentedAttribute[str]) -> Query:
    return query.where(ref.in_(bindparam("among")))


@lru_cache
def _first_rows(query: Query, count: int | None, *order: InstrumentedAttribute[str]) -> Query:
    return query.order_by(*order).limit(count)
