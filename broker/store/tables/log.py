"""The event log."""

from datetime import datetime

from sqlalchemy import Index, String
from sqlalchemy.orm import Mapped, mapped_column

from broker.store.columns import Base, index_where


class Head(Base):
    """One row. Every writer locks it until commit, so its counters commit in order.

    With a sequence, 11 could commit before 10, and a reader would skip 10 for good.
    """

    __tablename__ = "head"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    revision: Mapped[int]
    # Events up to this revision are no longer kept.
    pruned_revision: Mapped[int]
    change_serial: Mapped[int]
    # The identity of the database that this row was written in. See `store.restores`.
    home: Mapped[str] = mapped_column(server_default="")


class Event(Base):
    __tablename__ = "events"
    __table_args__ = (
        Index(None, "ref", "revision"),
        Index(None, "type", "revision"),
        Index(None, "name", "revision"),
        Index(None, "minion_id", "revision"),
        Index(None, "instance_id", "revision"),
        index_where("events_by_actor", "actor IS NOT NULL", "actor", "revision"),
    )

    revision: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    id: Mapped[str]
    type: Mapped[str] = mapped_column(String(32))
    timestamp: Mapped[datetime]
    # Both are empty for an event about the broker itself.
    project: Mapped[str]
    source: Mapped[str]
    ref: Mapped[str | None]
    name: Mapped[str | None]
    minion_id: Mapped[str | None]
    instance_id: Mapped[str | None]
    actor: Mapped[str | None]
    # The event as it is served and signed.
    body: Mapped[bytes]


class SourceName(Base):
    """What a source's name last stood for. It outlasts the source, as its events do."""

    __tablename__ = "source_names"

    name: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[str]
    labels: Mapped[dict[str, str]]
