"""How the sources are doing."""

from datetime import datetime
from typing import Any

from sqlalchemy import JSON
from sqlalchemy.orm import Mapped, mapped_column

from broker.store.columns import Base


class SourceHealth(Base):
    __tablename__ = "sources"

    name: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[str]
    # Of the settings that the project's VMs were last placed and judged by.
    settings_digest: Mapped[str]
    listed_at: Mapped[datetime | None]
    # Of the listing that is under way or has failed.
    listing_began_at: Mapped[datetime | None]
    # How long the last listing took, and how overdue the oldest deletion check was at its end.
    listing_seconds: Mapped[float | None]
    check_lag_seconds: Mapped[float | None]
    unreachable: Mapped[list[str]]
    # Those, and the zones whose reads all fail.
    failing_zones: Mapped[list[str]] = mapped_column(default=list)
    faults: Mapped[list[dict[str, Any]]] = mapped_column(JSON)
    failing_since: Mapped[datetime | None]

    def is_routine(self, columns: set[str]) -> bool:
        return columns <= {"listed_at", "listing_began_at", "listing_seconds", "check_lag_seconds"}


class Outage(Base):
    """Time in which the broker couldn't poll, which makes no key late."""

    __tablename__ = "outages"

    source: Mapped[str] = mapped_column(primary_key=True)
    # One of `outages.places`, an instance's ref, or "" for the whole source.
    extent: Mapped[str] = mapped_column(primary_key=True)
    ended_at: Mapped[datetime] = mapped_column(primary_key=True)
    began_at: Mapped[datetime] = mapped_column(primary_key=True)
