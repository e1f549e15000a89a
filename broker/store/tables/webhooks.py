"""Webhook endpoints and their attempts."""

from datetime import datetime
from enum import StrEnum

from sqlalchemy import JSON, ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from broker.store.columns import Base


class EndpointState(StrEnum):
    """An operator pauses an endpoint; the broker disables one."""

    ENABLED = "enabled"
    PAUSED = "paused"
    DISABLED = "disabled"


class Endpoint(Base):
    """A cursor on the event log, and where to send what follows it."""

    __tablename__ = "endpoints"

    id: Mapped[str] = mapped_column(primary_key=True)
    url: Mapped[str]
    description: Mapped[str | None]
    types: Mapped[list[str]]
    sources: Mapped[list[str]]
    projects: Mapped[list[str] | None] = mapped_column(JSON(none_as_null=True))
    created_at: Mapped[datetime]
    created_by: Mapped[str]

    secret: Mapped[str]
    old_secret: Mapped[str | None]
    old_secret_until: Mapped[datetime | None]

    state: Mapped[EndpointState]
    cursor: Mapped[int]
    # A delivery that was under way during a replay sees this rise, and leaves the cursor alone.
    replays: Mapped[int] = mapped_column(default=0)
    attempts: Mapped[int] = mapped_column(default=0)
    # When an attempt last ended, or an operator last gave it new work.
    active_at: Mapped[datetime | None]

    # The present run of failures.
    failures: Mapped[int] = mapped_column(default=0)
    failing_since: Mapped[datetime | None]
    retry_at: Mapped[datetime | None]
    problem: Mapped[str | None]

    def is_routine(self, columns: set[str]) -> bool:
        return columns <= {"cursor", "attempts", "active_at"}


class Attempt(Base):
    __tablename__ = "attempts"

    endpoint: Mapped[str] = mapped_column(
        ForeignKey("endpoints.id", ondelete="CASCADE"), primary_key=True
    )
    number: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    at: Mapped[datetime]
    event_id: Mapped[str]
    type: Mapped[str]
    # None for a test.
    revision: Mapped[int | None]
    status: Mapped[int | None]
    error: Mapped[str | None]
    seconds: Mapped[float]
