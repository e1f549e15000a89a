"""The event log."""

from datetime import datetime

from sqlalchemy import Index, String
from sqlalchemy.orm import Mapped, mapped_column

from broker.store.columns import Base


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


class Event(Base):
    __tablename__ = "events"
    __table_args__ = (Index(None, "ref", "revision"), Index(None, "type", "revision"))

    revision: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    id: Mapped[str]
    type: Mapped[str] = mapped_column(String(32))
    timestamp: Mapped[datetime]
    project: Mapped[str]
    source: Mapped[str]
    ref: Mapped[str | None]
    # The event as it is served and signed.
    body: Mapped[bytes]
