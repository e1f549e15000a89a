"""What waits leave behind."""

from datetime import datetime

from sqlalchemy.orm import Mapped, mapped_column

from broker.store.columns import Base


class Gate(Base):
    """A fleet wait that has succeeded."""

    __tablename__ = "gates"

    project: Mapped[str] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(primary_key=True)
    # A digest of what was waited for.
    question: Mapped[str]
    passed_at: Mapped[datetime]
