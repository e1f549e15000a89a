"""SSH host keys. They have nothing to do with Salt's keys, and no master ever sees one."""

from datetime import datetime

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from broker.store.columns import Base, index_where


class HostKeys(Base):
    """Field for field as in `ssh.rules.State`. A VM that has shown no host key has no row."""

    __tablename__ = "host_keys"
    __table_args__ = (
        index_where("unpinned_host_keys", "due_at IS NOT NULL", "due_at"),
        index_where("changed_host_keys", "changed_at IS NOT NULL", "changed_at", "ref"),
    )

    ref: Mapped[str] = mapped_column(
        ForeignKey("instances.ref", ondelete="CASCADE"), primary_key=True
    )
    keys: Mapped[dict[str, str]]
    published: Mapped[dict[str, str]]
    due_at: Mapped[datetime | None]
    pinned_at: Mapped[datetime | None]
    pinned_by: Mapped[str | None]
    proven: Mapped[bool]
    withheld: Mapped[bool]
    changed_at: Mapped[datetime | None]
