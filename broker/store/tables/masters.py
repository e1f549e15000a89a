"""What Salt masters report."""

from datetime import datetime
from typing import Any

from sqlalchemy import JSON, ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from broker.store.columns import AnyText, Base


class Master(Base):
    """A master's last report."""

    __tablename__ = "masters"

    name: Mapped[str] = mapped_column(primary_key=True)
    reported_at: Mapped[datetime]
    revision: Mapped[int]
    sources: Mapped[list[str]]
    salt_version: Mapped[str | None] = mapped_column(AnyText)
    engine_version: Mapped[int]
    # Of the master's own public key.
    fingerprint: Mapped[str | None]
    problem: Mapped[str | None] = mapped_column(AnyText)
    unknown: Mapped[list[str]] = mapped_column(deferred=True)

    @property
    def reports_joins(self) -> bool:
        return self.engine_version > 1


class Conflict(Base):
    """An approved key that a master would not install."""

    __tablename__ = "conflicts"

    master: Mapped[str] = mapped_column(
        ForeignKey("masters.name", ondelete="CASCADE"), primary_key=True
    )
    minion_id: Mapped[str] = mapped_column(primary_key=True, index=True)
    detail: Mapped[str] = mapped_column(AnyText)


class Minion(Base):
    """What one master has seen of one VM's minion, under one key."""

    __tablename__ = "minions"

    ref: Mapped[str] = mapped_column(
        ForeignKey("instances.ref", ondelete="CASCADE"), primary_key=True
    )
    fingerprint: Mapped[str] = mapped_column(primary_key=True)
    master: Mapped[str] = mapped_column(
        ForeignKey("masters.name", ondelete="CASCADE"), primary_key=True, index=True
    )
    joined_at: Mapped[datetime | None]
    # The jobs of the highstates that it last reported, which it will repeat.
    jids: Mapped[list[str]]
    # A failed sign-in attempt, which anyone could have made. See `minions.reports.Hint`.
    hint: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))
