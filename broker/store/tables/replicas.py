"""How processes work together. None of this outlives a few minutes."""

from datetime import datetime
from typing import Any

from sqlalchemy.orm import Mapped, mapped_column

from broker.store.columns import Base


class Change(Base):
    """What one transaction changed, so that each process wakes only the waits that it concerns."""

    __tablename__ = "notices"

    serial: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    body: Mapped[dict[str, Any]]


class PollRequest(Base):
    """A refresh request or an open wait, which the replica that polls the project reads."""

    __tablename__ = "asks"

    id: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[str]
    expires_at: Mapped[datetime] = mapped_column(index=True)
    question: Mapped[dict[str, Any]]
    answer: Mapped[dict[str, Any]]


class Lease(Base):
    __tablename__ = "leases"

    name: Mapped[str] = mapped_column(primary_key=True)
    replica: Mapped[str]
    epoch: Mapped[int]
    expires_at: Mapped[datetime]
    # What the job's next replica needs to know, such as the calls lately spent.
    handover: Mapped[dict[str, Any]]

    def is_routine(self, columns: set[str]) -> bool:
        return True
